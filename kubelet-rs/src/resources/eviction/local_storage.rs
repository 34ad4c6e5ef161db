//! Checks a pod against its own limits on local storage, as upstream's `localStorageEviction`. It does no I/O.

use k8s_openapi::api::core::v1::Pod;

use crate::quantity;
use crate::spec::{PodExt, resources};
use crate::stats::summary::PodStats;

const EPHEMERAL_STORAGE: &str = "ephemeral-storage";

pub(super) struct ExceededLimit {
    /// The `eviction_signal` label of the eviction metric.
    pub(super) signal_name: &'static str,
    pub(super) message: String,
}

pub(super) fn has_limits(pod: &Pod) -> bool {
    let volumes = pod.pod_spec().volumes.iter().flatten();
    let has_empty_dir_limit = volumes
        .filter_map(|volume| volume.empty_dir.as_ref())
        .any(|empty_dir| empty_dir.size_limit.is_some());
    has_empty_dir_limit
        || pod.init_and_regular_containers().any(|container| {
            resources::limit(container.resources.as_ref(), EPHEMERAL_STORAGE).is_some()
        })
}

pub(super) fn exceeded_limit(
    pod: &Pod,
    stats: &PodStats,
    has_dedicated_image_fs: bool,
) -> Option<ExceededLimit> {
    exceeded_empty_dir_limit(pod, stats)
        .or_else(|| exceeded_pod_limit(pod, stats))
        .or_else(|| exceeded_container_limit(pod, stats, has_dedicated_image_fs))
}

fn exceeded_empty_dir_limit(pod: &Pod, stats: &PodStats) -> Option<ExceededLimit> {
    pod.pod_spec().volumes.iter().flatten().find_map(|volume| {
        let limit = volume.empty_dir.as_ref()?.size_limit.as_ref()?;
        let volume_stats = stats
            .volume
            .iter()
            .find(|stats| stats.name == volume.name)?;
        let limit_bytes = quantity::amount(EPHEMERAL_STORAGE, limit);
        exceeds(volume_stats.fs.used_bytes, limit_bytes).then(|| ExceededLimit {
            signal_name: "emptydirfs.limit",
            message: format!(
                "Usage of EmptyDir volume {:?} exceeds the limit {:?}. ",
                volume.name, limit.0
            ),
        })
    })
}

fn exceeded_pod_limit(pod: &Pod, stats: &PodStats) -> Option<ExceededLimit> {
    let limit_bytes = *resources::pod_limits(pod).get(EPHEMERAL_STORAGE)?;
    let limit = quantity::from_amount(EPHEMERAL_STORAGE, limit_bytes).0;
    exceeds(stats.ephemeral_storage?.used_bytes, limit_bytes).then(|| ExceededLimit {
        signal_name: "ephemeralpodfs.limit",
        message: format!(
            "Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "
        ),
    })
}

/// As upstream's `containerEphemeralStorageLimitEviction`, this skips sidecars, and does not count a writable layer
/// on a dedicated image filesystem.
fn exceeded_container_limit(
    pod: &Pod,
    stats: &PodStats,
    has_dedicated_image_fs: bool,
) -> Option<ExceededLimit> {
    pod.pod_spec().containers.iter().find_map(|container| {
        let limit_bytes = resources::limit(container.resources.as_ref(), EPHEMERAL_STORAGE)?;
        let container_stats = stats
            .containers
            .iter()
            .find(|stats| stats.name == container.name)?;
        let rootfs = container_stats.rootfs.filter(|_| !has_dedicated_image_fs);
        let used_bytes = [rootfs, container_stats.logs]
            .into_iter()
            .flatten()
            .map(|fs| fs.used_bytes)
            .sum();
        let limit = quantity::from_amount(EPHEMERAL_STORAGE, limit_bytes).0;
        exceeds(used_bytes, limit_bytes).then(|| ExceededLimit {
            signal_name: "ephemeralcontainerfs.limit",
            message: format!(
                "Container {} exceeded its local ephemeral storage limit {limit:?}. ",
                container.name
            ),
        })
    })
}

/// A limit of zero means no limit.
fn exceeds(used_bytes: u64, limit_bytes: i64) -> bool {
    limit_bytes > 0 && used_bytes > limit_bytes.unsigned_abs()
}
