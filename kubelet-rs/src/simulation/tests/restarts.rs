//! Restart policies and the back-off.

use std::time::Duration;

use super::{MINIMAL_SPEC, running, waiting_reason};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_state::SIGKILL_EXIT_CODE;
use crate::spec::PodExt;

const CRASH_LOOP: [f64; 9] = [0.0, 1.0, 12.0, 33.0, 74.0, 155.0, 316.0, 617.0, 918.0];

fn crashing_every_second() -> TestNode {
    let node = TestNode::new();
    node.exits_after("main", 1, 1);
    node.create_pod("web", MINIMAL_SPEC);
    node
}

#[test]
fn the_first_restart_is_at_once_and_later_ones_back_off_up_to_five_minutes() {
    let node = crashing_every_second();
    node.wait(1000);
    assert_eq!(node.call_times(Start, "main"), CRASH_LOOP);
    assert_eq!(
        node.first_shown("web", |pod| waiting_reason(pod) == Some("CrashLoopBackOff")),
        Some(2.0)
    );
    assert_eq!(node.container_status("web", "main").restart_count, 8);
    let waiting = node
        .container_status("web", "main")
        .state
        .unwrap()
        .waiting
        .unwrap();
    let message = "back-off 5m0s restarting failed container=main pod=web_default(web)";
    assert_eq!(waiting.message.as_deref(), Some(message));
}

#[test]
fn the_back_off_outlives_the_daemon() {
    let mut node = crashing_every_second();
    for _ in 0..20 {
        node.wait(50);
        node.restart_daemon();
    }
    assert_eq!(node.call_times(Start, "main"), CRASH_LOOP);
}

#[test]
fn only_a_run_of_over_ten_minutes_resets_the_back_off() {
    for (run, pauses) in [(599, [40.0, 80.0]), (601, [0.0, 10.0])] {
        let node = crashing_every_second();
        node.wait(20);
        node.exits_after("main", run, 1);
        node.wait(20);
        node.exits_after("main", 1, 1);
        node.wait(800);
        let starts = node.call_times(Start, "main");
        let exits = node.exits("main");
        assert_eq!(
            [3, 4].map(|index| starts[index + 1] - exits[index].0),
            pauses,
            "after {run} s"
        );
    }
}

#[test]
fn a_clock_that_is_set_back_does_not_lengthen_the_back_off() {
    let node = crashing_every_second();
    node.wait(5);
    node.world().clock.set_back(Duration::from_hours(1));
    node.wait(7.5);
    assert_eq!(node.container_status("web", "main").restart_count, 2);
}

#[test]
fn restart_policy_and_exit_code_decide_the_phase_and_the_restarts() {
    let cases = [
        ("Always", 0, "Running", 3),
        ("Always", 1, "Running", 3),
        ("OnFailure", 0, "Succeeded", 1),
        ("OnFailure", 1, "Running", 3),
        ("Never", 0, "Succeeded", 1),
        ("Never", 1, "Failed", 1),
    ];
    for (policy, code, phase, starts) in cases {
        let node = TestNode::new();
        node.exits_after("main", 1, code);
        node.create_pod(
            "web",
            &format!("{{restartPolicy: {policy}, {MINIMAL_SPEC}}}"),
        );
        node.wait(20);
        assert_eq!(node.phase("web"), phase, "{policy} and {code}");
        assert_eq!(
            node.call_times(Start, "main").len(),
            starts,
            "{policy} and {code}"
        );
    }
}

#[test]
fn a_failing_init_container_backs_off_too() {
    let node = TestNode::new();
    node.exits_after("init", 1, 1);
    node.create_pod(
        "web",
        &format!("{{initContainers: [{{name: init}}], {MINIMAL_SPEC}}}"),
    );
    node.wait(1000);
    assert_eq!(node.call_times(Start, "init"), CRASH_LOOP);
    assert_eq!(node.phase("web"), "Pending");
}

#[test]
fn a_lost_sandbox_is_replaced_at_once_and_its_init_containers_run_again() {
    let node = TestNode::new();
    node.exits_after("init", 2, 0);
    node.create_pod(
        "web",
        &format!("{{initContainers: [{{name: init}}], {MINIMAL_SPEC}}}"),
    );
    node.wait(25);
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.kill_sandbox(&sandbox).unwrap();
    node.wait(25);
    assert_eq!(node.call_times(RunSandbox, "web"), [0.0, 25.0]);
    assert_eq!(node.call_times(Start, "init"), [0.0, 25.0]);
    assert_eq!(node.call_times(Start, "main"), [2.0, 27.0]);
}

#[test]
fn a_job_that_is_stopped_for_its_lost_sandbox_runs_again_though_it_exits_with_zero() {
    let node = TestNode::new();
    node.set_behavior("main", |behavior| behavior.shuts_down_cleanly = true);
    node.create_pod(
        "web",
        &format!("{{restartPolicy: OnFailure, {MINIMAL_SPEC}}}"),
    );
    node.wait(5);
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.kill_sandbox(&sandbox).unwrap();
    node.wait(5);
    assert_eq!(node.exits("main"), [(5.0, 0)]);
    assert_eq!(node.call_times(Start, "main"), [0.0, 5.0]);
    assert_eq!(node.phase("web"), "Running");
}

#[test]
fn no_container_is_started_in_a_sandbox_that_someone_else_is_stopping() {
    let node = running();
    let sandbox = node.running("main").sandbox_id;
    node.exit("main", SIGKILL_EXIT_CODE);
    node.wait(0.5);
    node.world().runtime.stop_sandbox(&sandbox).unwrap();
    node.wait(6);
    assert_eq!(node.call_times(Create, "main"), [0.0, 4.0]);

    node.wait(700);
    node.exit("main", SIGKILL_EXIT_CODE);
    node.wait(5);
    assert_eq!(node.call_times(Create, "main"), [0.0, 4.0, 711.0]);
}

#[test]
fn a_pod_without_a_sandbox_has_no_pod_ip() {
    let node = running();
    node.world().faults.persistent = vec![(RunSandbox, Fault::Fails)];
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.kill_sandbox(&sandbox).unwrap();
    node.wait(5);
    assert_eq!(node.pod("web").pod_status().pod_ip, None);
}

#[test]
fn a_pod_that_fails_with_its_sandbox_keeps_its_last_pod_ip() {
    let node = TestNode::new();
    node.shuts_down_in("main", 2);
    node.create_pod("web", "{restartPolicy: Never, containers: [{name: main}]}");
    node.wait(1);
    let sandbox = node.running("main").sandbox_id;
    node.world().runtime.kill_sandbox(&sandbox).unwrap();
    node.wait(5);
    assert_eq!(node.phase("web"), "Failed");
    assert!(node.pod("web").pod_status().pod_ip.is_some());
}

#[test]
fn init_containers_that_left_no_trace_stay_completed_when_the_pod_ends() {
    let mut node = TestNode::new();
    node.exits_after("first", 1, 0);
    node.exits_after("second", 1, 0);
    node.create_pod("web", "{restartPolicy: Never, initContainers: [{name: first}, {name: second}], containers: [{name: main}]}");
    node.wait(10);
    node.kill_daemon();
    for instance in &mut node.world().runtime.containers {
        instance.is_removed = instance.name != "main";
    }
    node.edit_pod("web", |pod| {
        pod["status"]["initContainerStatuses"] = serde_json::Value::Null
    });
    node.start_daemon();
    node.wait(10);
    node.exit("main", 0);
    node.wait(10);
    assert_eq!(node.phase("web"), "Succeeded");
    for name in ["first", "second"] {
        let end = node.container_status("web", name).state.unwrap().terminated;
        assert_eq!(end.unwrap().reason.as_deref(), Some("Completed"), "{name}");
    }
}
