//! A new pod, while one that was deleted by force cannot be taken down.

use super::{PLAIN, is_ready};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::Node;
use crate::spec::PodExt;

/// At 10 s, `web-0` is replaced by a pod with the UID `second`. The node has two cores.
fn replaced(cpu: &str) -> Node {
    let node = Node::new();
    let spec = format!("containers: [{{name: main, resources: {{requests: {{cpu: {cpu}}}}}}}]");
    node.create_pod("web-0", &spec);
    node.wait(10);
    node.world().faults.lasting = vec![(StopSandbox, Fault::Fails)];
    node.delete_pod("web-0", 0);
    node.create_pod_with_uid("web-0", "second", &spec);
    node
}

#[test]
fn it_does_not_wait_for_its_name() {
    let node = replaced("100m");
    node.wait(1);
    assert_eq!(node.first_shown("second", is_ready), Some(10.0));
}

#[test]
fn it_waits_for_room_for_thirty_seconds_and_says_so() {
    let node = replaced("1500m");
    node.wait(3);
    let status = node.pod("second").pod_status().clone();
    assert_eq!(
        (status.reason.as_deref(), status.start_time),
        (Some("WaitingForPod"), None)
    );
    assert!(node.has_event("WaitingForPod"));
    node.wait(60);
    assert_eq!(node.first_shown("second", is_ready), Some(40.0));
    assert_eq!(node.pod("second").pod_status().reason, None);
}

#[test]
fn one_that_will_never_fit_does_not_wait_for_each_pod_that_leaves_after_it_came() {
    let node = Node::new();
    let names = ["a", "b", "c", "d"];
    names.iter().for_each(|name| node.create_pod(name, PLAIN));
    node.wait(10);
    node.world().faults.lasting = vec![(StopSandbox, Fault::Fails)];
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
        node.first_shown("huge", |pod| pod.has_finished()),
        Some(40.5)
    );
}
