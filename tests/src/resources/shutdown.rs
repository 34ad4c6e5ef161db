//! Checks of graceful node shutdown.

use crate::{Node, ObjectExt, Test, eventually, json};

const SLOW_TO_STOP_SPEC: &str =
    "containers: [{sh: 'trap \"sleep 2; exit 7\" TERM; touch /up; sleep 600 & wait',
    readinessProbe: {exec: {command: [ls, /up]}, periodSeconds: 1, timeoutSeconds: 20}}]";

/// Powers the node off under two pods. Both must stop gracefully, and the one of this priority class last.
#[track_caller]
pub fn power_off(test: &Test, node: &Node, class: &str) {
    let ordinary = test.pod("ordinary", node.spec(SLOW_TO_STOP_SPEC));
    let high_priority = test.pod(
        "favoured",
        node.spec(format!(
            "{{priorityClassName: {class}, {SLOW_TO_STOP_SPEC}}}"
        )),
    );
    ordinary.until_ready();
    high_priority.until_ready();
    eventually("the kubelet's inhibitor", || {
        node.sh("systemd-inhibit --list --mode=delay")
            .contains("kubelet")
    });

    node.sh(
        "busctl call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PowerOff b false",
    );
    eventually("its event", || {
        let events = crate::api::list("Event", "default", "");
        events.iter().any(|event| {
            event["involvedObject"]["name"] == *node.name && event["reason"] == "Shutdown"
        })
    });
    node.until("it to say so", |node| {
        node.condition("Ready")["message"]
            .text()
            .contains("node is shutting down")
    });
    let [first, last] = [ordinary, high_priority].map(|pod| {
        let ended = pod.until_seen("its exit code", |pod| {
            pod.phase() == "Failed" && pod.terminated("main")["exitCode"] == 7
        });
        assert_eq!(ended["status"]["reason"], "Terminated");
        ended.terminated("main")["finishedAt"].time()
    });
    assert!(
        last.duration_since(first).as_secs() >= 2,
        "the favoured pod ended at {last}, the other at {first}"
    );
}

/// The configuration that [`power_off_by_priority`] needs.
pub fn periods_by_priority(seconds: u32) -> String {
    let periods = [1000, 0]
        .map(|priority| json!({"priority": priority, "shutdownGracePeriodSeconds": seconds}));
    json!({"shutdownGracePeriodByPodPriority": periods}).to_string()
}

pub fn power_off_by_priority(node: &Node) {
    let test = Test::new();
    test.apply("{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: $NAMESPACE}, value: 1500}");
    let trial = [
        "run",
        "trial",
        "--image=none",
        "--dry-run=server",
        "--overrides",
    ];
    let with_class = json!({"spec": {"priorityClassName": test.namespace}}).to_string();
    eventually("the class to be known", || {
        test.kubectl(&[&trial[..], &[&with_class]].concat()).success
    });
    power_off(&test, node, &test.namespace);
}
