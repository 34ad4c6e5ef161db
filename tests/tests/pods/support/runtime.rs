//! What an administrator sees of a pod on its node: containerd's records, and cgroups.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use blackbox::{Node, ObjectExt, Value};

const CTR: &str = "ctr --namespace k8s.io";

fn find(node: &Node, kind: &str, label: &str, value: &str) -> Vec<String> {
    let filter = format!(
        r#"labels."io.cri-containerd.kind"=={kind},labels."io.kubernetes.pod.{label}"=={value}"#
    );
    node.sh(&format!("{CTR} containers list --quiet '{filter}'"))
        .lines()
        .map(Into::into)
        .collect()
}

#[track_caller]
pub(crate) fn sandbox_id(node: &Node, pod: &Value) -> String {
    let mut sandboxes = find(node, "sandbox", "uid", pod.uid());
    assert_eq!(sandboxes.len(), 1, "the sandboxes of {}", pod.name());
    sandboxes.remove(0)
}

/// The IDs of the running containers of the pods in a namespace.
pub(crate) fn running_containers(node: &Node, namespace: &str) -> Vec<String> {
    // Retry, since the listing fails if any task on the node exits meanwhile.
    let tasks = blackbox::wait_for("a list of tasks", || {
        Some(node.try_sh(&format!("{CTR} tasks list"))).filter(|list| list.success)
    });
    let mut containers = find(node, "container", "namespace", namespace);
    containers.retain(|id| {
        tasks
            .stdout
            .lines()
            .any(|task| task.starts_with(id) && task.contains("RUNNING"))
    });
    containers
}

/// The CRI configuration that the kubelet gave for a container or a sandbox.
pub(crate) fn container_config(node: &Node, id: &str) -> Value {
    let record: Value =
        serde_json::from_str(&node.sh(&format!("{CTR} containers info {id}"))).expect("JSON");
    let extension = record["Extensions"]
        .as_object()
        .and_then(|all| all.values().next())
        .expect("CRI's record");
    let metadata = BASE64_STANDARD
        .decode(extension["value"].text())
        .expect("Base64");
    serde_json::from_slice::<Value>(&metadata).expect("JSON")["Metadata"]["Config"].take()
}

/// Calls a CRI method whose request is one ID, as `crictl` would.
#[track_caller]
pub(crate) fn call_runtime(node: &Node, method: &str, id: &str) {
    let call = format!(
        r"printf '\0\0\0\0\x42\x0a\x40%s' {id} | curl -sS -D- -o /dev/null --data-binary @- --http2-prior-knowledge \
        --unix-socket /run/containerd/containerd.sock -H 'content-type: application/grpc' -H 'te: trailers' \
        http://localhost/runtime.v1.RuntimeService/{method} | grep 'grpc-status: 0'"
    );
    // Retry, since the kubelet may make the same call at once, and containerd can then fail one of the two.
    blackbox::eventually(method, || node.try_sh(&call).success);
}

/// The first word of a file in the cgroup whose path ends in `ending`. The file is named for cgroup v1 and for v2.
#[track_caller]
pub(crate) fn cgroup_file(node: &Node, ending: &str, [v1, v2]: [&str; 2]) -> String {
    let files =
        format!("find /sys/fs/cgroup -path '*{ending}/{v1}' -o -path '*{ending}/{v2}' 2>/dev/null");
    node.sh(&format!("cut -d' ' -f1 $({files})"))
}
