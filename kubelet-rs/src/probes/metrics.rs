//! The series of `/metrics/probes`.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use k8s_openapi::api::core::v1::Pod;
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};

use super::Kind;
use crate::spec::PodExt;

static RESULTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let labels = ["container", "namespace", "pod", "probe_type", "pod_uid", "result"];
    register(IntCounterVec::new(opts!("prober_probe_total", "Probes by their result."), &labels))
});

static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = histogram_opts!("prober_probe_duration_seconds", "Time of probes.");
    register(HistogramVec::new(options, &["container", "namespace", "pod", "probe_type"]))
});

pub(super) fn record(pod: &Pod, container: &str, kind: Kind, passed: Option<bool>, took: Duration) {
    let kind = format!("{kind:?}");
    let labels = labels_of(pod, container, &kind, passed);
    RESULTS.with_label_values(&labels).inc();
    DURATIONS.with_label_values(&labels[..4]).observe(took.as_secs_f64());
}

/// Only when the pod goes, so that the failures that restarted a container are still there to be scraped.
pub(crate) fn forget(pod: &Pod) {
    for container in pod.declared_containers() {
        for kind in [Kind::Startup, Kind::Liveness, Kind::Readiness].map(|kind| format!("{kind:?}")) {
            for passed in [Some(true), Some(false), None] {
                let labels = labels_of(pod, &container.name, &kind, passed);
                RESULTS.remove_label_values(&labels).ok();
                DURATIONS.remove_label_values(&labels[..4]).ok();
            }
        }
    }
}

fn labels_of<'a>(pod: &'a Pod, container: &'a str, kind: &'a str, passed: Option<bool>) -> [&'a str; 6] {
    let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
    [container, pod.pod_namespace(), pod.pod_name(), kind, pod.pod_uid(), result]
}
