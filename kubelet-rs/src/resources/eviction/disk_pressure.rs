//! Frees space or inodes under disk pressure: first by garbage collection, then by evicting one pod at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use component::tasks::Heartbeat;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::message::Explanation;
use super::signals::{self, PressureCondition, Resource, Signal};
use super::thresholds::{MetThreshold, Thresholds};
use super::{EvictionManager, MONITORING_INTERVAL, POD_CLEANUP_TIMEOUT, ranking};
use crate::pod_store::PodSnapshot;
use crate::spec::PodExt;
use crate::stats::{DiskLayout, DiskUsage, Observation};

const CLEANUP_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// An eviction is complete once this share of the pod's usage is free again.
const EXPECTED_FREED_TENTHS: u64 = 9;

/// A met disk threshold, and what the affected filesystem holds.
#[derive(Clone, Copy)]
struct DiskPressure {
    met: MetThreshold,
    holds: Contents,
}

#[derive(Clone, Copy)]
struct Contents {
    images: bool,
    writable_layers: bool,
    /// With the pods' logs.
    pod_directories: bool,
}

impl Contents {
    /// What is on the filesystem that a disk signal is about.
    fn of(signal: Signal, layout: DiskLayout) -> Self {
        match signal {
            Signal::ImageFsAvailable | Signal::ImageFsInodesFree => Self {
                images: true,
                writable_layers: layout.layers_on_image_fs,
                pod_directories: layout.images_on_node_fs,
            },
            Signal::ContainerFsAvailable | Signal::ContainerFsInodesFree => Self {
                images: layout.layers_on_image_fs,
                writable_layers: true,
                pod_directories: layout.layers_on_node_fs,
            },
            _ => Self {
                images: layout.images_on_node_fs,
                writable_layers: layout.layers_on_node_fs,
                pod_directories: true,
            },
        }
    }
}

/// Since when any threshold, and a hard one, have been met without a break.
#[derive(Default)]
struct Crossings {
    any: Option<Timestamp>,
    hard: Option<Timestamp>,
}

impl Crossings {
    /// Returns the time that figures of usage must be newer than. For a soft threshold it precedes the grace period.
    fn record(&mut self, is_any_met: bool, is_hard_met: bool, now: Timestamp) -> Option<Timestamp> {
        self.any = is_any_met.then(|| self.any.unwrap_or(now));
        self.hard = is_hard_met.then(|| self.hard.unwrap_or(now));
        self.hard.or(self.any)
    }
}

impl EvictionManager {
    pub(super) async fn monitor_disks(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut thresholds = Thresholds::new(&self.config);
        let mut crossings = Crossings::default();
        loop {
            let pressure = self.check_disks(&mut thresholds).await;
            let _waiting = heartbeat.waiting();
            let is_hard = pressure.is_some_and(|pressure| pressure.met.is_hard);
            let since = crossings.record(thresholds.is_any_met(), is_hard, Timestamp::now());
            let Some((pressure, since)) = pressure.zip(since) else {
                sleep(MONITORING_INTERVAL).await;
                continue;
            };
            let has_evicted = self.reclaim_disk(pressure, since, &mut thresholds).await;
            if !has_evicted {
                sleep(MONITORING_INTERVAL).await;
            }
        }
    }

    async fn check_disks(&self, thresholds: &mut Thresholds) -> Option<DiskPressure> {
        let filesystems = self.stats.filesystems().await;
        let layout = filesystems.layout;
        // Layers that share a filesystem are covered by that one's signals.
        let has_own_container_fs = !layout.layers_on_node_fs && !layout.layers_on_image_fs;
        let container_fs = filesystems.container_fs.filter(|_| has_own_container_fs);
        let watched = [
            (
                filesystems.node_fs,
                Signal::NodeFsAvailable,
                Signal::NodeFsInodesFree,
            ),
            (
                filesystems.image_fs,
                Signal::ImageFsAvailable,
                Signal::ImageFsInodesFree,
            ),
            (
                container_fs,
                Signal::ContainerFsAvailable,
                Signal::ContainerFsInodesFree,
            ),
        ];
        let observations =
            signals::observations(watched.into_iter().flat_map(|(fs, bytes, inodes)| {
                [
                    (bytes, fs.map(Observation::of_bytes)),
                    (inodes, fs.map(Observation::of_inodes)),
                ]
            }));
        let met = self.update_condition(PressureCondition::Disk, thresholds, &observations)?;
        let holds = Contents::of(met.signal, layout);
        Some(DiskPressure { met, holds })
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
        if let Err(error) = self.garbage_collector.reclaim(pressure.holds.images).await {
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
        self.evict_for_threshold(pod, met, Explanation::node_low_on_resource(met))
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
        let layers = if pressure.holds.writable_layers {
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
            if pressure.holds.pod_directories {
                let span = pod.span();
                let directories = self.stats.pod_directory_usage(pod).instrument(span).await;
                used = used.saturating_add(directories.map_or(u64::MAX, amount));
            }
            by_pod.push((snapshot, used));
        }
        by_pod
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_must_be_newer_than_the_latest_crossing() {
        let mut crossings = Crossings::default();
        let mut at = |second, is_any_met, is_hard_met| {
            let now = Timestamp::from_second(second).unwrap();
            let since = crossings.record(is_any_met, is_hard_met, now);
            since.map(Timestamp::as_second)
        };
        assert_eq!(at(1, false, false), None);
        assert_eq!(at(2, true, false), Some(2));
        assert_eq!(at(3, true, false), Some(2));
        assert_eq!(at(4, true, true), Some(4));
        assert_eq!(at(5, true, true), Some(4));
        assert_eq!(at(6, false, false), None);
        assert_eq!(at(7, true, false), Some(7));
    }

    #[test]
    fn only_what_is_on_the_filesystem_under_pressure_counts() {
        // The disks of the images and of the layers, where the node's is 0. Then what each signal's filesystem holds.
        let cases = [
            (0, 0, ["images layers pods"; 3]),
            (1, 1, ["pods", "images layers", "images layers"]),
            (1, 0, ["layers pods", "images", "layers pods"]),
            (0, 1, ["images pods", "images pods", "layers"]),
        ];
        let signals = [
            Signal::NodeFsAvailable,
            Signal::ImageFsInodesFree,
            Signal::ContainerFsAvailable,
        ];
        for (images, layers, expected) in cases {
            let layout = DiskLayout {
                images_on_node_fs: images == 0,
                layers_on_node_fs: layers == 0,
                layers_on_image_fs: layers == images,
            };
            let describe = |signal| {
                let holds = Contents::of(signal, layout);
                let names = [
                    holds.images.then_some("images"),
                    holds.writable_layers.then_some("layers"),
                    holds.pod_directories.then_some("pods"),
                ];
                Vec::from_iter(names.into_iter().flatten()).join(" ")
            };
            assert_eq!(signals.map(describe), expected);
        }
    }
}
