//! How the node and its pods report an unhealthy runtime.

use super::{MINIMAL_SPEC, is_ready, running};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_state::EventDelivery;
use crate::spec::PodExt;

fn problem(node: &TestNode) -> Option<String> {
    node.node_state().borrow().runtime.runtime_error.clone()
}

#[test]
fn listings_that_fail_for_thirty_seconds_make_the_node_not_ready() {
    let node = running();
    node.world().faults.persistent = vec![(List, Fault::Fails)];
    // The next listing is at 10 s.
    node.wait(36);
    assert_eq!(problem(&node), None);
    node.wait(2);
    let problem_now = problem(&node).unwrap();
    assert!(problem_now.starts_with("PLEG is not healthy") && problem_now.ends_with("injected"));
    node.world().faults.persistent.clear();
    node.wait(1.1);
    assert_eq!(problem(&node), None);
}

#[test]
fn a_daemon_that_cannot_list_at_startup_reports_it_and_touches_no_pod() {
    let mut node = running();
    let calls = node.call_log();
    node.world().faults.persistent = vec![(List, Fault::Fails)];
    node.restart_daemon();
    assert!(problem(&node).unwrap().starts_with("PLEG is not healthy"));
    node.create_pod("new", "containers: [{name: new}]");
    node.wait(600);
    assert_eq!(
        node.pod("new").pod_status().reason.as_deref(),
        Some("WaitingForRuntime")
    );
    assert_eq!(node.pod("web").pod_status().reason, None);
    assert_eq!(node.call_log(), calls);
    node.world().faults.persistent.clear();
    node.wait(60);
    assert!(problem(&node).is_none() && is_ready(&node.pod("new")));
    node.exit("main", 1);
    node.wait(1);
    assert_eq!(node.container_status("web", "main").restart_count, 1);
}

#[test]
fn a_runtime_that_hangs_makes_the_node_not_ready_after_thirty_seconds() {
    let node = running();
    let object =
        serde_json::json!({"metadata": {"name": "node"}, "spec": {"podCIDRs": ["10.1.0.0/24"]}});
    node.world().api.put("nodes", object);
    node.wait(1);
    node.world().faults.persistent = vec![(Status, Fault::Hangs), (List, Fault::Hangs)];
    node.wait(30);
    assert_eq!(problem(&node), None);
    node.wait(6);
    assert!(
        problem(&node)
            .unwrap()
            .starts_with("container runtime is down")
    );
}

#[test]
fn a_runtime_that_ends_its_event_stream_at_once_is_polled_without_node_updates() {
    let mut node = TestNode::new();
    node.world().runtime.events = EventDelivery::EndsAtOnce;
    node.restart_daemon();
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(3.5);
    node.exit("main", 1);
    node.wait(296);
    assert_eq!(node.call_times(Start, "main"), [0.0, 4.0]);
    // Each change of the node state would cause a Node status update.
    assert!(!node.node_state().has_changed().unwrap());
    assert_eq!(node.world().runtime.subscriptions, 5);
}

#[test]
fn probe_results_are_published_while_a_read_of_the_runtime_hangs() {
    let node = TestNode::new();
    let probe = "{exec: {command: [test, '!', -e, broken]}, periodSeconds: 1, failureThreshold: 1}";
    let spec = format!("containers: [{{name: main, readinessProbe: {probe}}}, {{name: other}}]");
    node.create_pod("web", &spec);
    node.wait(3.5);
    node.world().faults.persistent = vec![(List, Fault::Hangs)];
    node.exit("other", 1);
    node.wait(10);
    assert!(node.container_status("web", "main").ready);
    node.set_file("main", "broken", true);
    node.wait(1);
    assert!(!node.container_status("web", "main").ready);
}

#[test]
fn a_new_pod_that_waits_for_the_runtime_reports_it() {
    let node = TestNode::new();
    node.world().faults.persistent = vec![(List, Fault::Fails)];
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(11);
    let status = node.pod("web").pod_status().clone();
    assert_eq!(status.reason.as_deref(), Some("WaitingForRuntime"));
    assert_eq!(status.start_time, None);
    assert!(node.has_event("WaitingForRuntime"));
    node.world().faults.persistent.clear();
    node.wait(3);
    let pod = node.pod("web");
    assert!(is_ready(&pod));
    assert_eq!(pod.pod_status().reason, None);
    assert_eq!(pod.pod_status().message, None);
}
