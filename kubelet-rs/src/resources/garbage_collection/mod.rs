//! Garbage collection of unused images and, under disk pressure, of terminated pods' containers and logs.
//! The dead containers of a running pod are removed by that pod's own task.

mod images;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;
use tracing::Instrument;

use self::images::{FreeTarget, ImageRecords};
use crate::config::Config;
use crate::events::{EventRecorder, EventType};
use crate::pod_store::PodStore;
use crate::runtime::labels;
use crate::runtime::{Error, PullRecords, Runtime, cri};
use crate::spec::api_values::EventReason;
use crate::spec::{PodExt, PodLogDirectory};
use crate::stats::StatsProvider;

const IMAGE_GC_PERIOD: Duration = Duration::from_secs(5 * 60);
const RUNTIME_PING_INTERVAL: Duration = Duration::from_secs(10);
const RUNTIME_PING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct GarbageCollector {
    pub(crate) config: Arc<Config>,
    pub(crate) runtime: Runtime,
    pub(crate) stats: StatsProvider,
    pub(crate) pods: PodStore,
    pub(crate) recorder: EventRecorder,
    pub(crate) image_records: Arc<Mutex<ImageRecords>>,
    pub(crate) pull_records: Option<PullRecords>,
}

impl GarbageCollector {
    /// Runs even if image garbage collection is disabled, because eviction needs to know when each image was last used.
    /// Has no heartbeat, because a healthy runtime can take many minutes to remove large images.
    pub(crate) async fn run_image_gc(self) {
        let mut is_first_pass = true;
        loop {
            let image_fs = self.stats.filesystems().await.image_fs;
            let wanted = image_fs.map_or(0, |fs| images::bytes_to_free(fs, &self.config));
            let mut delay = IMAGE_GC_PERIOD;
            match self.remove_images(FreeTarget::Bytes(wanted)).await {
                Ok(freed) if freed >= wanted => {}
                // On the first pass all images count as new, because a new node's pods have not used its preloaded
                // images yet. So this is no failure: try again when they are old enough.
                Ok(_) if is_first_pass => {
                    delay = IMAGE_GC_PERIOD.min(self.config.image_minimum_gc_age)
                }
                Ok(freed) => {
                    let detail = format!(
                        "Attempted to free {wanted} bytes, but only found {freed} bytes eligible to free."
                    );
                    let message =
                        format!("Failed to garbage collect required amount of images. {detail}");
                    self.recorder.node_event(
                        EventType::Warning,
                        EventReason::FreeDiskSpaceFailed,
                        message,
                    );
                }
                Err(error) => self.recorder.node_event(
                    EventType::Warning,
                    EventReason::ImageGCFailed,
                    error.to_string(),
                ),
            }
            if let Some(records) = &self.pull_records
                && let Err(error) = records.prune().await
            {
                tracing::warn!(%error, "cannot list the images, to prune their pull records");
            }
            is_first_pass = false;
            tokio::time::sleep(delay).await;
        }
    }

    /// Frees all that it can without evicting a pod, as upstream's `reclaimNodeLevelResources`.
    /// Fails as soon as the runtime stops responding.
    pub(super) async fn reclaim(&self, include_images: bool) -> Result<(), Error> {
        tokio::select! {
            error = self.wait_for_runtime_failure() => Err(error),
            () = self.remove_all_unused(include_images) => self.ping_runtime().await,
        }
    }

    async fn wait_for_runtime_failure(&self) -> Error {
        loop {
            if let Err(error) = self.ping_runtime().await {
                return error;
            }
            tokio::time::sleep(RUNTIME_PING_INTERVAL).await;
        }
    }

    async fn ping_runtime(&self) -> Result<(), Error> {
        let request = cri::VersionRequest::default();
        self.runtime
            .call_with_timeout(RUNTIME_PING_TIMEOUT, request)
            .await?;
        Ok(())
    }

    async fn remove_all_unused(&self, include_images: bool) {
        for snapshot in self.pods.all() {
            let pod = &snapshot.pod;
            let span = pod.span();
            self.clean_up_terminated_pod(pod).instrument(span).await;
        }
        if include_images && let Err(error) = self.remove_images(FreeTarget::AllUnused).await {
            tracing::warn!(%error, "cannot remove unused images");
        }
    }

    /// Removes the pod's containers, sandboxes and logs if it has terminated. Its container statuses stay as they are.
    /// Call it in the pod's span.
    pub(super) async fn clean_up_terminated_pod(&self, pod: &Pod) {
        let Some(snapshot) = self
            .pods
            .by_uid(&pod.pod_uid())
            .filter(|snapshot| snapshot.resources_released && snapshot.pod.is_terminal())
        else {
            return;
        };
        if let Err(error) = self.runtime.remove_pod(&snapshot.runtime_status).await {
            tracing::warn!(%error, "cannot remove a finished pod's sandbox");
            return;
        }
        // If this fails, it is tried again when the pod is deleted.
        let log_dir = PodLogDirectory::new(&self.config.pod_logs_dir, pod);
        tokio::fs::remove_dir_all(log_dir.path()).await.ok();
    }

    /// Only these are asked for their status, so that no other container's failure can stop a collection.
    fn may_mount_images(&self, container: &cri::Container) -> bool {
        let uid = container.labels.get(labels::POD_UID);
        let snapshot = uid.and_then(|uid| self.pods.by_uid(&uid.as_str().into()));
        snapshot.is_none_or(|snapshot| {
            let mut volumes = snapshot.pod.pod_spec().volumes.iter().flatten();
            volumes.any(|volume| volume.image.is_some())
        })
    }

    /// Returns the bytes freed.
    async fn remove_images(&self, target: FreeTarget) -> Result<u64, Error> {
        let runtime = &self.runtime;
        let listed = runtime.call(cri::ListImagesRequest::default()).await?;
        let (_, containers) = runtime
            .list_sandboxes_and_containers(HashMap::new())
            .await?;
        let mut in_use = HashSet::new();
        for container in containers {
            if self.may_mount_images(&container) {
                in_use.extend(runtime.mounted_images(container.id).await?);
            }
            in_use.extend([
                container.image_ref,
                container.image_id,
                container.image.unwrap_or_default().image,
            ]);
        }
        let candidates = self
            .image_records
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .candidates(listed.images, &in_use, &self.config, target, Instant::now());
        images::free_space(runtime, candidates, target.bytes()).await
    }
}
