//! One behaviour each, with its exact times. The lab's tests await the same behaviours, and do not time them.

mod api_faults;
mod faults;
mod health;
mod probes;
mod requests;
mod resize;
mod restarts;
mod starts;
mod stops;
mod successors;

use k8s_openapi::api::core::v1::Pod;

use super::node::Node;
use crate::spec::PodExt;

const PLAIN: &str = "containers: [{name: main}]";

/// A node that has run the pod `web` for 3.5 s.
fn running() -> Node {
    let node = Node::new();
    node.create_pod("web", PLAIN);
    node.wait(3.5);
    node
}

fn has_condition(pod: &Pod, kind: &str) -> bool {
    let mut conditions = pod.pod_status().conditions.iter().flatten();
    conditions.any(|condition| condition.type_ == kind && condition.status == "True")
}

fn is_ready(pod: &Pod) -> bool {
    has_condition(pod, "Ready")
}

/// Why the container `main` waits, if it does.
fn waiting_reason(pod: &Pod) -> Option<&str> {
    pod.container_status("main")?
        .state
        .as_ref()?
        .waiting
        .as_ref()?
        .reason
        .as_deref()
}
