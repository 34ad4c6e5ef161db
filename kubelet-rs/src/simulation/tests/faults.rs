//! A runtime or an API server that fails, hangs or sends no events.

use super::{MINIMAL_SPEC, is_ready, running};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_state::EventDelivery;

#[test]
fn an_exit_whose_event_is_lost_is_found_by_the_next_listing() {
    let node = running();
    node.world().runtime.events = EventDelivery::Lost;
    node.exit("main", 1);
    node.wait(30);
    assert_eq!(node.call_times(Start, "main"), [0.0, 10.0]);
}

#[test]
fn an_ended_event_stream_is_reopened_and_followed_by_a_relist() {
    let node = running();
    node.world().runtime.subscribers.clear();
    node.exit("main", 1);
    node.wait(0.5);
    node.exit("main", 1);
    node.wait(0.1);
    assert_eq!(node.call_times(Start, "main"), [0.0, 3.5]);
    let waiting = node
        .container_status("web", "main")
        .state
        .unwrap()
        .waiting
        .unwrap();
    assert_eq!(waiting.reason.as_deref(), Some("CrashLoopBackOff"));
}

#[test]
fn a_runtime_without_events_is_listed_every_second() {
    let mut node = TestNode::new();
    node.world().runtime.events = EventDelivery::Unimplemented;
    node.restart_daemon();
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(3.5);
    node.exit("main", 1);
    node.wait(30);
    assert_eq!(node.call_times(Start, "main"), [0.0, 4.0]);
}

#[test]
fn a_failed_sandbox_is_tried_again_up_to_every_ten_seconds() {
    let node = TestNode::new();
    (0..6).for_each(|_| node.inject(RunSandbox, Fault::Fails));
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(60);
    assert_eq!(
        node.call_times(RunSandbox, "web"),
        [0.0, 1.0, 3.0, 7.0, 15.0, 25.0, 35.0]
    );
    assert_eq!(node.first_shown("web", is_ready), Some(35.0));
    assert!(node.has_event("FailedCreatePodSandBox"));
}

#[test]
fn exactly_one_container_runs_after_a_fault_in_any_call_of_a_start() {
    for operation in [RunSandbox, Create, Start] {
        for fault in [
            Fault::Fails,
            Fault::FailsAfterEffect,
            Fault::AnswersLate(600),
            Fault::Hangs,
        ] {
            let node = TestNode::new();
            node.inject(operation, fault);
            node.create_pod("web", &format!("{{restartPolicy: Never, {MINIMAL_SPEC}}}"));
            node.wait(250);
            assert!(
                is_ready(&node.pod("web")),
                "{operation:?} {fault:?}\n{}",
                node.call_log()
            );
            let world = node.world();
            assert_eq!(
                world.runtime.started("web").count(),
                1,
                "{operation:?} {fault:?}"
            );
            assert_eq!(world.runtime.sandboxes.len(), 1, "{operation:?} {fault:?}");
        }
    }
}

#[test]
fn nothing_is_left_after_a_fault_in_any_call_of_a_deletion() {
    for operation in [Stop, StopSandbox, RemoveSandbox, List] {
        for fault in [
            Fault::Fails,
            Fault::FailsAfterEffect,
            Fault::AnswersLate(600),
            Fault::Hangs,
        ] {
            let node = running();
            node.inject(operation, fault);
            node.delete_pod("web", 30);
            node.wait(250);
            assert_eq!(
                node.world().faults.pending,
                [],
                "{operation:?} was not called"
            );
            assert_eq!(node.remains_of("web"), [""; 0], "{operation:?} {fault:?}");
        }
    }
}

#[test]
fn a_call_that_hangs_holds_up_no_other_pod() {
    let node = running();
    node.inject(Stop, Fault::Hangs);
    node.delete_pod("web", 30);
    node.wait(1);
    node.create_pod("other", "containers: [{name: other}]");
    node.wait(1);
    assert_eq!(node.first_shown("other", is_ready), Some(4.5));
}

#[test]
fn containers_restart_during_an_api_outage_and_the_status_follows_within_five_seconds() {
    let node = running();
    node.set_api_reachable(false);
    node.exit("main", 1);
    node.wait(3600);
    assert_eq!(node.call_times(Start, "main"), [0.0, 3.5]);
    assert_eq!(node.container_status("web", "main").restart_count, 0);
    node.create_pod("later", "containers: [{name: later}]");
    node.set_api_reachable(true);
    node.wait(5.1);
    assert_eq!(node.container_status("web", "main").restart_count, 1);
    assert!(is_ready(&node.pod("later")));
}

#[test]
fn a_daemon_that_starts_without_the_api_server_removes_nothing() {
    let mut node = running();
    let calls = node.call_log();
    node.set_api_reachable(false);
    node.restart_daemon();
    node.wait(3600);
    node.set_api_reachable(true);
    node.wait(60);
    assert_eq!(node.call_log(), calls);
    assert!(is_ready(&node.pod("web")));
}
