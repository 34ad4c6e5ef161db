//! What several of these tests need.

pub(crate) mod control_plane;
mod lifecycle_recorder;
mod runtime;

use std::fmt::Display;

use blackbox::{ObjectExt, Pod, Test, Value, yaml};

pub(crate) use lifecycle_recorder::LifecycleRecorder;
pub(crate) use runtime::{
    call_runtime, cgroup_file, container_config, running_containers, sandbox_id,
};

/// Creates a pod that runs once.
#[track_caller]
pub(crate) fn run_once_pod(test: &Test, name: &str, spec: impl Display) -> Pod {
    let mut spec = yaml(&spec.to_string());
    spec["restartPolicy"] = "Never".into();
    test.pod(name, spec)
}

/// The lines that the container `main` has printed, once the pod has succeeded.
#[track_caller]
pub(crate) fn output_lines(pod: &Pod) -> Vec<String> {
    pod.until_phase("Succeeded");
    pod.logs("main").lines().map(Into::into).collect()
}

/// Waits until the kubelet has refused the pod for this reason, and checks that it started nothing.
#[track_caller]
pub(crate) fn assert_refused(pod: &Pod, reason: &str) {
    let refused = pod.until("a verdict", |pod| pod.phase() != "Pending");
    assert_eq!(
        (refused.phase(), refused["status"]["reason"].text()),
        ("Failed", reason),
        "{}",
        pod.name
    );
    assert!(!refused.was_created("main"));
    assert_eq!(pod.until_event(reason, "")["type"], "Warning");
}

#[track_caller]
pub(crate) fn until_waiting(pod: &Pod, reason: &str) -> String {
    let waiting = pod.until_seen(reason, |pod| pod.waiting_reason("main") == reason);
    waiting.container("main")["state"]["waiting"]["message"]
        .text()
        .to_owned()
}

/// For how many seconds a terminated container ran. Both ends are rounded down.
#[track_caller]
pub(crate) fn run_duration_seconds(terminated: &Value) -> i64 {
    terminated["finishedAt"].time().as_second() - terminated["startedAt"].time().as_second()
}

/// Waits until the pod is deleted, and returns its first version with a terminal phase.
#[track_caller]
pub(crate) fn until_final_status(pod: &Pod) -> Value {
    pod.until_gone();
    pod.until_seen("a final phase", |pod| {
        ["Succeeded", "Failed"].contains(&pod.phase())
    })
}

/// The test server's record of the requests for one path.
pub(crate) fn requests(pod: &Pod, uri: &str) -> Vec<Value> {
    let all: Vec<Value> = serde_json::from_str(&pod.http("/requests")).expect("a list of requests");
    all.into_iter()
        .filter(|request| request["uri"] == uri)
        .collect()
}
