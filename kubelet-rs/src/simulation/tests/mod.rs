//! Each test covers one behaviour, with its exact times. The black-box tests wait for the same behaviours, but do not
//! time them.

mod api_faults;
mod early_pulls;
mod exclusive_cpus;
mod faults;
mod health;
mod images;
mod memory;
mod newer_api;
mod offline;
mod pod_level_resize;
mod probes;
mod replacements;
mod requests;
mod resize;
mod restart_rules;
mod restarts;
mod starts;
mod stops;

use k8s_openapi::api::core::v1::Pod;

use super::node::TestNode;
use crate::spec::PodExt;

const MINIMAL_SPEC: &str = "containers: [{name: main}]";

/// A node that has run the pod `web` for 3.5 s.
fn running() -> TestNode {
    let node = TestNode::new();
    node.create_pod("web", MINIMAL_SPEC);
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
