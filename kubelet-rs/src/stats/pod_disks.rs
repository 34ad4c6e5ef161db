//! What each pod takes of the disks, for eviction. Unlike the summary, this waits until it is known.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use super::Stats;
use super::disk::Usage;
use crate::runtime::cri;
use crate::spec::{LogFolder, PodExt, PodFolder};
use crate::volumes::disk_usage;

/// containerd measures a layer every 10 to 20 s.
const FRESH_LAYERS_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PERIOD: Duration = Duration::from_secs(1);
const WALK_ATTEMPTS: usize = 3;

impl Stats {
    /// Its folder and its logs, without what is mounted there. None if the pod keeps them from being walked.
    pub(crate) async fn files_of(&self, pod: &Pod) -> Option<Usage> {
        let config = &self.0.config;
        let own = PodFolder::new(&config.root_dir, pod.pod_uid());
        let logs = LogFolder::new(&config.pod_logs_dir, pod);
        self.blocking(move |_| [own.path(), logs.path()].into_iter().map(walk).sum())
            .await
    }

    /// By pod UID, its containers' writable layers, once the runtime has measured those that run after `since`.
    /// An earlier figure would show a pod that has just filled the disk as idle.
    pub(crate) async fn layers_since(&self, since: Timestamp) -> HashMap<String, Usage> {
        let deadline = Instant::now() + FRESH_LAYERS_TIMEOUT;
        let is_fresh =
            |layer: &cri::FilesystemUsage| i128::from(layer.timestamp) >= since.as_nanosecond();
        let layers = loop {
            let layers = self.0.layers.read(Duration::ZERO).await;
            let running = self.0.pods.running_containers();
            // containerd shows the time of the call, and no inode, for a layer that it has not measured yet.
            let is_measured =
                |layer: &cri::FilesystemUsage| Usage::of_layer(layer).inodes > 0 && is_fresh(layer);
            if running
                .iter()
                .all(|run| layers.get(&run.id).is_some_and(is_measured))
                || Instant::now() >= deadline
            {
                break layers;
            }
            tokio::time::sleep(POLL_PERIOD).await;
        };
        let mut by_pod = HashMap::new();
        for snapshot in self.0.pods.all() {
            let own = snapshot
                .observed
                .instances
                .iter()
                .filter_map(|run| layers.get(&run.id));
            by_pod.insert(
                snapshot.pod.pod_uid().to_owned(),
                own.map(Usage::of_layer).sum(),
            );
        }
        by_pod
    }
}

fn walk(folder: &Path) -> Option<Usage> {
    if !folder.exists() {
        return Some(Usage::default());
    }
    let (bytes, inodes) = (0..WALK_ATTEMPTS).find_map(|_| disk_usage(folder).ok())?;
    Some(Usage { bytes, inodes })
}
