//! Deletion, deadlines, and status while a pod terminates.

use std::time::Instant;

use blackbox::*;

use crate::support::{LifecycleRecorder, running_containers, until_final_status};

#[test]
fn a_deleted_pod_is_signalled_and_leaves_nothing_behind() {
    let test = Test::new();
    let pod = test.pod(
        "leaver",
        "{terminationGracePeriodSeconds: 600, volumes: [{name: scratch, emptyDir: {}}]}",
    );
    let uid = pod.until_ready().uid().to_owned();
    let node = pod.node();
    pod.sh("true");
    pod.delete();
    let last = until_final_status(&pod);
    assert_eq!(
        (last.phase(), &last.terminated("main")["exitCode"]),
        ("Succeeded", &json!(0))
    );
    pod.until_event("Killing", "Stopping container main");
    assert!(running_containers(&node, &test.namespace).is_empty());
    eventually("its directory and cgroup to go", || {
        let cgroups = node.try_sh(&format!(
            "find /sys/fs/cgroup -name '*{}*'",
            uid.replace('-', "_")
        ));
        !node.exists(&format!("/var/lib/kubelet/pods/{uid}")) && cgroups.stdout.is_empty()
    });
}

#[test]
fn a_container_that_ignores_the_signal_is_killed_when_the_grace_period_ends() {
    let test = Test::new();
    let pod = test.pod(
        "deaf",
        "{terminationGracePeriodSeconds: 600, containers: [{command: [sleep, '9999']}]}",
    );
    pod.until_ready();
    let deleted = Instant::now();
    pod.delete_with_grace(4);
    let last = until_final_status(&pod);
    assert!(deleted.elapsed() >= seconds(4));
    assert_eq!(
        (last.phase(), &last.terminated("main")["exitCode"]),
        ("Failed", &json!(137))
    );
}

#[test]
fn a_pod_that_replaces_one_deleted_by_force_is_not_confused_with_it() {
    let test = Test::new();
    let old = test.pod(
        "twin",
        "{terminationGracePeriodSeconds: 3, containers: [{command: [sleep, '9999']}]}",
    );
    let before = old.until_ready();
    old.delete_with_grace(0);
    let new = test.pod("twin", "");
    let after = new.until_ready();
    assert_ne!(after.uid(), before.uid());
    eventually("the old container to stop", || {
        running_containers(&new.node(), &test.namespace) == [after.container_id("main")]
    });
    holds_for(seconds(3), "the new pod is left alone", || {
        new.get()["status"] == after["status"]
    });
    for version in new.history().iter().filter(|pod| pod.uid() == after.uid()) {
        assert_ne!(
            version.container("main")["containerID"],
            before.container("main")["containerID"]
        );
    }
}

#[test]
fn a_pod_fails_at_its_active_deadline() {
    let test = Test::new();
    let pod = test.pod("late", "");
    pod.until_ready();
    pod.patch("spec: {activeDeadlineSeconds: 1}");
    assert_eq!(
        pod.until_phase("Failed")["status"]["reason"],
        "DeadlineExceeded"
    );
    pod.until_event("DeadlineExceeded", "");
    assert!(running_containers(&pod.node(), &test.namespace).is_empty());
}

#[test]
fn an_active_deadline_counts_from_the_start() {
    let test = Test::new();
    let created = Instant::now();
    let failed = test
        .pod("timed", "activeDeadlineSeconds: 6")
        .until_phase("Failed");
    assert_eq!(failed["status"]["reason"], "DeadlineExceeded");
    assert!(created.elapsed() >= seconds(5));
}

#[test]
fn deletion_does_not_wait_for_a_pull() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let registry = SlowRegistry::for_node(&node);
    let pod = test.pod(
        "puller",
        node.spec(format!(
            "containers: [{{image: '{}'}}]",
            registry.image("held")
        )),
    );
    eventually("the pull to begin", || !registry.pulls().is_empty());
    pod.delete();
    upstream_kubelet_fails("it finishes the pull first", || pod.until_gone());
    registry.release();
    pod.until_gone();
    assert!(running_containers(&node, &test.namespace).is_empty());
}

#[test]
fn deletion_does_not_wait_for_a_post_start_hook() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "hung",
        "containers: [{lifecycle: {postStart: {exec: {command: [sh, -c, note hook; gate go]}}}}]",
    );
    notes.until(&["hook"]);
    pod.delete_with_grace(2);
    upstream_kubelet_fails("it waits for the hook", || pod.until_gone());
    notes.open_gate("go");
    pod.until_gone();
}

#[test]
fn a_shorter_grace_period_brings_the_kill_forward() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let spec = "{terminationGracePeriodSeconds: 600, containers: [{sh: 'trap \"note signal\" TERM; note up; while :; do sleep 9999 & wait; done'}]}";
    let pod = notes.pod("deaf", spec);
    notes.until(&["up"]);
    pod.delete();
    notes.until(&["up", "signal"]);
    pod.delete_with_grace(1);
    upstream_kubelet_fails("it keeps to the first grace period", || pod.until_gone());
}

#[test]
fn a_shorter_grace_period_cuts_pre_stop_short() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let spec = "{terminationGracePeriodSeconds: 600, containers: [{lifecycle: {preStop: {exec: {command: [sh, -c, note hook; gate go]}}}}]}";
    let pod = notes.pod("slow", spec);
    pod.until_ready();
    pod.delete();
    notes.until(&["hook"]);
    pod.delete_with_grace(1);
    upstream_kubelet_fails("it lets the hook run on", || pod.until_gone());
    notes.open_gate("go");
}

#[test]
fn status_stays_current_while_a_pod_terminates() {
    let test = Test::new();
    let pod = test.pod(
        "lingering",
        "
        terminationGracePeriodSeconds: 600
        containers:
          - image: server
            args: [ready]
            env: [{name: LINGER, value: '600'}]
            readinessProbe: {httpGet: {port: 8080, path: /check/ready}, periodSeconds: 1, timeoutSeconds: 20}
          - name: quick
        ",
    );
    pod.until_ready();
    pod.delete();
    upstream_kubelet_fails(
        "it reports exits only once all containers have stopped",
        || {
            let now = pod.until("the exit to show", |pod| {
                pod.terminated("quick").is_object()
            });
            assert_eq!(
                (now.phase(), &now.container("main")["ready"]),
                ("Running", &json!(true))
            );
        },
    );
    pod.http("/off/ready");
    let now = pod.until("the failed probe to show", |pod| {
        pod.container("main")["ready"] == false
    });
    assert!(now.is_running("main") && !now.is("Ready"));
}
