//! Deletion, eviction and deadlines: who is signalled when, and when the kill comes.

use super::{PLAIN, has_condition};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::Node;
use crate::simulation::runtime_state::{KILLED, TERMINATED};
use crate::spec::PodExt;

const STUBBORN: u64 = 3600;
const WITH_SIDECARS: &str = "
initContainers: [{name: first, restartPolicy: Always}, {name: second, restartPolicy: Always}]
containers: [{name: main}]";

/// A pod that has run for ten seconds, and whose container `main` takes so long to shut down.
fn running(spec: &str, shutdown_seconds: u64) -> Node {
    let node = Node::new();
    node.shuts_down_in("main", shutdown_seconds);
    node.create_pod("web", spec);
    node.wait(10);
    node
}

fn with_pre_stop(seconds: u32) -> String {
    format!(
        "containers: [{{name: main, lifecycle: {{preStop: {{exec: {{command: [sleep, '{seconds}']}}}}}}}}]"
    )
}

#[test]
fn a_pod_is_gone_as_soon_as_its_container_has_ended() {
    let node = running(PLAIN, 3);
    node.delete_pod("web", 30);
    node.wait(2.9);
    assert_eq!(
        node.traces("web").len(),
        5,
        "its object, sandbox, cgroup and two folders"
    );
    node.wait(0.2);
    assert_eq!(node.exits("main"), [(13.0, TERMINATED)]);
    assert_eq!(node.traces("web"), [""; 0]);
}

#[test]
fn one_grace_period_covers_the_hook_and_the_signal_which_gets_two_seconds_at_least() {
    for (hook, grace, signal_at, kill_at) in [
        (5, 30, 15.0, 40.0),
        (29, 30, 39.0, 41.0),
        (100, 30, 40.0, 42.0),
        (100, 0, 11.0, 13.0),
    ] {
        let node = running(&with_pre_stop(hook), STUBBORN);
        node.delete_pod("web", grace);
        node.wait(60);
        assert_eq!(
            node.times(Stop, "main")[0],
            signal_at,
            "a hook of {hook} s in {grace} s"
        );
        assert_eq!(
            node.exits("main"),
            [(kill_at, KILLED)],
            "a hook of {hook} s in {grace} s"
        );
    }
}

#[test]
fn a_second_deletion_can_shorten_the_grace_period() {
    let node = running(PLAIN, STUBBORN);
    node.delete_pod("web", 600);
    node.wait(10);
    node.delete_pod("web", 5);
    node.wait(60);
    assert_eq!(node.exits("main"), [(25.0, KILLED)]);
}

#[test]
fn a_deletion_interrupts_a_pull_and_a_post_start_hook() {
    let hooked = "containers: [{name: main, lifecycle: {postStart: {sleep: {seconds: 600}}}}]";
    for spec in ["containers: [{name: main, image: 'large:1'}]", hooked] {
        let node = Node::new();
        node.inject(Pull, Fault::Hangs);
        node.create_pod("web", spec);
        node.wait(10);
        assert_eq!(node.phase("web"), "Pending");
        node.delete_pod("web", 30);
        node.wait(0.1);
        assert_eq!(node.traces("web"), [""; 0], "{spec}");
    }
}

#[test]
fn sidecars_stop_last_and_in_reverse() {
    let node = running(WITH_SIDECARS, 4);
    node.shuts_down_in("second", 3);
    node.delete_pod("web", 30);
    node.wait(60);
    assert_eq!(
        ["main", "second", "first"].map(|name| node.times(Stop, name)),
        [[10.0], [14.0], [17.0]]
    );
}

#[test]
fn sidecars_wait_no_longer_than_the_grace_period() {
    let node = running(WITH_SIDECARS, STUBBORN);
    node.shuts_down_in("first", STUBBORN);
    node.shuts_down_in("second", STUBBORN);
    node.delete_pod("web", 30);
    node.wait(60);
    assert_eq!(
        ["main", "second", "first"].map(|name| node.exits(name)),
        [40.0, 42.0, 42.0].map(|time| [(time, KILLED)])
    );
}

#[test]
fn sidecars_stop_when_a_job_is_done() {
    let node = running(&format!("{WITH_SIDECARS}\nrestartPolicy: Never"), 0);
    node.exit("main", 0);
    node.wait(0.1);
    assert_eq!(node.exits("first"), [(10.0, TERMINATED)]);
    assert_eq!(node.phase("web"), "Succeeded");
}

#[test]
fn the_active_deadline_counts_from_the_pods_start_whatever_the_daemon_does() {
    let mut node = running(&format!("{{activeDeadlineSeconds: 100, {PLAIN}}}"), 0);
    node.restart_daemon();
    node.wait(200);
    assert_eq!(node.exits("main"), [(100.0, TERMINATED)]);
    assert_eq!(node.phase("web"), "Failed");
    assert_eq!(
        node.pod("web").pod_status().reason.as_deref(),
        Some("DeadlineExceeded")
    );
}

#[test]
fn an_eviction_caps_the_grace_period_and_a_hard_one_skips_the_hook() {
    for (grace, kill_at, hooks) in [(0, 10.0, 0), (8, 18.0, 1), (600, 40.0, 1)] {
        let node = running(&with_pre_stop(1), STUBBORN);
        node.evict("web", grace);
        node.wait(60);
        assert_eq!(node.exits("main"), [(kill_at, KILLED)], "{grace} s");
        assert_eq!(node.times(Exec, "1").len(), hooks, "{grace} s");
        assert_eq!(
            node.first_shown("web", |pod| pod.has_finished()),
            Some(kill_at)
        );
        let pod = node.pod("web");
        assert_eq!(pod.pod_status().reason.as_deref(), Some("Evicted"));
        assert!(has_condition(&pod, "DisruptionTarget"));
    }
}

#[test]
fn a_pod_that_went_while_the_daemon_was_down_still_gets_its_hook() {
    let mut node = running(&with_pre_stop(5), 0);
    node.kill_daemon();
    node.wait(10);
    node.world().api.remove("pods", "web");
    node.allow_kill("web", 30);
    node.start_daemon();
    node.wait(6);
    assert_eq!(node.times(Exec, "5"), [20.0]);
    assert_eq!(node.exits("main"), [(25.0, TERMINATED)]);
    assert_eq!(node.traces("web"), [""; 0]);
}

#[test]
fn a_second_deletion_cuts_a_hook_short() {
    let node = running(&with_pre_stop(600), 0);
    node.delete_pod("web", 600);
    node.wait(10);
    node.delete_pod("web", 5);
    node.wait(60);
    assert_eq!(node.exits("main"), [(25.0, TERMINATED)]);
}

#[test]
fn what_has_no_pod_and_no_sandbox_goes_as_soon_as_a_daemon_starts() {
    let mut node = running(PLAIN, 0);
    node.kill_daemon();
    node.world().api.remove("pods", "web");
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.remove_sandbox(&sandbox).unwrap();
    assert_eq!(node.traces("web").len(), 3, "its cgroup and two folders");
    node.start_daemon();
    node.wait(0.1);
    assert_eq!(node.traces("web"), [""; 0]);
}

#[test]
fn a_pod_past_its_deadline_is_unready_and_says_why_while_it_stops() {
    let node = running(&format!("{{activeDeadlineSeconds: 20, {PLAIN}}}"), STUBBORN);
    node.wait(11);
    assert_eq!(node.phase("web"), "Running");
    assert!(!has_condition(&node.pod("web"), "Ready"));
    assert!(node.has_event("DeadlineExceeded"));
}

#[test]
fn containers_that_were_never_due_are_not_shown_as_killed() {
    let node = running(
        &format!("{{initContainers: [{{name: first}}, {{name: second}}], {PLAIN}}}"),
        0,
    );
    node.evict("web", 0);
    node.wait(1);
    let has_ended = |name| {
        node.container_status("web", name)
            .state
            .unwrap()
            .terminated
            .is_some()
    };
    assert_eq!(
        ["first", "second", "main"].map(has_ended),
        [true, false, false]
    );
}

#[test]
fn a_pod_that_went_while_the_node_was_cut_off_gets_its_grace_period() {
    let node = running(PLAIN, 20);
    node.set_api_reachable(false);
    node.allow_kill("web", 30);
    node.world().api.remove("pods", "web");
    node.world().api.compact();
    node.set_api_reachable(true);
    node.wait(60);
    let codes: Vec<_> = node
        .exits("main")
        .into_iter()
        .map(|(_, code)| code)
        .collect();
    assert_eq!(codes, [TERMINATED]);
}
