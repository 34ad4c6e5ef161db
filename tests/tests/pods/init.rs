//! Init containers.

use blackbox::*;

use crate::support::{LifecycleRecorder, call_runtime, run_once_pod, sandbox_id};

#[test]
fn init_containers_run_one_by_one_before_the_others() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "ordered",
        "
        initContainers: [{name: first, sh: note first; gate go; note first-ends}, {name: second, sh: note second}]
        containers: [{idle: note main}]
        ",
    );
    let early = pod.until("the first to run", |pod| pod.is_running("first"));
    assert_eq!(
        (
            early.phase(),
            early.waiting_reason("second"),
            early.waiting_reason("main")
        ),
        ("Pending", "PodInitializing", "PodInitializing")
    );
    assert_eq!(
        early.condition("Initialized")["reason"],
        "ContainersNotInitialized"
    );
    assert_eq!(
        early.condition("Initialized")["message"],
        "containers with incomplete status: [first second]"
    );

    notes.open_gate("go");
    let ready = pod.until_ready();
    notes.until(&["first", "first-ends", "second", "main"]);
    assert!(ready.is("Initialized"));
    assert_eq!(ready.terminated("second")["reason"], "Completed");
    assert_eq!(ready.container("second")["ready"], true);
}

#[test]
fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    let test = Test::new();
    let failed = run_once_pod(
        &test,
        "doomed",
        "initContainers: [{name: init, sh: exit 7}]",
    )
    .until_phase("Failed");
    assert_eq!(failed.terminated("init")["exitCode"], 7);
    assert!(!failed.was_created("main"));
    assert!(!failed.is("Initialized"));
}

#[test]
fn a_failed_init_container_is_tried_again_without_those_before_it() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "persistent",
        "
        initContainers:
          - {name: first, sh: note first}
          - {name: second, sh: note second; test $(grep -c second /usr/local/bin/notes) = 2}
        ",
    );
    let ready = pod.until_ready();
    notes.until(&["first", "second", "second"]);
    assert_eq!((ready.restarts("first"), ready.restarts("second")), (0, 1));
}

const ONE_INIT: &str =
    "{initContainers: [{name: init, sh: note init}], containers: [{idle: note main}]}";

#[test]
fn a_lost_sandbox_is_rebuilt_and_init_containers_run_again() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod("rebuilt", ONE_INIT);
    let before = pod.until_ready();
    let node = pod.node();
    notes.until(&["init", "main"]);
    node.sh(&format!(
        "ctr --namespace k8s.io tasks kill --signal KILL {}",
        sandbox_id(&node, &before)
    ));

    let after = pod.until("ready again", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    notes.until(&["init", "main", "init", "main"]);
    pod.until_event("SandboxChanged", "");
    assert!(
        pod.sh("ip addr")
            .contains(&format!("inet {}/", after["status"]["podIP"].text()))
    );
}

#[test]
fn an_init_container_that_was_only_removed_does_not_run_again() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod("pruned", ONE_INIT);
    let before = pod.until_ready();
    call_runtime(&pod.node(), "RemoveContainer", before.container_id("init"));
    // Edit the pod, to be sure that the kubelet has synced it since the removal.
    pod.patch("spec: {activeDeadlineSeconds: 9999}");
    pod.until("the edit to be seen", |pod| {
        pod["status"]["observedGeneration"] == 2
    });
    holds_for(seconds(3), "init has run once", || {
        notes.read() == ["init", "main"]
    });
    let after = pod.get();
    assert!(after.is("Ready") && after.is("Initialized"));
    assert_eq!(after.container_id("main"), before.container_id("main"));
}
