//! Faults and bad input. `SEED` orders the faults, and `KILLS` is how often a daemon is killed at random.
//! The kubelet is also killed after one in every `STRIDE` of the changes to files that a pod takes.

mod api_connections;
mod api_objects;
mod api_server;
mod bad_input;
mod catalogue;
mod hangs;
mod load_balancer;
mod runtime;
mod storm;
mod supervision;
mod unusual_days;

use blackbox::{Node, Pod, Test, pod_manifest};

/// Writes or replaces a throwaway node's one manifest, and returns its mirror.
fn put_static_pod(test: &Test, node: &Node, spec: &str) -> Pod {
    let mut manifest = pod_manifest("static", spec);
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    manifest["spec"]["nodeName"].take();
    node.write(
        "/etc/kubernetes/manifests/static.json",
        manifest.to_string(),
    );
    test.pod_named(&format!("static-{}", node.name))
}
