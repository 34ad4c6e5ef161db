//! The series of `/metrics/probes`.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Resource;
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};

use super::Kind;
use crate::spec::PodExt;

static RESULTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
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

static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = histogram_opts!("prober_probe_duration_seconds", "Time of probes.");
    register(HistogramVec::new(
        options,
        &["container", "namespace", "pod", "probe_type"],
    ))
});

pub(super) fn record(
    pod: &ObjectReference,
    container: &str,
    kind: Kind,
    passed: Option<bool>,
    took: Duration,
) {
    let kind = format!("{kind:?}");
    let labels = labels_of(pod, container, &kind, passed);
    RESULTS.with_label_values(&labels).inc();
    DURATIONS
        .with_label_values(&labels[..4])
        .observe(took.as_secs_f64());
}

/// Only when the pod goes, so that the failures that restarted a container are still there to be scraped.
pub(crate) fn forget(pod: &Pod) {
    let reference = pod.object_ref(&());
    for container in pod.declared_containers() {
        for kind in [Kind::Startup, Kind::Liveness, Kind::Readiness].map(|kind| format!("{kind:?}"))
        {
            for passed in [Some(true), Some(false), None] {
                let labels = labels_of(&reference, &container.name, &kind, passed);
                RESULTS.remove_label_values(&labels).ok();
                DURATIONS.remove_label_values(&labels[..4]).ok();
            }
        }
    }
}

fn labels_of<'a>(
    pod: &'a ObjectReference,
    container: &'a str,
    kind: &'a str,
    passed: Option<bool>,
) -> [&'a str; 6] {
    let result = passed.map_or(
        "unknown",
        |passed| if passed { "successful" } else { "failed" },
    );
    let [namespace, name, uid] =
        [&pod.namespace, &pod.name, &pod.uid].map(|part| part.as_deref().unwrap_or_default());
    [container, namespace, name, kind, uid, result]
}
