//! Frees space or inodes under disk pressure: first by garbage collection, then by evicting one pod at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use component::tasks::Heartbeat;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::signals::{self, PressureCondition, Resource, Signal};
use super::thresholds::{MetThreshold, Thresholds};
use super::{EvictionManager, MONITORING_INTERVAL, POD_CLEANUP_TIMEOUT, message, ranking};
use crate::pod_store::PodSnapshot;
use crate::spec::PodExt;
use crate::stats::{DiskUsage, Observation};

const CLEANUP_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// An eviction is complete once this share of the pod's usage is free again.
const EXPECTED_FREED_TENTHS: u64 = 9;

/// A met disk threshold, and what the affected filesystem holds.
#[derive(Clone, Copy)]
struct DiskPressure {
    met: MetThreshold,
    /// Images and containers' writable layers.
    holds_images: bool,
    /// Pods' directories and logs.
    holds_pod_directories: bool,
}

impl EvictionManager {
    pub(super) async fn monitor_disks(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut thresholds = Thresholds::new(&self.config);
        let mut pressure_since = None;
        loop {
            let pressure = self.check_disks(&mut thresholds).await;
            let _waiting = heartbeat.waiting();
            let Some(pressure) = pressure else {
                pressure_since = None;
                sleep(MONITORING_INTERVAL).await;
                continue;
            };
            let since = *pressure_since.get_or_insert_with(Timestamp::now);
            let has_evicted = self.reclaim_disk(pressure, since, &mut thresholds).await;
            if !has_evicted {
                sleep(MONITORING_INTERVAL).await;
            }
        }
    }

    async fn check_disks(&self, thresholds: &mut Thresholds) -> Option<DiskPressure> {
        let filesystems = self.stats.filesystems().await;
        let node_fs = filesystems.node_fs;
        let image_fs = filesystems.image_fs;
        let observations = signals::observations([
            (Signal::NodeFsAvailable, node_fs.map(Observation::of_bytes)),
            (
                Signal::NodeFsInodesFree,
                node_fs.map(Observation::of_inodes),
            ),
            (
                Signal::ImageFsAvailable,
                image_fs.map(Observation::of_bytes),
            ),
            (
                Signal::ImageFsInodesFree,
                image_fs.map(Observation::of_inodes),
            ),
        ]);
        let met = self.update_condition(PressureCondition::Disk, thresholds, &observations)?;
        let is_shared = !filesystems.has_dedicated_image_fs;
        Some(DiskPressure {
            met,
            holds_images: is_shared || met.signal.is_image_fs(),
            holds_pod_directories: is_shared || !met.signal.is_image_fs(),
        })
    }

    /// Checks the disks again. None unless `signal` is still the first that calls for an eviction.
    async fn still_met(&self, signal: Signal, thresholds: &mut Thresholds) -> Option<MetThreshold> {
        let met = self.check_disks(thresholds).await?.met;
        (met.signal == signal).then_some(met)
    }

    /// Collects garbage, and evicts one pod if that was not enough. Returns whether it evicted a pod.
    async fn reclaim_disk(
        &self,
        pressure: DiskPressure,
        since: Timestamp,
        thresholds: &mut Thresholds,
    ) -> bool {
        let signal = pressure.met.signal;
        self.record_threshold_met(signal);
        // Do not evict while the runtime is down: it cannot stop a pod, and removing images may be enough later.
        if let Err(error) = self.garbage_collector.reclaim(pressure.holds_images).await {
            tracing::warn!(%error, "cannot reclaim disk space");
            return false;
        }
        if self.still_met(signal, thresholds).await.is_none() {
            return false;
        }
        let usage = self.disk_usage_by_pod(pressure, since).await;
        // Measuring can take long, so the pressure may be over by now.
        let Some(met) = self.still_met(signal, thresholds).await else {
            return false;
        };
        let candidates = usage.iter().map(|(snapshot, used)| (&*snapshot.pod, *used));
        let Some(pod) = ranking::first_to_evict(signal.resource(), candidates) else {
            return false;
        };
        let used = usage
            .iter()
            .find(|(snapshot, _)| snapshot.pod.pod_uid() == pod.pod_uid())
            .map_or(0, |(_, used)| *used);
        self.evict_for_threshold(pod, met, message::node_low_on_resource(met))
            .await;
        self.wait_until_freed(met, used, thresholds).await;
        true
    }

    /// containerd frees a layer some time after its container is removed. Without this wait, the next pod would be
    /// evicted needlessly.
    async fn wait_until_freed(&self, met: MetThreshold, used: u64, thresholds: &mut Thresholds) {
        let expected = met
            .available
            .saturating_add_unsigned(used / 10 * EXPECTED_FREED_TENTHS);
        let deadline = Instant::now() + POD_CLEANUP_TIMEOUT;
        while self
            .still_met(met.signal, thresholds)
            .await
            .is_some_and(|now| now.available < expected)
            && Instant::now() < deadline
        {
            sleep(CLEANUP_POLL_INTERVAL).await;
        }
    }

    /// In bytes or inodes. A pod that cannot be measured gets the highest usage, since upstream evicts such pods first.
    async fn disk_usage_by_pod(
        &self,
        pressure: DiskPressure,
        since: Timestamp,
    ) -> Vec<(Arc<PodSnapshot>, u64)> {
        let counts_inodes = pressure.met.signal.resource() == Resource::Inodes;
        let amount = |usage: DiskUsage| {
            if counts_inodes {
                usage.inodes
            } else {
                usage.bytes
            }
        };
        let layers = if pressure.holds_images {
            self.stats.writable_layer_usage(since).await
        } else {
            HashMap::new()
        };
        let mut by_pod = Vec::new();
        for snapshot in self.pods.all() {
            if snapshot.resources_released {
                continue;
            }
            let pod = &snapshot.pod;
            let mut used = layers.get(&pod.pod_uid()).copied().map_or(0, amount);
            if pressure.holds_pod_directories {
                let span = pod.span();
                let directories = self.stats.pod_directory_usage(pod).instrument(span).await;
                used = used.saturating_add(directories.map_or(u64::MAX, amount));
            }
            by_pod.push((snapshot, used));
        }
        by_pod
    }
}
