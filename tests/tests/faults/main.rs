//! Faults and bad input. `SEED` orders the faults, and `KILLS` is how often a daemon is killed at random. Another test
//! kills the kubelet after every `STRIDE`th file system change in a pod's life.

mod api_connections;
mod api_objects;
mod api_server;
mod bad_input;
mod chaos;
mod fault;
mod hangs;
mod load_balancer;
mod offline;
mod recovery;
mod runtime;
mod supervision;

use blackbox::{Node, Pod, Test, pod_manifest};

/// Writes or replaces a throwaway node's one static pod manifest, and returns the mirror pod.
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
