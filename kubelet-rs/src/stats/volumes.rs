//! The use of pods' volumes. Adding up a folder is slow, so a measure is kept, and renewed only when asked for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::Tasks;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::disk::{FsStats, Usage};
use super::summary::{ClaimReference, VolumeStats};
use crate::registry::{Registry, Snapshot};
use crate::spec::PodExt;
use crate::volumes::{Amounts, Measure, VolumeFigures, Volumes, disk_usage, may_hang};

/// How long a request waits for new measures before it takes the old ones.
const PATIENCE: Duration = Duration::from_secs(1);

/// Few, to leave the disk to the pods; more than one, so that one huge folder does not hold up all others.
static WALKS: Semaphore = Semaphore::const_new(2);

pub(super) struct VolumeMeter {
    tasks: Tasks,
    pub(super) volumes: Volumes,
    /// Zero switches measuring off.
    period: Duration,
    by_pod: Mutex<HashMap<String, Entry>>,
}

type Measuring = Shared<BoxFuture<'static, Vec<VolumeStats>>>;

#[derive(Clone)]
struct Entry {
    started: Instant,
    newest: Measuring,
    before: Vec<VolumeStats>,
}

impl VolumeMeter {
    pub(super) fn new(tasks: Tasks, volumes: Volumes, period: Duration) -> Self {
        Self {
            tasks,
            volumes,
            period,
            by_pod: Mutex::default(),
        }
    }

    /// By UID, for those of the pods that are `wanted`.
    pub(super) async fn read(
        &self,
        pods: &Registry,
        wanted: fn(&Pod) -> bool,
    ) -> HashMap<String, Vec<VolumeStats>> {
        let entries = self.renew(pods, wanted);
        timeout(
            PATIENCE,
            join_all(entries.iter().map(|(_, entry)| entry.newest.clone())),
        )
        .await
        .ok();
        entries
            .into_iter()
            .map(|(uid, entry)| (uid, entry.newest.now_or_never().unwrap_or(entry.before)))
            .collect()
    }

    fn renew(&self, pods: &Registry, wanted: fn(&Pod) -> bool) -> Vec<(String, Entry)> {
        // Containers are made only once all volumes are mounted.
        let is_mounted = |pod: &Snapshot| {
            pod.observed.ready_sandbox().is_some() && !pod.observed.instances.is_empty()
        };
        let mut by_pod = self.by_pod.lock().unwrap_or_else(PoisonError::into_inner);
        by_pod.retain(|uid, _| pods.by_uid(uid).is_some());
        let pods = pods
            .all()
            .into_iter()
            .filter(|pod| !self.period.is_zero() && is_mounted(pod) && wanted(&pod.pod));
        let renew = |pod: Arc<Snapshot>| {
            let uid = pod.pod.pod_uid().to_owned();
            let entry = by_pod
                .entry(uid.clone())
                .or_insert_with(|| self.begin(&pod.pod, Vec::new()));
            // A measure that hangs, as on a lost NFS server, is not joined by more.
            if entry.started.elapsed() >= self.period
                && let Some(before) = entry.newest.clone().now_or_never()
            {
                *entry = self.begin(&pod.pod, before);
            }
            (uid, entry.clone())
        };
        pods.map(renew).collect()
    }

    fn begin(&self, pod: &Arc<Pod>, before: Vec<VolumeStats>) -> Entry {
        let (volumes, pod) = (self.volumes.clone(), pod.clone());
        let (sender, measures) = oneshot::channel();
        self.tasks.spawn_finite("volume-stats", async move {
            let figures = volumes.figures(&pod).await;
            let all = join_all(figures.into_iter().map(|volume| measure(&pod, volume))).await;
            sender.send(all.into_iter().flatten().collect()).ok();
        });
        Entry {
            started: Instant::now(),
            newest: measures.map(Result::unwrap_or_default).boxed().shared(),
            before,
        }
    }
}

async fn measure(
    pod: &Pod,
    VolumeFigures {
        name,
        claim,
        measure,
    }: VolumeFigures,
) -> Option<VolumeStats> {
    let is_ephemeral_storage = matches!(measure, Measure::Folder(_));
    let fs = match measure {
        Measure::Folder(path) => {
            let _turn = WALKS.acquire().await;
            let add_up = move || {
                let usage = disk_usage(&path)
                    .inspect_err(|error| tracing::warn!(%error, "cannot measure a volume"));
                let (bytes, inodes) = usage.ok()?;
                Some(FsStats::of(&path)?.with(Usage { bytes, inodes }))
            };
            spawn_blocking(add_up).await.ok()??
        }
        Measure::FileSystem(path) => may_hang(move || Ok(FsStats::of(&path))).await.ok()??,
        Measure::Reported { bytes, inodes } => {
            let [bytes, inodes] = [bytes, inodes].map(|given| {
                given.unwrap_or(Amounts {
                    total: 0,
                    used: 0,
                    available: 0,
                })
            });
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
    };
    let pvc_ref = claim.map(|name| ClaimReference {
        name,
        namespace: pod.pod_namespace().to_owned(),
    });
    Some(VolumeStats {
        fs,
        name,
        pvc_ref,
        is_ephemeral_storage,
    })
}
