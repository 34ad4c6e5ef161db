//! A runtime or an API server that fails, hangs or keeps silent.

use super::{PLAIN, is_ready, running};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::Node;
use crate::simulation::runtime_state::Events;

#[test]
fn an_exit_whose_event_is_lost_is_found_by_the_next_listing() {
    let node = running();
    node.world().runtime.events = Events::Lost;
    node.exit("main", 1);
    node.wait(30);
    assert_eq!(node.times(Start, "main"), [0.0, 10.0]);
}

#[test]
fn a_stream_that_ends_is_opened_again_and_what_it_missed_is_listed() {
    let node = running();
    node.world().runtime.subscribers.clear();
    node.exit("main", 1);
    node.wait(0.5);
    node.exit("main", 1);
    node.wait(0.1);
    assert_eq!(node.times(Start, "main"), [0.0, 3.5]);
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
    let mut node = Node::new();
    node.world().runtime.events = Events::Unimplemented;
    node.restart_daemon();
    node.create_pod("web", PLAIN);
    node.wait(3.5);
    node.exit("main", 1);
    node.wait(30);
    assert_eq!(node.times(Start, "main"), [0.0, 4.0]);
}

#[test]
fn a_failed_sandbox_is_tried_again_up_to_every_ten_seconds() {
    let node = Node::new();
    (0..6).for_each(|_| node.inject(RunSandbox, Fault::Fails));
    node.create_pod("web", PLAIN);
    node.wait(60);
    assert_eq!(
        node.times(RunSandbox, "web"),
        [0.0, 1.0, 3.0, 7.0, 15.0, 25.0, 35.0]
    );
    assert_eq!(node.first_shown("web", is_ready), Some(35.0));
    assert!(node.has_event("FailedCreatePodSandBox"));
}

#[test]
fn whichever_call_of_a_start_goes_wrong_one_container_runs_in_the_end() {
    for operation in [RunSandbox, Create, Start] {
        for fault in [
            Fault::Fails,
            Fault::FailsAfterEffect,
            Fault::AnswersLate(600),
            Fault::Hangs,
        ] {
            let node = Node::new();
            node.inject(operation, fault);
            node.create_pod("web", &format!("{{restartPolicy: Never, {PLAIN}}}"));
            node.wait(250);
            assert!(
                is_ready(&node.pod("web")),
                "{operation:?} {fault:?}\n{}",
                node.story()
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
fn whichever_call_of_a_deletion_goes_wrong_nothing_is_left_in_the_end() {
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
            assert_eq!(node.traces("web"), [""; 0], "{operation:?} {fault:?}");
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
fn containers_restart_while_the_api_server_is_away_and_the_status_follows_within_five_seconds() {
    let node = running();
    node.set_api_reachable(false);
    node.exit("main", 1);
    node.wait(3600);
    assert_eq!(node.times(Start, "main"), [0.0, 3.5]);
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
    let calls = node.story();
    node.set_api_reachable(false);
    node.restart_daemon();
    node.wait(3600);
    node.set_api_reachable(true);
    node.wait(60);
    assert_eq!(node.story(), calls);
    assert!(is_ready(&node.pod("web")));
}
