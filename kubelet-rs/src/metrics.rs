//! Histograms that several modules record, under upstream's metric names. `docs/metrics.md` describes each.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::{histogram_by, register};
use prometheus::{Histogram, HistogramVec, histogram_opts};

/// In seconds.
const POD_START_BUCKETS: &[f64] = &[
    0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 180.0, 240.0,
    300.0, 360.0, 480.0, 600.0, 900.0, 1200.0, 1800.0, 2700.0, 3600.0,
];

pub(crate) const STORAGE_BUCKETS: &[f64] = &[
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0,
];

pub(crate) static POD_START_TOTAL_DURATION: LazyLock<Histogram> = LazyLock::new(|| {
    let name = "kubelet_pod_start_total_duration_seconds";
    let help = "Time from a pod's creation until all its containers have started.";
    let options = histogram_opts!(name, help, POD_START_BUCKETS.to_vec());
    register(Histogram::with_opts(options))
});

pub(crate) static POD_WORKER_START_DURATION: LazyLock<Histogram> = LazyLock::new(|| {
    histogram(
        "kubelet_pod_worker_start_duration_seconds",
        "Time from first seeing a new pod until its task starts.",
    )
});

pub(crate) static POD_START_DURATION: LazyLock<Histogram> = LazyLock::new(|| {
    let buckets = POD_START_BUCKETS.to_vec();
    let help = "Time from first seeing a pod until it runs.";
    register(Histogram::with_opts(histogram_opts!(
        "kubelet_pod_start_duration_seconds",
        help,
        buckets
    )))
});

pub(crate) static POD_WORKER_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram_by_operation(
        "kubelet_pod_worker_duration_seconds",
        "Time of a pod's actions, other than stops.",
    )
});

pub(crate) static CGROUP_MANAGER_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram_by_operation(
        "kubelet_cgroup_manager_duration_seconds",
        "Time of changes to cgroups.",
    )
});

pub(crate) static PLEG_RELIST_DURATION: LazyLock<Histogram> = LazyLock::new(|| {
    histogram(
        "kubelet_pleg_relist_duration_seconds",
        "Time of a full listing of the runtime.",
    )
});

pub(crate) static PLEG_RELIST_INTERVAL: LazyLock<Histogram> = LazyLock::new(|| {
    histogram(
        "kubelet_pleg_relist_interval_seconds",
        "Time from one such listing to the next.",
    )
});

static STORAGE_OPERATION_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram_by(
        "storage_operation_duration_seconds",
        "Time of mounts and unmounts.",
        &["migrated", "operation_name", "status", "volume_plugin"],
        STORAGE_BUCKETS,
    )
});

fn histogram(name: &str, help: &str) -> Histogram {
    register(Histogram::with_opts(histogram_opts!(name, help)))
}

fn histogram_by_operation(name: &str, help: &str) -> HistogramVec {
    register(HistogramVec::new(
        histogram_opts!(name, help),
        &["operation_type"],
    ))
}

pub(crate) fn record_storage_operation(
    operation: &str,
    plugin: &str,
    succeeded: bool,
    duration: Duration,
) {
    let status = if succeeded { "success" } else { "fail-unknown" };
    let migrated = "false";
    STORAGE_OPERATION_DURATION
        .with_label_values(&[migrated, operation, status, plugin])
        .observe(duration.as_secs_f64());
}
