//! Caches the usage of pods' volumes. Walking a directory is slow, so a result is refreshed only on request.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::{Tasks, blocking};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout};
use tracing::{Instrument, info_span};

use super::summary::{FsStats, PvcReference, VolumeStats};
use crate::ids::PodUid;
use crate::panic_recovery::catch_panic;
use crate::pod_store::{PodSnapshot, PodStore};
use crate::spec::PodExt;
use crate::volumes::{
    StatsMethod, VolumeManager, VolumeStatsSource, VolumeUsage, blocking_on_own_thread, disk_usage,
};

/// How long a request waits for a refresh before it uses the previous stats.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// Low, to leave the disk to the pods. More than one, so that one huge directory does not delay all the others.
const MAX_CONCURRENT_WALKS: usize = 2;

static WALK_PERMITS: Semaphore = Semaphore::const_new(MAX_CONCURRENT_WALKS);

pub(super) struct VolumeStatsCache {
    tasks: Tasks,
    volumes: VolumeManager,
    /// `volumeStatsAggPeriod`. Zero disables volume stats.
    period: Duration,
    by_pod_uid: Mutex<HashMap<PodUid, PodVolumeStats>>,
}

#[derive(Clone)]
struct PodVolumeStats {
    refresh_started_at: Instant,
    /// The latest refresh, which may still be running.
    refresh: Shared<BoxFuture<'static, Vec<VolumeStats>>>,
    previous: Vec<VolumeStats>,
}

impl VolumeStatsCache {
    pub(super) fn new(tasks: Tasks, volumes: VolumeManager, period: Duration) -> Self {
        Self {
            tasks,
            volumes,
            period,
            by_pod_uid: Mutex::default(),
        }
    }

    /// The volume stats of the pods that pass `filter`, keyed by pod UID.
    pub(super) async fn get(
        &self,
        pods: &PodStore,
        filter: fn(&Pod) -> bool,
    ) -> HashMap<PodUid, Vec<VolumeStats>> {
        let cached = self.refresh_expired(pods, filter);
        let refreshes = join_all(cached.iter().map(|(_, stats)| stats.refresh.clone()));
        timeout(REFRESH_TIMEOUT, refreshes).await.ok();
        cached
            .into_iter()
            .map(|(uid, stats)| (uid, stats.refresh.now_or_never().unwrap_or(stats.previous)))
            .collect()
    }

    fn refresh_expired(
        &self,
        pods: &PodStore,
        filter: fn(&Pod) -> bool,
    ) -> Vec<(PodUid, PodVolumeStats)> {
        // Containers are created only after all of the pod's volumes are mounted.
        let is_mounted = |snapshot: &PodSnapshot| {
            snapshot.runtime_status.ready_sandbox().is_some()
                && !snapshot.runtime_status.containers.is_empty()
        };
        let mut by_pod_uid = self
            .by_pod_uid
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        by_pod_uid.retain(|uid, _| pods.by_uid(uid).is_some());
        let snapshots = pods.all().into_iter().filter(|snapshot| {
            !self.period.is_zero() && is_mounted(snapshot) && filter(&snapshot.pod)
        });
        let refresh_if_expired = |snapshot: Arc<PodSnapshot>| {
            let uid = snapshot.pod.pod_uid();
            let stats = by_pod_uid
                .entry(uid.clone())
                .or_insert_with(|| self.start_refresh(&snapshot.pod, Vec::new()));
            // The last refresh must have finished, so that they do not pile up on a lost NFS server.
            if stats.refresh_started_at.elapsed() >= self.period
                && let Some(previous) = stats.refresh.clone().now_or_never()
            {
                *stats = self.start_refresh(&snapshot.pod, previous);
            }
            (uid, stats.clone())
        };
        snapshots.map(refresh_if_expired).collect()
    }

    fn start_refresh(&self, pod: &Arc<Pod>, previous: Vec<VolumeStats>) -> PodVolumeStats {
        let span = pod.span();
        let volumes = self.volumes.clone();
        let pod = pod.clone();
        let (sender, receiver) = oneshot::channel();
        let refresh = async move {
            let sources = catch_panic(volumes.stats_sources(&pod))
                .await
                .unwrap_or_default();
            let measurements = sources.into_iter().map(|source| {
                let span = info_span!("volume", volume = source.name);
                catch_panic(measure_volume(&pod, source))
                    .map(Result::unwrap_or_default)
                    .instrument(span)
            });
            let stats = join_all(measurements).await;
            sender.send(stats.into_iter().flatten().collect()).ok();
        };
        self.tasks
            .spawn_finite("volume-stats", refresh.instrument(span));
        PodVolumeStats {
            refresh_started_at: Instant::now(),
            refresh: receiver.map(Result::unwrap_or_default).boxed().shared(),
            previous,
        }
    }
}

async fn measure_volume(pod: &Pod, source: VolumeStatsSource) -> Option<VolumeStats> {
    let is_ephemeral_storage = matches!(source.method, StatsMethod::DiskUsage(_));
    let fs = match source.method {
        StatsMethod::DiskUsage(path) => measure_directory(path).await?,
        StatsMethod::Statfs(path) => blocking_on_own_thread(move || Ok(FsStats::statfs(&path)))
            .await
            .ok()??,
        StatsMethod::Reported { bytes, inodes } => reported_stats(bytes, inodes),
    };
    let pvc_ref = source.claim.map(|name| PvcReference {
        name,
        namespace: pod.pod_namespace().to_owned(),
    });
    Some(VolumeStats {
        fs,
        name: source.name,
        pvc_ref,
        is_ephemeral_storage,
    })
}

async fn measure_directory(path: PathBuf) -> Option<FsStats> {
    let _permit = WALK_PERMITS.acquire().await;
    blocking(move || {
        let usage = disk_usage(&path)
            .inspect_err(|error| tracing::warn!(%error, "cannot measure a volume"));
        let usage = usage.ok()?;
        Some(FsStats::statfs(&path)?.with_usage(usage))
    })
    .await
}

/// Amounts that the volume's plugin does not report count as zero.
fn reported_stats(bytes: Option<VolumeUsage>, inodes: Option<VolumeUsage>) -> FsStats {
    let zero = VolumeUsage {
        total: 0,
        used: 0,
        available: 0,
    };
    let bytes = bytes.unwrap_or(zero);
    let inodes = inodes.unwrap_or(zero);
    FsStats {
        time: Timestamp::now(),
        available_bytes: bytes.available,
        capacity_bytes: bytes.total,
        used_bytes: bytes.used,
        inodes_free: inodes.available,
        inodes: inodes.total,
        inodes_used: inodes.used,
    }
}
