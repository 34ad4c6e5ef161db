//! `postStart` and `preStop`.

use std::time::Instant;

use blackbox::*;

use crate::support::{LifecycleRecorder, requests, run_once_pod, until_final_status};

#[test]
fn exec_hooks_run_after_the_start_and_before_the_signal() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "hooked",
        r#"
        containers:
          - sh: trap "note signal; exit" TERM; touch /tmp/up; sleep 9999 & wait
            lifecycle:
              postStart: {exec: {command: [sh, -c, note post-start; gate go]}}
              preStop: {exec: {command: [sh, -c, sleep 1; note pre-stop]}}
        "#,
    );
    notes.until(&["post-start"]);
    holds_for(seconds(2), "not ready while the hook runs", || {
        !pod.get().is("Ready")
    });
    notes.open_gate("go");
    pod.until_ready();
    pod.delete();
    pod.until_gone();
    assert_eq!(notes.read(), ["post-start", "pre-stop", "signal"]);
}

#[test]
fn http_hooks_reach_their_host() {
    let test = Test::new();
    let listener = test.pod("listener", "containers: [{image: server}]");
    listener.http("/");
    let hook = |path: &str, port: u16, scheme: &str| {
        json!({"httpGet": {"host": listener.ip(), "port": port, "path": path, "scheme": scheme,
            "httpHeaders": [{"name": "X-Hook", "value": path}]}})
    };
    let hooks = json!({"postStart": hook("/on/started", 8080, "HTTP"), "preStop": hook("/on/stopping", 8443, "HTTPS")});
    let pod = test.pod("hooked", json!({"containers": [{"lifecycle": hooks}]}));
    pod.until_ready();
    assert_eq!(
        (
            requests(&listener, "/on/started").len(),
            requests(&listener, "/on/stopping").len()
        ),
        (1, 0)
    );
    pod.delete();
    pod.until_gone();
    assert_eq!(
        requests(&listener, "/on/stopping")[0]["headers"]["x-hook"],
        "/on/stopping"
    );
}

#[test]
fn sleep_hooks_delay_readiness_and_the_signal() {
    let test = Test::new();
    let created = Instant::now();
    let pod = test.pod(
        "sleeper",
        "containers: [{lifecycle: {postStart: {sleep: {seconds: 4}}, preStop: {sleep: {seconds: 5}}}}]",
    );
    pod.until_ready();
    assert!(created.elapsed() >= seconds(4));
    let deleted = Instant::now();
    pod.delete();
    assert_eq!(until_final_status(&pod).terminated("main")["exitCode"], 0);
    assert!(deleted.elapsed() >= seconds(5));
}

#[test]
fn a_failed_post_start_hook_stops_its_container() {
    let test = Test::new();
    let spec = "
        terminationGracePeriodSeconds: 1
        containers: [{command: [sleep, '9999'], lifecycle: {postStart: {exec: {command: ['false']}}}}]
        ";
    let pod = run_once_pod(&test, "failing", spec);
    pod.until_event("FailedPostStartHook", "");
    pod.until_phase("Failed");
    assert!(!pod.history().iter().any(|pod| pod.is("Ready")));
}

#[test]
fn a_failed_pre_stop_hook_does_not_hold_up_the_signal() {
    let test = Test::new();
    let pod = test.pod(
        "failing",
        "{terminationGracePeriodSeconds: 600, containers: [{lifecycle: {preStop: {exec: {command: ['false']}}}}]}",
    );
    pod.until_ready();
    pod.delete();
    pod.until_event("FailedPreStopHook", "");
    pod.until_gone();
}

#[test]
fn a_pre_stop_hook_that_never_ends_is_cut_off_when_the_grace_period_ends() {
    let test = Test::new();
    let spec = "
        terminationGracePeriodSeconds: 4
        containers: [{command: [sleep, '9999'], lifecycle: {preStop: {exec: {command: [sleep, '9999']}}}}]
        ";
    let pod = test.pod("stubborn", spec);
    pod.until_ready();
    pod.delete();
    let last = until_final_status(&pod);
    let deadline = pod.until_seen("its deadline", |pod| {
        pod["metadata"]["deletionGracePeriodSeconds"] == 4
    });
    let late = last.terminated("main")["finishedAt"].time().as_second()
        - deadline["metadata"]["deletionTimestamp"].time().as_second();
    assert_eq!(last.terminated("main")["exitCode"], 137);
    assert!(late >= -1, "killed {late} s after the grace period");
}

#[test]
fn an_overdue_pre_stop_hook_runs_on_after_the_signal() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let hook = "until [ -e /tmp/signalled ]; do sleep 0.1; done; sleep 0.3; note late";
    let script =
        "trap 'touch /tmp/signalled' TERM; note started; while true; do sleep 1 & wait; done";
    let spec = json!({"containers": [{"sh": script, "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", hook]}}}}]});
    let pod = notes.pod("slow", spec);
    notes.until(&["started"]);
    pod.delete_with_grace(2);
    notes.until(&["started", "late"]);
}
