//! The series of `/metrics/probes`.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Resource;
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};

use super::results::{ProbeResult, ProbeType};
use crate::spec::PodExt;

/// The duration histogram has this many of the counter's labels, from the first on.
const DURATION_LABEL_COUNT: usize = 4;

static PROBE_TOTAL: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let labels = [
        "container",
        "namespace",
        "pod",
        "probe_type",
        "pod_uid",
        "result",
    ];
    register(IntCounterVec::new(
        opts!("prober_probe_total", "Probes by their result."),
        &labels,
    ))
});

static PROBE_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = histogram_opts!("prober_probe_duration_seconds", "Time of probes.");
    register(HistogramVec::new(
        options,
        &["container", "namespace", "pod", "probe_type"],
    ))
});

pub(super) fn record(
    pod: &ObjectReference,
    container: &str,
    kind: ProbeType,
    result: ProbeResult,
    duration: Duration,
) {
    let kind = format!("{kind:?}");
    let labels = label_values(pod, container, &kind, result);
    PROBE_TOTAL.with_label_values(&labels).inc();
    PROBE_DURATION
        .with_label_values(&labels[..DURATION_LABEL_COUNT])
        .observe(duration.as_secs_f64());
}

/// Removes a pod's series. They outlive container restarts, so that the failures behind a restart can be scraped.
pub(crate) fn remove_pod(pod: &Pod) {
    let reference = pod.object_ref(&());
    for container in pod.init_and_regular_containers() {
        for kind in [
            ProbeType::Startup,
            ProbeType::Liveness,
            ProbeType::Readiness,
        ]
        .map(|kind| format!("{kind:?}"))
        {
            for result in [
                ProbeResult::Success,
                ProbeResult::Failure,
                ProbeResult::Unknown,
            ] {
                let labels = label_values(&reference, &container.name, &kind, result);
                PROBE_TOTAL.remove_label_values(&labels).ok();
                PROBE_DURATION
                    .remove_label_values(&labels[..DURATION_LABEL_COUNT])
                    .ok();
            }
        }
    }
}

fn label_values<'a>(
    pod: &'a ObjectReference,
    container: &'a str,
    kind: &'a str,
    result: ProbeResult,
) -> [&'a str; 6] {
    let result = match result {
        ProbeResult::Success => "successful",
        ProbeResult::Failure => "failed",
        ProbeResult::Unknown => "unknown",
    };
    let [namespace, name, uid] =
        [&pod.namespace, &pod.name, &pod.uid].map(|part| part.as_deref().unwrap_or_default());
    [container, namespace, name, kind, uid, result]
}
