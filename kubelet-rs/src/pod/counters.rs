//! Upstream's counters of the pods that were admitted or rejected, and of the sandboxes and containers that were
//! started, that failed to, and that have ended.

use std::sync::LazyLock;

use component::metrics::{counter, counter_by};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use prometheus::{IntCounter, IntCounterVec};

use crate::metrics::POD_WORKER_START_DURATION;
use crate::spec::api_values::{RejectionReason, WaitingReason};
use crate::spec::{CONFIG_SEEN_ANNOTATION, PodExt};

struct Counters {
    rejections: IntCounterVec,
    sandboxes: IntCounter,
    sandbox_errors: IntCounter,
    starts: IntCounterVec,
    start_errors: IntCounterVec,
    terminations: IntCounterVec,
}

static COUNTERS: LazyLock<Counters> = LazyLock::new(|| Counters {
    rejections: counter_by(
        "kubelet_admission_rejections_total",
        "Pods that admission has rejected.",
        &["reason"],
    ),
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

pub(super) fn count_new_pod(pod: &Pod, now: Timestamp) {
    let first_seen = pod.annotation(CONFIG_SEEN_ANNOTATION);
    if let Some(seen) = first_seen.and_then(|text| text.parse().ok()) {
        POD_WORKER_START_DURATION.observe(now.duration_since(seen).as_secs_f64().max(0.0));
    }
}

pub(super) fn count_rejection(reason: &RejectionReason) {
    let label = match reason {
        // Users name these resources, and must not make the series grow without bound.
        RejectionReason::OutOf(resource) if resource.contains('/') => "OutOfExtendedResources",
        other => &other.to_string(),
    };
    COUNTERS.rejections.with_label_values(&[label]).inc();
}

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

pub(super) fn count_termination(pod: &Pod, container: &str, run: &ContainerStateTerminated) {
    let exit_code = run.exit_code.to_string();
    let reason = run.reason.as_deref().unwrap_or_default();
    let labels = [container_type(pod, container), &exit_code, reason];
    COUNTERS.terminations.with_label_values(&labels).inc();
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
