//! A container's own restart policy and rules, and `RestartAllContainers`.

use serde_json::json;

use super::{has_condition, is_ready};
use crate::runtime::labels;
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;

const RESTART_ALL: &str = "restartPolicy: Never, restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}]";

#[test]
fn the_first_rule_that_matches_beats_the_containers_policy_which_beats_the_pods() {
    let rule = |operator| {
        format!(
            ", restartPolicyRules: [{{action: Restart, exitCodes: {{operator: {operator}, values: [0, 42]}}}}]"
        )
    };
    for (pod_policy, own, code, phase) in [
        ("Never", format!("Never{}", rule("In")), 42, "Running"),
        ("Never", format!("Never{}", rule("In")), 0, "Running"),
        ("Never", format!("Never{}", rule("In")), 1, "Failed"),
        ("Never", format!("Never{}", rule("NotIn")), 1, "Running"),
        ("Always", format!("Never{}", rule("NotIn")), 0, "Succeeded"),
        ("Always", "OnFailure".to_owned(), 0, "Succeeded"),
        ("Never", "OnFailure".to_owned(), 1, "Running"),
        ("Never", "Always".to_owned(), 0, "Running"),
    ] {
        let node = TestNode::new();
        node.exits_after("main", 1, code);
        let spec = format!(
            "{{restartPolicy: {pod_policy}, containers: [{{name: main, restartPolicy: {own}}}]}}"
        );
        node.create_pod("web", &spec);
        node.wait(12.5);
        let starts: &[f64] = if phase == "Running" {
            &[0.0, 1.0, 12.0]
        } else {
            &[0.0]
        };
        assert_eq!(node.call_times(Start, "main"), starts, "{spec} {code}");
        assert_eq!(node.phase("web"), phase, "{spec} {code}");
    }
}

#[test]
fn an_init_container_that_must_not_restart_fails_a_pod_that_always_does() {
    let node = TestNode::new();
    node.exits_after("init", 1, 1);
    node.create_pod(
        "web",
        "{initContainers: [{name: init, restartPolicy: Never}], containers: [{name: main}]}",
    );
    node.wait(30);
    assert_eq!(node.call_times(Start, "init"), [0.0]);
    assert_eq!(node.phase("web"), "Failed");
}

/// At 10 s, `source` has just asked for a restart of all. `slow` ignores its signal, and has a hook.
fn restarting() -> TestNode {
    let node = TestNode::new();
    node.exits_after("init", 1, 0);
    node.exits_after("done", 1, 0);
    node.shuts_down_in("slow", 600);
    node.create_pod(
        "web",
        &format!(
            "{{restartPolicy: Never, initContainers: [{{name: init}}, {{name: sidecar, restartPolicy: Always}}],
              containers: [{{name: source, {RESTART_ALL}}}, {{name: done}}, {{name: slow, lifecycle: {{preStop: {{exec: {{command: [hook]}}}}}}}}]}}"
        ),
    );
    node.wait(10);
    node.exit("source", 42);
    node
}

#[track_caller]
fn assert_all_restarted_once(node: &TestNode) {
    for name in ["init", "sidecar", "source", "done", "slow"] {
        let status = node.container_status("web", name);
        assert_eq!(status.restart_count, 1, "{name}\n{}", node.call_log());
        assert!(status.last_state.unwrap().terminated.is_some(), "{name}");
    }
    assert_eq!(node.call_times(RunSandbox, "web"), [0.0]);
    assert_eq!(node.phase("web"), "Running");
    assert!(!has_condition(&node.pod("web"), "AllContainersRestarting"));
}

#[test]
fn all_containers_are_killed_with_no_hook_and_start_again_in_order() {
    let node = restarting();
    node.wait(1);
    assert!(has_condition(&node.pod("web"), "AllContainersRestarting"));
    assert!(has_condition(&node.pod("web"), "Initialized") && !is_ready(&node.pod("web")));
    node.wait(600);
    assert_eq!(node.exits("slow"), [(12.0, 137)]);
    assert_eq!(node.call_times(Exec, "hook"), [0.0; 0]);
    assert_eq!(node.call_times(Start, "init"), [0.0, 12.0]);
    assert_eq!(node.call_times(Start, "done"), [1.0, 13.0]);
    assert_all_restarted_once(&node);
}

#[test]
fn a_restart_of_all_is_done_once_whenever_the_kubelet_dies_even_with_no_status_sent() {
    for (killed_after, is_api_reachable) in [0.0, 1.0, 2.5, 3.5]
        .into_iter()
        .flat_map(|time| [(time, true), (time, false)])
    {
        let mut node = restarting();
        node.set_api_reachable(is_api_reachable);
        node.wait(killed_after);
        node.restart_daemon();
        node.set_api_reachable(true);
        node.wait(600);
        assert_all_restarted_once(&node);
    }
}

#[test]
fn each_kind_of_container_restarts_all_and_those_that_it_kills_ask_for_nothing() {
    let rule = |policy| {
        format!(
            "restartPolicy: {policy}, restartPolicyRules: [{{action: RestartAllContainers, exitCodes: {{operator: NotIn, values: [0]}}}}]"
        )
    };
    let (always, never) = (rule("Always"), rule("Never"));
    for (source, main_restarts) in [("sidecar", 1), ("init", 0), ("main", 1), ("other", 1)] {
        let node = TestNode::new();
        node.create_pod(
            "web",
            &format!(
                "{{restartPolicy: Never, initContainers: [{{name: sidecar, {always}}}, {{name: init, {never}}}],
                  containers: [{{name: main, {never}}}, {{name: other, {never}}}]}}"
            ),
        );
        node.wait(10);
        if source != "init" {
            node.exit("init", 0);
            node.wait(10);
        }
        node.exit(source, 42);
        node.wait(10);
        node.exit("init", 0);
        node.wait(600);
        let restarts = ["sidecar", "init", "main", "other"]
            .map(|name| node.container_status("web", name).restart_count);
        assert_eq!(restarts, [1, 1, main_restarts, main_restarts], "{source}");
        assert!(is_ready(&node.pod("web")), "{source}");
    }
}

#[test]
fn a_pod_is_pending_while_an_init_container_runs_again() {
    let node = TestNode::new();
    node.exits_after("init", 5, 0);
    node.create_pod(
        "web",
        &format!(
            "{{initContainers: [{{name: init}}], containers: [{{name: main, {RESTART_ALL}}}]}}"
        ),
    );
    node.wait(10);
    node.exit("main", 42);
    for phase in ["Pending", "Running"] {
        node.wait(4);
        assert_eq!(node.phase("web"), phase);
    }
    node.exits_after("init", 600, 0);
    node.shuts_down_in("init", 20);
    node.exit("main", 42);
    node.wait(4);
    node.delete_pod("web", 30);
    node.wait(4);
    assert_eq!(node.phase("web"), "Pending");
}

#[test]
fn a_container_that_has_restarted_alone_can_then_restart_all() {
    let node = TestNode::new();
    let source = RESTART_ALL.replace("Never", "Always");
    node.create_pod(
        "web",
        &format!("containers: [{{name: source, {source}}}, {{name: main}}]"),
    );
    for (code, expected) in [(1, [1, 0]), (42, [2, 1])] {
        node.wait(10);
        node.exit("source", code);
        node.wait(30);
        let restarts =
            ["source", "main"].map(|name| node.container_status("web", name).restart_count);
        assert_eq!(restarts, expected);
    }
}

#[test]
fn a_container_that_is_being_started_is_restarted_too() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        &format!("containers: [{{name: source, {RESTART_ALL}}}, {{name: main}}]"),
    );
    node.wait(10);
    node.inject(Start, Fault::AnswersLate(3));
    node.exit("main", 1);
    node.wait(1);
    node.exit("source", 42);
    node.wait(60);
    assert_eq!(node.container_status("web", "source").restart_count, 1);
    assert_eq!(node.container_status("web", "main").restart_count, 2);
    assert!(is_ready(&node.pod("web")));
}

#[test]
fn a_pod_that_always_restarts_all_has_no_back_off_and_does_not_spin() {
    let node = TestNode::new();
    node.exits_after("main", 0, 42);
    node.create_pod(
        "web",
        &format!("containers: [{{name: main, {RESTART_ALL}}}]"),
    );
    node.wait(4.5);
    assert_eq!(node.call_times(Start, "main"), [0.0, 1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_restart_that_upstreams_kubelet_has_begun_is_finished() {
    let mut node = TestNode::new();
    node.create_pod(
        "web",
        &format!("{{restartPolicy: Never, containers: [{{name: source, {RESTART_ALL}}}]}}"),
    );
    node.wait(10);
    node.kill_daemon();
    node.exit("source", 42);
    for instance in &mut node.world().runtime.containers {
        instance.is_removed = true;
        instance.config.annotations.remove(labels::ALL_RESTARTED_AT);
    }
    node.edit_pod("web", |pod| {
        pod["status"]["conditions"] =
            json!([{"type": "AllContainersRestarting", "status": "True"}]);
    });
    node.start_daemon();
    node.wait(10);
    assert_eq!(node.container_status("web", "source").restart_count, 1);
    assert!(is_ready(&node.pod("web")));
}

#[test]
fn a_container_from_before_upstreams_restart_of_all_waits_for_the_init_containers() {
    let mut node = TestNode::new();
    node.wait(10);
    node.create_pod(
        "web",
        &format!(
            "{{initContainers: [{{name: init}}], containers: [{{name: main, {RESTART_ALL}}}]}}"
        ),
    );
    node.wait(10);
    node.kill_daemon();
    for instance in &mut node.world().runtime.containers {
        instance.config.annotations.remove(labels::ALL_RESTARTED_AT);
        instance.created_at += std::time::Duration::from_secs(5);
    }
    node.edit_pod("web", |pod| {
        let crash = json!({"containerID": "fake://removed", "exitCode": 1, "startedAt": pod["status"]["startTime"]});
        pod["status"]["containerStatuses"][0]["lastState"] = json!({"terminated": crash});
    });
    node.start_daemon();
    node.wait(60);
    assert_eq!(node.call_times(Create, "main"), [0.0; 0]);
}
