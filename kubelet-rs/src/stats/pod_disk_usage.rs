//! Each pod's disk usage, for ranking pods under disk pressure. Unlike the summary, this waits for fresh values.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use super::DiskUsage;
use super::StatsProvider;
use crate::ids::PodUid;
use crate::runtime::cri;
use crate::spec::{PodDirectory, PodExt, PodLogDirectory};
use crate::volumes::disk_usage;

/// containerd measures a layer every 10 to 20 s.
const FRESH_LAYERS_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_WALK_ATTEMPTS: usize = 3;

impl StatsProvider {
    /// The usage of the pod's directory and logs, without the volumes mounted there.
    /// None if they cannot be walked, for example because the pod keeps changing them.
    pub(crate) async fn pod_directory_usage(&self, pod: &Pod) -> Option<DiskUsage> {
        let config = &self.0.config;
        let pod_dir = PodDirectory::new(&config.root_dir, &pod.pod_uid());
        let log_dir = PodLogDirectory::new(&config.pod_logs_dir, pod);
        component::blocking(move || [pod_dir.path(), log_dir.path()].into_iter().map(walk).sum())
            .await
    }

    /// The total of each pod's writable layers, keyed by pod UID.
    ///
    /// Waits until the runtime has measured every running container after `since`, because an older value would
    /// miss a pod that has just filled the disk.
    pub(crate) async fn writable_layer_usage(
        &self,
        since: Timestamp,
    ) -> HashMap<PodUid, DiskUsage> {
        let deadline = Instant::now() + FRESH_LAYERS_TIMEOUT;
        let is_fresh =
            |layer: &cri::FilesystemUsage| i128::from(layer.timestamp) >= since.as_nanosecond();
        let layers = loop {
            let layers = self.0.writable_layers.get(Duration::ZERO).await;
            let running = self.0.pods.running_containers();
            // For a layer that it has not measured yet, containerd reports the current time and zero inodes.
            let is_measured = |layer: &cri::FilesystemUsage| {
                DiskUsage::from_cri(layer).inodes > 0 && is_fresh(layer)
            };
            if running
                .iter()
                .all(|(_, container)| layers.get(&container.id).is_some_and(is_measured))
                || Instant::now() >= deadline
            {
                break layers;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let mut by_pod = HashMap::new();
        for snapshot in self.0.pods.all() {
            let pod_layers = snapshot
                .runtime_status
                .containers
                .iter()
                .filter_map(|container| layers.get(&container.id));
            by_pod.insert(
                snapshot.pod.pod_uid(),
                pod_layers.map(DiskUsage::from_cri).sum(),
            );
        }
        by_pod
    }
}

fn walk(directory: &Path) -> Option<DiskUsage> {
    if !directory.exists() {
        return Some(DiskUsage::default());
    }
    (0..MAX_WALK_ATTEMPTS).find_map(|_| disk_usage(directory).ok())
}
