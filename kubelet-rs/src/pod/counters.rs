//! Upstream's counters of the sandboxes and containers that were started, that failed to, and that have ended.

use std::sync::LazyLock;

use component::metrics::{counter, counter_by};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};
use prometheus::{IntCounter, IntCounterVec};

use crate::spec::api_values::WaitingReason;
use crate::spec::{PodExt, container_statuses};

struct Counters {
    sandboxes: IntCounter,
    sandbox_errors: IntCounter,
    starts: IntCounterVec,
    start_errors: IntCounterVec,
    terminations: IntCounterVec,
}

static COUNTERS: LazyLock<Counters> = LazyLock::new(|| Counters {
    sandboxes: counter(
        "kubelet_started_pods_total",
        "Attempts to create a sandbox.",
    ),
    sandbox_errors: counter(
        "kubelet_started_pods_errors_total",
        "Failures to create a sandbox.",
    ),
    starts: counter_by(
        "kubelet_started_containers_total",
        "Attempts to start a container.",
        &["container_type"],
    ),
    start_errors: counter_by(
        "kubelet_started_containers_errors_total",
        "Failures to start a container.",
        &["container_type", "code"],
    ),
    terminations: counter_by(
        "kubelet_terminated_containers_total",
        "Runs of containers that have ended.",
        &["container_type", "exit_code", "reason"],
    ),
});

pub(super) fn count_sandbox(has_failed: bool) {
    COUNTERS.sandboxes.inc();
    COUNTERS.sandbox_errors.inc_by(has_failed.into());
}

pub(super) fn count_start(pod: &Pod, container: &str) {
    let labels = [container_type(pod, container)];
    COUNTERS.starts.with_label_values(&labels).inc();
}

pub(super) fn count_failed_start(pod: &Pod, container: &str, reason: WaitingReason) {
    let labels = [container_type(pod, container), reason.as_str()];
    COUNTERS.start_errors.with_label_values(&labels).inc();
}

/// Counts each run once. One that is restarted at once may only ever be seen as the last state.
pub(super) fn count_terminations(pod: &Pod, old: &PodStatus, new: &PodStatus) {
    let known: Vec<_> = (container_statuses(old).flat_map(ended_runs))
        .map(|run| &run.container_id)
        .collect();
    for container in container_statuses(new) {
        for run in ended_runs(container) {
            // A status that the kubelet has made up for a container that never ran has no ID.
            if run.container_id.is_none() || known.contains(&&run.container_id) {
                continue;
            }
            let exit_code = run.exit_code.to_string();
            let reason = run.reason.as_deref().unwrap_or_default();
            let labels = [container_type(pod, &container.name), &exit_code, reason];
            COUNTERS.terminations.with_label_values(&labels).inc();
        }
    }
}

fn ended_runs(container: &ContainerStatus) -> impl Iterator<Item = &ContainerStateTerminated> {
    let states = container.state.iter().chain(&container.last_state);
    states.filter_map(|state| state.terminated.as_ref())
}

fn container_type(pod: &Pod, name: &str) -> &'static str {
    if pod.init_containers().iter().any(|one| one.name == name) {
        "init_container"
    } else if pod.pod_spec().containers.iter().any(|one| one.name == name) {
        "container"
    } else {
        "ephemeral_container"
    }
}
