//! A new pod that arrives while a force-deleted pod cannot be stopped.

use super::{MINIMAL_SPEC, is_ready};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::spec::PodExt;

/// At 10 s, `web-0` is replaced by a pod with the UID `second`. The node has two cores.
fn replaced(cpu: &str) -> TestNode {
    let node = TestNode::new();
    let spec = format!("containers: [{{name: main, resources: {{requests: {{cpu: {cpu}}}}}}}]");
    node.create_pod("web-0", &spec);
    node.wait(10);
    node.world().faults.persistent = vec![(StopSandbox, Fault::Fails)];
    node.delete_pod("web-0", 0);
    node.create_pod_with_uid("web-0", "second", &spec);
    node
}

#[test]
fn a_replacement_does_not_wait_for_its_name() {
    let node = replaced("100m");
    node.wait(1);
    assert_eq!(node.first_shown("second", is_ready), Some(10.0));
}

#[test]
fn a_replacement_waits_thirty_seconds_for_resources_and_reports_it() {
    let node = replaced("1500m");
    node.wait(3);
    let status = node.pod("second").pod_status().clone();
    assert_eq!(status.reason.as_deref(), Some("WaitingForPod"));
    assert_eq!(status.start_time, None);
    assert!(node.has_event("WaitingForPod"));
    node.wait(60);
    assert_eq!(node.first_shown("second", is_ready), Some(40.0));
    assert_eq!(node.pod("second").pod_status().reason, None);
}

#[test]
fn later_deletions_do_not_extend_the_wait_of_a_pod_that_never_fits() {
    let node = TestNode::new();
    let names = ["a", "b", "c", "d"];
    names
        .iter()
        .for_each(|name| node.create_pod(name, MINIMAL_SPEC));
    node.wait(10);
    node.world().faults.persistent = vec![(StopSandbox, Fault::Fails)];
    node.delete_pod("a", 0);
    node.create_pod(
        "huge",
        "containers: [{name: main, resources: {requests: {cpu: '3'}}}]",
    );
    for name in &names[1..] {
        node.wait(20);
        node.delete_pod(name, 0);
    }
    assert_eq!(
        node.first_shown("huge", |pod| pod.is_terminal()),
        Some(40.5)
    );
}
