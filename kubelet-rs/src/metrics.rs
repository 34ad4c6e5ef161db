//! What the parts record as they work, under upstream's names. `docs/metrics.md` says what each means here.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use k8s_openapi::api::core::v1::Pod;
use prometheus::{Histogram, HistogramVec, IntCounterVec, histogram_opts, opts};

use crate::pod::PodExt;
use crate::probes::Kind;

pub(crate) static POD_START: LazyLock<Histogram> = LazyLock::new(|| {
    let minutes = [1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60].map(|minutes| minutes * 60);
    let seconds = [1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45].into_iter().chain(minutes).map(f64::from);
    let buckets = [0.5].into_iter().chain(seconds).collect();
    let help = "Time from first seeing a pod until it runs.";
    register(Histogram::with_opts(histogram_opts!("kubelet_pod_start_duration_seconds", help, buckets)))
});

pub(crate) static POD_WORK: LazyLock<HistogramVec> =
    LazyLock::new(|| by_operation("kubelet_pod_worker_duration_seconds", "Time of a pod's actions, other than stops."));

pub(crate) static CGROUP_WORK: LazyLock<HistogramVec> =
    LazyLock::new(|| by_operation("kubelet_cgroup_manager_duration_seconds", "Time of changes to cgroups."));

pub(crate) static LISTING: LazyLock<Histogram> =
    LazyLock::new(|| plain("kubelet_pleg_relist_duration_seconds", "Time of a full listing of the runtime."));

pub(crate) static LISTING_INTERVAL: LazyLock<Histogram> =
    LazyLock::new(|| plain("kubelet_pleg_relist_interval_seconds", "Time from one such listing to the next."));

static STORAGE_WORK: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = vec![0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0];
    let options = histogram_opts!("storage_operation_duration_seconds", "Time of mounts and unmounts.", buckets);
    register(HistogramVec::new(options, &["migrated", "operation_name", "status", "volume_plugin"]))
});

static PROBE_RESULTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let labels = ["container", "namespace", "pod", "probe_type", "pod_uid", "result"];
    register(IntCounterVec::new(opts!("prober_probe_total", "Probes by their result."), &labels))
});

static PROBE_DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = histogram_opts!("prober_probe_duration_seconds", "Time of probes.");
    register(HistogramVec::new(options, &["container", "namespace", "pod", "probe_type"]))
});

fn plain(name: &str, help: &str) -> Histogram {
    register(Histogram::with_opts(histogram_opts!(name, help)))
}

fn by_operation(name: &str, help: &str) -> HistogramVec {
    register(HistogramVec::new(histogram_opts!(name, help), &["operation_type"]))
}

pub(crate) fn record_storage_work(operation: &str, plugin: &str, succeeded: bool, took: Duration) {
    let status = if succeeded { "success" } else { "fail-unknown" };
    STORAGE_WORK.with_label_values(&["false", operation, status, plugin]).observe(took.as_secs_f64());
}

pub(crate) fn record_probe(pod: &Pod, container: &str, kind: Kind, passed: Option<bool>, took: Duration) {
    let kind = format!("{kind:?}");
    let labels = probe_labels(pod, container, &kind, passed);
    PROBE_RESULTS.with_label_values(&labels).inc();
    PROBE_DURATIONS.with_label_values(&labels[..4]).observe(took.as_secs_f64());
}

/// Only when the pod goes, so that the failures that restarted a container are still there to be scraped.
pub(crate) fn forget_probes(pod: &Pod) {
    for container in pod.declared_containers() {
        for kind in [Kind::Startup, Kind::Liveness, Kind::Readiness].map(|kind| format!("{kind:?}")) {
            for passed in [Some(true), Some(false), None] {
                let labels = probe_labels(pod, &container.name, &kind, passed);
                PROBE_RESULTS.remove_label_values(&labels).ok();
                PROBE_DURATIONS.remove_label_values(&labels[..4]).ok();
            }
        }
    }
}

fn probe_labels<'a>(pod: &'a Pod, container: &'a str, kind: &'a str, passed: Option<bool>) -> [&'a str; 6] {
    let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
    [container, pod.pod_namespace(), pod.pod_name(), kind, pod.pod_uid(), result]
}
