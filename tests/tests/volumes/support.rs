//! What the volume tests share.

use std::fmt::Display;

pub use blackbox::storage::{
    create_bound_claim, local_volume_spec, merged, mounts_containing, volume_name, with_volume,
};
use blackbox::{Node, ObjectExt, Pod, Test, Value, eventually, json, lab};

pub const PODS_DIRECTORY: &str = "/var/lib/kubelet/pods";

pub fn host_path(path: &str) -> Value {
    json!({"hostPath": {"path": path}})
}

/// A new directory on the node.
pub fn host_directory(node: &Node, test: &Test) -> String {
    let directory = format!("/var/tmp/{}", test.namespace);
    node.sh(&format!("mkdir -p {directory}"));
    directory
}

pub fn first_node() -> Node {
    Node::named("node1")
}

/// Creates or updates a ConfigMap or a Secret.
pub fn apply_object(test: &Test, kind: &str, name: &str, fields: impl Display) {
    test.apply(merged(
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}),
        fields,
    ));
}

pub fn pod_directory(pod: &Pod) -> String {
    format!("{PODS_DIRECTORY}/{}", pod.get().uid())
}

/// Deletes a pod, and waits until the node has nothing left of it.
pub fn delete_and_await_cleanup(pod: &Pod) {
    let node = pod.node();
    let directory = pod_directory(pod);
    pod.delete();
    pod.until_gone();
    eventually("the pod's directory to go", || !node.exists(&directory));
}

/// Edits the pod so that upstream's kubelet syncs its volumes now. Otherwise it does so only once a minute.
pub fn trigger_upstream_sync(pod: &Pod) {
    if lab::kubelet() == lab::Daemon::Upstream {
        pod.patch(
            &json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}})
                .to_string(),
        );
    }
}

pub fn until_output(pod: &Pod, script: &str, expected: &str) {
    eventually(&format!("`{script}` to print {expected:?}"), || {
        trigger_upstream_sync(pod);
        let output = pod.try_sh("main", script);
        output.success && output.stdout.trim_end() == expected
    });
}

/// Waits until the container is waiting with a message that contains this text.
pub fn until_refused(pod: &Pod, text: &str) {
    pod.until(&format!("a waiting container that says {text:?}"), |pod| {
        pod.container("main")["state"]["waiting"]["message"]
            .text()
            .contains(text)
    });
}

/// Kills the kubelet, which systemd then restarts.
pub fn kill_kubelet(node: &Node) {
    node.sh("systemctl kill --signal KILL --kill-whom main kubelet");
}
