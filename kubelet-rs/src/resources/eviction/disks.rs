//! Frees space or inodes on the disk that is short: first what no pod needs, and then a pod at a time.

use std::sync::Arc;
use std::time::Duration;

use component::tasks::Heartbeat;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::thresholds::{Breach, Signal, Thresholds};
use super::{Evictor, PATIENCE, PERIOD, known, victims};
use crate::registry::Snapshot;
use crate::spec::PodExt;
use crate::stats::{Headroom, Usage};

const POLL_PERIOD: Duration = Duration::from_millis(500);

/// A breach, and what lies on the disk that it is about.
#[derive(Clone, Copy)]
struct Shortage {
    breach: Breach,
    /// And so containers' writable layers.
    has_images: bool,
    /// And their logs.
    has_pod_folders: bool,
}

impl Evictor {
    pub(super) async fn guard_disks(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut thresholds = Thresholds::new(&self.config);
        let mut short_since = None;
        loop {
            let shortage = self.check_disks(&mut thresholds).await;
            let _waiting = heartbeat.waiting();
            let Some(shortage) = shortage else {
                short_since = None;
                sleep(PERIOD).await;
                continue;
            };
            let since = *short_since.get_or_insert_with(Timestamp::now);
            if self
                .relieve(shortage, since, &mut thresholds)
                .await
                .is_none()
            {
                sleep(PERIOD).await;
            }
        }
    }

    async fn check_disks(&self, thresholds: &mut Thresholds) -> Option<Shortage> {
        let disks = self.stats.disks().await;
        let readings = [
            (Signal::NodeBytes, disks.node.map(Headroom::of_bytes)),
            (Signal::NodeInodes, disks.node.map(Headroom::of_inodes)),
            (Signal::ImageBytes, disks.images.map(Headroom::of_bytes)),
            (Signal::ImageInodes, disks.images.map(Headroom::of_inodes)),
        ];
        let readings = readings.into_iter().filter_map(known).collect();
        let breach = self.judge(thresholds, &readings, |pressure| &mut pressure.disk)?;
        Some(Shortage {
            breach,
            has_images: disks.are_one || breach.signal.is_image_disk(),
            has_pod_folders: disks.are_one || !breach.signal.is_image_disk(),
        })
    }

    /// None unless a pod was evicted.
    async fn relieve(
        &self,
        shortage: Shortage,
        since: Timestamp,
        thresholds: &mut Thresholds,
    ) -> Option<()> {
        let signal = shortage.breach.signal;
        self.announce(signal);
        // With the runtime down no pod could be stopped, and unused images may be enough once it is back.
        let reclaimed = self.collector.reclaim(shortage.has_images).await;
        reclaimed
            .inspect_err(|error| tracing::warn!(%error, "cannot reclaim disk space"))
            .ok()?;
        let mut still_short = async || {
            self.check_disks(thresholds)
                .await
                .filter(|now| now.breach.signal == signal)
        };
        still_short().await?;
        let usage = self.disk_usage(shortage, since).await;
        let breach = still_short().await?.breach;
        let victim = victims::choose(
            signal,
            usage.iter().map(|(snapshot, used)| (&*snapshot.pod, *used)),
        )?;
        let (_, used) = usage
            .iter()
            .find(|(snapshot, _)| snapshot.pod.pod_uid() == victim.pod_uid())?;
        self.evict_victim(victim, breach, "").await;

        // containerd frees a layer some time after its container has gone. Until then the next pod would go for nothing.
        let expected = breach.available.saturating_add_unsigned(used / 10 * 9);
        let deadline = Instant::now() + PATIENCE;
        while still_short()
            .await
            .is_some_and(|now| now.breach.available < expected)
            && Instant::now() < deadline
        {
            sleep(POLL_PERIOD).await;
        }
        Some(())
    }

    /// As upstream, a pod that cannot be measured goes first.
    async fn disk_usage(&self, shortage: Shortage, since: Timestamp) -> Vec<(Arc<Snapshot>, u64)> {
        let is_about_inodes = matches!(
            shortage.breach.signal,
            Signal::NodeInodes | Signal::ImageInodes
        );
        let amount = |usage: Usage| {
            if is_about_inodes {
                usage.inodes
            } else {
                usage.bytes
            }
        };
        let layers = if shortage.has_images {
            self.stats.layers_since(since).await
        } else {
            Default::default()
        };
        let mut all = Vec::new();
        for snapshot in self
            .pods
            .all()
            .into_iter()
            .filter(|snapshot| !snapshot.is_released)
        {
            let mut used = layers
                .get(snapshot.pod.pod_uid())
                .copied()
                .map_or(0, amount);
            if shortage.has_pod_folders {
                used = used.saturating_add(
                    self.stats
                        .files_of(&snapshot.pod)
                        .await
                        .map_or(u64::MAX, amount),
                );
            }
            all.push((snapshot, used));
        }
        all
    }
}
