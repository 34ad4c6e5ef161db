//! Deletion, eviction and deadlines: when each container is signalled, and when it is killed.

use super::{MINIMAL_SPEC, has_condition};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_state::{SIGKILL_EXIT_CODE, SIGTERM_EXIT_CODE};
use crate::spec::PodExt;

const IGNORES_SIGTERM_SECONDS: u64 = 3600;
const WITH_SIDECARS: &str = "
initContainers: [{name: first, restartPolicy: Always}, {name: second, restartPolicy: Always}]
containers: [{name: main}]";

/// A pod that has run for ten seconds, and whose container `main` takes `shutdown_seconds` to exit when signalled.
fn running(spec: &str, shutdown_seconds: u64) -> TestNode {
    let node = TestNode::new();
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
    let node = running(MINIMAL_SPEC, 3);
    node.delete_pod("web", 30);
    node.wait(2.9);
    assert_eq!(
        node.remains_of("web").len(),
        5,
        "its object, sandbox, cgroup and two directories"
    );
    node.wait(0.2);
    assert_eq!(node.exits("main"), [(13.0, SIGTERM_EXIT_CODE)]);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn one_grace_period_covers_the_hook_and_the_signal_which_gets_two_seconds_at_least() {
    for (hook, grace, signal_at, kill_at) in [
        (5, 30, 15.0, 40.0),
        (29, 30, 39.0, 41.0),
        (100, 30, 40.0, 42.0),
        (100, 0, 11.0, 13.0),
    ] {
        let node = running(&with_pre_stop(hook), IGNORES_SIGTERM_SECONDS);
        node.delete_pod("web", grace);
        node.wait(60);
        assert_eq!(
            node.call_times(Stop, "main")[0],
            signal_at,
            "a hook of {hook} s in {grace} s"
        );
        assert_eq!(
            node.exits("main"),
            [(kill_at, SIGKILL_EXIT_CODE)],
            "a hook of {hook} s in {grace} s"
        );
    }
}

#[test]
fn a_second_deletion_can_shorten_the_grace_period() {
    let node = running(MINIMAL_SPEC, IGNORES_SIGTERM_SECONDS);
    node.delete_pod("web", 600);
    node.wait(10);
    node.delete_pod("web", 5);
    node.wait(60);
    assert_eq!(node.exits("main"), [(25.0, SIGKILL_EXIT_CODE)]);
}

#[test]
fn a_deletion_interrupts_a_pull_and_a_post_start_hook() {
    let hooked = "containers: [{name: main, lifecycle: {postStart: {sleep: {seconds: 600}}}}]";
    for spec in ["containers: [{name: main, image: 'large:1'}]", hooked] {
        let node = TestNode::new();
        node.inject(Pull, Fault::Hangs);
        node.create_pod("web", spec);
        node.wait(10);
        assert_eq!(node.phase("web"), "Pending");
        node.delete_pod("web", 30);
        node.wait(0.1);
        assert_eq!(node.remains_of("web"), [""; 0], "{spec}");
    }
}

#[test]
fn sidecars_stop_last_and_in_reverse() {
    let node = running(WITH_SIDECARS, 4);
    node.shuts_down_in("second", 3);
    node.delete_pod("web", 30);
    node.wait(60);
    assert_eq!(
        ["main", "second", "first"].map(|name| node.call_times(Stop, name)),
        [[10.0], [14.0], [17.0]]
    );
}

#[test]
fn sidecars_wait_no_longer_than_the_grace_period() {
    let node = running(WITH_SIDECARS, IGNORES_SIGTERM_SECONDS);
    node.shuts_down_in("first", IGNORES_SIGTERM_SECONDS);
    node.shuts_down_in("second", IGNORES_SIGTERM_SECONDS);
    node.delete_pod("web", 30);
    node.wait(60);
    assert_eq!(
        ["main", "second", "first"].map(|name| node.exits(name)),
        [40.0, 42.0, 42.0].map(|time| [(time, SIGKILL_EXIT_CODE)])
    );
}

#[test]
fn sidecars_stop_when_a_job_is_done() {
    let node = running(&format!("{WITH_SIDECARS}\nrestartPolicy: Never"), 0);
    node.exit("main", 0);
    node.wait(0.1);
    assert_eq!(node.exits("first"), [(10.0, SIGTERM_EXIT_CODE)]);
    assert_eq!(node.phase("web"), "Succeeded");
}

#[test]
fn a_sidecar_is_not_restarted_while_the_last_container_is_killed_for_good() {
    for (policy, starts) in [("Never", 1), ("OnFailure", 2)] {
        let probe = "livenessProbe: {exec: {command: [test, '!', -e, broken]}, periodSeconds: 1, failureThreshold: 1}";
        let spec = WITH_SIDECARS.replace("name: main", &format!("name: main, {probe}"));
        let node = running(&format!("{spec}\nrestartPolicy: {policy}"), 20);
        node.set_file("main", "broken", true);
        node.wait(5);
        node.exit("first", 1);
        node.wait(5);
        assert_eq!(node.call_times(Start, "first").len(), starts, "{policy}");
    }
}

#[test]
fn the_active_deadline_counts_from_the_start_time_across_daemon_restarts() {
    let mut node = running(
        &format!("{{activeDeadlineSeconds: 100, {MINIMAL_SPEC}}}"),
        0,
    );
    node.restart_daemon();
    node.wait(200);
    assert_eq!(node.exits("main"), [(100.0, SIGTERM_EXIT_CODE)]);
    assert_eq!(node.phase("web"), "Failed");
    assert_eq!(
        node.pod("web").pod_status().reason.as_deref(),
        Some("DeadlineExceeded")
    );
}

#[test]
fn an_eviction_caps_the_grace_period_and_a_hard_one_skips_the_hook() {
    for (grace, kill_at, hooks) in [(0, 10.0, 0), (8, 18.0, 1), (600, 40.0, 1)] {
        let node = running(&with_pre_stop(1), IGNORES_SIGTERM_SECONDS);
        node.evict("web", grace);
        node.wait(60);
        assert_eq!(
            node.exits("main"),
            [(kill_at, SIGKILL_EXIT_CODE)],
            "{grace} s"
        );
        assert_eq!(node.call_times(Exec, "1").len(), hooks, "{grace} s");
        assert_eq!(
            node.first_shown("web", |pod| pod.is_terminal()),
            Some(kill_at)
        );
        let pod = node.pod("web");
        assert_eq!(pod.pod_status().reason.as_deref(), Some("Evicted"));
        assert!(has_condition(&pod, "DisruptionTarget"));
    }
}

#[test]
fn a_pod_deleted_while_the_daemon_was_down_still_runs_its_pre_stop_hook() {
    let mut node = running(&with_pre_stop(5), 0);
    node.kill_daemon();
    node.wait(10);
    node.world().api.remove("pods", "web");
    node.allow_kill("web", 30);
    node.start_daemon();
    node.wait(6);
    assert_eq!(node.call_times(Exec, "5"), [20.0]);
    assert_eq!(node.exits("main"), [(25.0, SIGTERM_EXIT_CODE)]);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn a_second_deletion_cuts_a_hook_short() {
    let node = running(&with_pre_stop(600), 0);
    node.delete_pod("web", 600);
    node.wait(10);
    node.delete_pod("web", 5);
    node.wait(60);
    assert_eq!(node.exits("main"), [(25.0, SIGTERM_EXIT_CODE)]);
}

#[test]
fn orphaned_cgroups_and_directories_are_removed_at_startup() {
    let mut node = running(MINIMAL_SPEC, 0);
    node.kill_daemon();
    node.world().api.remove("pods", "web");
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.remove_sandbox(&sandbox).unwrap();
    assert_eq!(
        node.remains_of("web").len(),
        3,
        "its cgroup and two directories"
    );
    node.start_daemon();
    node.wait(0.1);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn a_pod_past_its_deadline_is_unready_and_says_why_while_it_stops() {
    let node = running(
        &format!("{{activeDeadlineSeconds: 20, {MINIMAL_SPEC}}}"),
        IGNORES_SIGTERM_SECONDS,
    );
    node.wait(11);
    assert_eq!(node.phase("web"), "Running");
    assert!(!has_condition(&node.pod("web"), "Ready"));
    assert!(node.has_event("DeadlineExceeded"));
}

#[test]
fn a_pod_deleted_during_an_init_container_does_not_wait_for_sidecars_that_never_started() {
    let node = running(
        &format!(
            "{{initContainers: [{{name: init}}, {{name: sidecar, restartPolicy: Always}}], {MINIMAL_SPEC}}}"
        ),
        0,
    );
    node.delete_pod("web", 600);
    node.wait(5);
    assert_eq!(node.exits("sidecar"), []);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn containers_that_were_not_next_to_run_are_not_shown_as_killed() {
    let node = running(
        &format!("{{initContainers: [{{name: first}}, {{name: second}}], {MINIMAL_SPEC}}}"),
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
fn a_pod_deleted_during_an_api_outage_gets_its_grace_period() {
    let node = running(MINIMAL_SPEC, 20);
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
    assert_eq!(codes, [SIGTERM_EXIT_CODE]);
}
