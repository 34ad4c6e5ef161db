//! When probes run, and when their results take effect.

use super::is_ready;
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;

fn probed(kind: &str, command: &str, timing: &str) -> TestNode {
    let node = TestNode::new();
    let probe = format!("{{exec: {{command: [{command}]}}, {timing}}}");
    node.create_pod(
        "web",
        &format!("containers: [{{name: main, {kind}Probe: {probe}}}]"),
    );
    node
}

#[test]
fn probes_run_after_the_initial_delay_and_then_every_period() {
    let node = probed(
        "liveness",
        "'true'",
        "initialDelaySeconds: 7, periodSeconds: 5",
    );
    node.wait(25);
    assert_eq!(node.call_times(Exec, "true"), [7.0, 12.0, 17.0, 22.0]);
}

#[test]
fn a_container_is_stopped_at_the_liveness_threshold() {
    let node = probed(
        "liveness",
        "test, '!', -e, broken",
        "periodSeconds: 5, failureThreshold: 3",
    );
    node.wait(6);
    node.set_file("main", "broken", true);
    node.wait(60);
    assert_eq!(node.call_times(Stop, "main"), [20.0]);
    assert_eq!(node.call_times(Start, "main"), [0.0, 20.0]);
    assert!(node.has_event("Unhealthy"));
}

#[test]
fn a_container_that_fails_its_probe_after_outlasting_its_back_off_restarts_at_once() {
    let node = probed(
        "liveness",
        "test, '!', -e, broken",
        "periodSeconds: 5, failureThreshold: 1",
    );
    node.wait(28);
    for _ in 0..4 {
        node.set_file("main", "broken", true);
        node.wait(30);
    }
    node.wait(60);
    assert_eq!(node.call_times(Stop, "main"), [30.0, 60.0, 90.0, 120.0]);
    // The back-offs are 0, 10, 20 and 40 s.
    assert_eq!(
        node.call_times(Start, "main"),
        [0.0, 30.0, 60.0, 90.0, 160.0]
    );
}

#[test]
fn a_success_resets_the_count_of_failures() {
    let node = probed(
        "liveness",
        "test, '!', -e, broken",
        "periodSeconds: 5, failureThreshold: 3",
    );
    node.wait(1);
    for (is_broken, seconds) in [(true, 10), (false, 5)].repeat(5) {
        node.set_file("main", "broken", is_broken);
        node.wait(seconds);
    }
    assert_eq!(node.call_times(Exec, "broken").len(), 16);
    assert_eq!(node.call_times(Stop, "main"), [0.0; 0]);
}

#[test]
fn a_probe_that_never_passes_kills_no_earlier_than_upstream() {
    for kind in ["startup", "liveness"] {
        let node = probed(
            kind,
            "'false'",
            "initialDelaySeconds: 4, periodSeconds: 10, failureThreshold: 3",
        );
        node.wait(40);
        assert_eq!(node.call_times(Stop, "main"), [34.0], "{kind}");
    }
}

#[test]
fn a_probe_that_outlasts_its_timeout_fails() {
    let node = probed(
        "liveness",
        "sleep, '9'",
        "timeoutSeconds: 2, periodSeconds: 10, failureThreshold: 1",
    );
    node.wait(15);
    assert_eq!(node.call_times(Stop, "main"), [12.0]);
}

#[test]
fn a_probe_that_cannot_be_run_is_not_a_failure() {
    let node = probed(
        "liveness",
        "'true'",
        "periodSeconds: 1, failureThreshold: 1",
    );
    (0..5).for_each(|_| node.inject(Exec, Fault::Fails));
    node.wait(9.5);
    assert_eq!(node.call_times(Exec, "true").len(), 10);
    assert_eq!(node.call_times(Stop, "main"), [0.0; 0]);
}

#[test]
fn early_readiness_probes_run_until_the_first_success_and_record_no_events() {
    let node = probed(
        "readiness",
        "test, -e, ready",
        "initialDelaySeconds: 1, periodSeconds: 600",
    );
    node.wait(3);
    node.set_file("main", "ready", true);
    node.wait(500);
    let ready_at = node.first_shown("web", is_ready).unwrap();
    assert!((3.0..4.1).contains(&ready_at), "{ready_at}");
    assert_eq!(node.call_times(Exec, "ready").last(), Some(&ready_at));
    let world = node.world();
    let failures = world
        .api
        .all("events")
        .filter(|event| event["reason"] == "Unhealthy");
    assert_eq!(
        failures
            .map(|event| event["count"].as_i64())
            .collect::<Vec<_>>(),
        [Some(1)]
    );
}

#[test]
fn readiness_follows_both_thresholds() {
    let timing =
        "initialDelaySeconds: 1, periodSeconds: 5, successThreshold: 2, failureThreshold: 2";
    let node = probed("readiness", "test, -e, ready", timing);
    node.wait(0.5);
    node.set_file("main", "ready", true);
    node.wait(12);
    assert_eq!(node.first_shown("web", is_ready), Some(6.0));
    node.set_file("main", "ready", false);
    node.wait(8.4);
    assert!(is_ready(&node.pod("web")));
    node.wait(0.2);
    assert!(!is_ready(&node.pod("web")));
}

#[test]
fn the_other_probes_begin_as_soon_as_startup_passes() {
    let node = TestNode::new();
    let spec = "
containers:
- name: main
  startupProbe: {exec: {command: [test, -e, started]}, initialDelaySeconds: 8}
  readinessProbe: {exec: {command: ['true']}, periodSeconds: 100}
  livenessProbe: {exec: {command: [test, '!', -e, broken]}, periodSeconds: 100}";
    node.create_pod("web", spec);
    node.wait(1);
    node.set_file("main", "started", true);
    node.wait(60);
    assert_eq!(
        ["started", "true", "broken"].map(|word| node.call_times(Exec, word)),
        [[8.0]; 3]
    );
    assert_eq!(node.first_shown("web", is_ready), Some(8.0));
}

#[test]
fn a_probes_grace_period_overrides_the_pods() {
    let node = probed(
        "liveness",
        "'false'",
        "failureThreshold: 1, terminationGracePeriodSeconds: 5",
    );
    node.shuts_down_in("main", 3600);
    node.wait(20);
    assert_eq!(node.exits("main"), [(15.0, 137)]);
}

#[test]
fn a_new_daemon_keeps_a_pod_ready_and_goes_on_probing_it() {
    let mut node = probed("readiness", "'true'", "periodSeconds: 10");
    node.wait(5);
    let before = node.pod("web");
    node.restart_daemon();
    node.wait(10.5);
    assert!(is_ready(&before));
    assert_eq!(node.pod("web"), before);
    assert!(node.call_times(Exec, "true").len() > 1);
}

#[test]
fn a_slow_start_gets_no_warning_in_its_first_period() {
    for kind in ["liveness", "startup"] {
        let node = probed(kind, "test, -e, up", "periodSeconds: 10");
        node.wait(1);
        node.set_file("main", "up", true);
        node.wait(60);
        assert!(!node.has_event("Unhealthy"), "{kind}");
    }
}

#[test]
fn a_probe_that_keeps_failing_is_tried_early_ten_times_and_then_once_a_period() {
    let node = probed("readiness", "test, -e, ready", "periodSeconds: 60");
    node.wait(200);
    let times = node.call_times(Exec, "ready");
    assert_eq!(times[11..], [60.0, 120.0, 180.0]);
    assert!(times[10] < 15.0, "{times:?}");
}
