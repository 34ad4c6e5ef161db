//! What the parts record as they work, under upstream's names. `docs/metrics.md` says what each means here.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use prometheus::{Histogram, HistogramVec, histogram_opts};

pub(crate) static POD_START: LazyLock<Histogram> = LazyLock::new(|| {
    let minutes = [1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60].map(|minutes| minutes * 60);
    let seconds = [1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45]
        .into_iter()
        .chain(minutes)
        .map(f64::from);
    let buckets = [0.5].into_iter().chain(seconds).collect();
    let help = "Time from first seeing a pod until it runs.";
    register(Histogram::with_opts(histogram_opts!(
        "kubelet_pod_start_duration_seconds",
        help,
        buckets
    )))
});

pub(crate) static POD_WORK: LazyLock<HistogramVec> = LazyLock::new(|| {
    by_operation(
        "kubelet_pod_worker_duration_seconds",
        "Time of a pod's actions, other than stops.",
    )
});

pub(crate) static CGROUP_WORK: LazyLock<HistogramVec> = LazyLock::new(|| {
    by_operation(
        "kubelet_cgroup_manager_duration_seconds",
        "Time of changes to cgroups.",
    )
});

pub(crate) static LISTING: LazyLock<Histogram> = LazyLock::new(|| {
    plain(
        "kubelet_pleg_relist_duration_seconds",
        "Time of a full listing of the runtime.",
    )
});

pub(crate) static LISTING_INTERVAL: LazyLock<Histogram> = LazyLock::new(|| {
    plain(
        "kubelet_pleg_relist_interval_seconds",
        "Time from one such listing to the next.",
    )
});

static STORAGE_WORK: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = vec![
        0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0,
    ];
    let options = histogram_opts!(
        "storage_operation_duration_seconds",
        "Time of mounts and unmounts.",
        buckets
    );
    register(HistogramVec::new(
        options,
        &["migrated", "operation_name", "status", "volume_plugin"],
    ))
});

fn plain(name: &str, help: &str) -> Histogram {
    register(Histogram::with_opts(histogram_opts!(name, help)))
}

fn by_operation(name: &str, help: &str) -> HistogramVec {
    register(HistogramVec::new(
        histogram_opts!(name, help),
        &["operation_type"],
    ))
}

pub(crate) fn record_storage_work(operation: &str, plugin: &str, succeeded: bool, took: Duration) {
    let status = if succeeded { "success" } else { "fail-unknown" };
    STORAGE_WORK
        .with_label_values(&["false", operation, status, plugin])
        .observe(took.as_secs_f64());
}
