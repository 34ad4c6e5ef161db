use std::fmt::Display;

pub use blackbox::storage::{claim, local, merged, mounting, mounts_with, volume_name};
use blackbox::{Node, Pod, Test, Value, View, eventually, json, lab};

pub const PODS: &str = "/var/lib/kubelet/pods";

pub fn host_path(path: &str) -> Value {
    json!({"hostPath": {"path": path}})
}

/// A new folder on the node.
pub fn host_folder(node: &Node, test: &Test) -> String {
    let folder = format!("/var/tmp/{}", test.namespace);
    node.sh(&format!("mkdir -p {folder}"));
    folder
}

pub fn first_node() -> Node {
    Node::named("node1")
}

/// Creates or updates a ConfigMap or a Secret.
pub fn put(test: &Test, kind: &str, name: &str, fields: impl Display) {
    test.apply(merged(
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}),
        fields,
    ));
}

pub fn pod_folder(pod: &Pod) -> String {
    format!("{PODS}/{}", pod.get().uid())
}

/// Deletes a pod, and waits until the node has nothing left of it.
pub fn remove(pod: &Pod) {
    let node = pod.node();
    let folder = pod_folder(pod);
    pod.delete();
    pod.until_gone();
    eventually("the pod's folder to go", || !node.exists(&folder));
}

/// The ConfigMap or pod has changed. Upstream looks at volumes only once a minute, or when the pod changes.
pub fn nudge_upstream(pod: &Pod) {
    if lab::kubelet() == lab::Daemon::Upstream {
        pod.patch(
            &json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}})
                .to_string(),
        );
    }
}

pub fn until_output(pod: &Pod, script: &str, expected: &str) {
    eventually(&format!("`{script}` to print {expected:?}"), || {
        nudge_upstream(pod);
        let output = pod.try_sh("main", script);
        output.success && output.stdout.trim_end() == expected
    });
}

/// Waits until the container cannot be made, for this reason.
pub fn until_refused(pod: &Pod, text: &str) {
    pod.until(&format!("a waiting container that says {text:?}"), |pod| {
        pod.container("main")["state"]["waiting"]["message"]
            .text()
            .contains(text)
    });
}

/// systemd starts it again.
pub fn kill_kubelet(node: &Node) {
    node.sh("systemctl kill --signal KILL --kill-whom main kubelet");
}
