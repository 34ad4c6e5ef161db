//! Unmounts a pod's volumes, using only what is in its directory.

use std::path::Path;
use std::time::Instant;

use component::blocking;
use k8s_openapi::api::core::v1::Pod;
use tracing::Instrument;

use super::csi::staged::StagedVolume;
use super::csi::unmount::unpublish;
use super::error::Error;
use super::host::hanging::blocking_on_own_thread;
use super::host::{mounts, tree};
use super::layout::{self, PodPaths};
use super::manager::VolumeManager;
use super::on_disk::{self, VolumeOnDisk};
use super::persistent::{block, local};
use super::task::volume_span;
use crate::ids::PodUid;
use crate::metrics::record_storage_operation;
use crate::retry;
use crate::slow_warning::warn_while_slow;
use crate::spec::api_values::EventReason;

impl VolumeManager {
    /// Retries until nothing of the pod is mounted. Its containers must have exited, and its `PodVolumes` be stopped.
    pub(crate) async fn unmount_pod_volumes(&self, uid: &PodUid, pod: Option<&Pod>) {
        let report = |cause| match pod {
            Some(pod) => self
                .context
                .recorder
                .pod_warning(pod, EventReason::FailedUnmount, cause),
            None => tracing::warn!("the volumes of a pod that is gone stay: {cause}"),
        };
        let remind = |time| {
            report(format!(
                "Its volumes are still being unmounted after {time}"
            ))
        };
        retry::until_ok(|| warn_while_slow(self.try_tear_down(uid), remind), report).await;
    }

    /// Fails at a mount point, so that it never deletes a volume's data.
    pub(crate) async fn remove_pod_directory(&self, uid: &PodUid) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        blocking(move || tree::remove(&paths.0)).await
    }

    async fn try_tear_down(&self, uid: &PodUid) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        let sub_paths = paths.sub_paths();
        let (volumes, has_sub_paths) = blocking(move || {
            let volumes = on_disk::list(&paths)?;
            Ok::<_, Error>((volumes, paths.sub_paths().exists()))
        })
        .await?;
        // The bind mounts of subPaths keep their volumes busy, so unmount them first.
        if has_sub_paths {
            blocking_on_own_thread(move || unmount_and_remove_all(&sub_paths)).await?;
        }
        // Unmount concurrently, so that a volume that fails or hangs does not block the others.
        let unmounts = volumes.into_iter().map(|volume| {
            let span = volume_span(&volume.name);
            self.unmount_with_metrics(uid, volume).instrument(span)
        });
        let outcomes = futures::future::join_all(unmounts).await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        // This covers volumes that were staged for the pod but never published.
        self.shared.remove_pod_from_all(uid).await;
        Ok(())
    }

    async fn unmount_with_metrics(&self, uid: &PodUid, volume: VolumeOnDisk) -> Result<(), Error> {
        let start = Instant::now();
        let plugin = layout::plugin_name(Some(&volume.path));
        let shared_name = {
            let root_dir = self.context.root_dir.clone();
            let volume = volume.clone();
            blocking(move || unique_name(&root_dir, &volume)).await
        };
        let outcome = self.unmount(uid, volume).await;
        record_storage_operation("volume_unmount", &plugin, outcome.is_ok(), start.elapsed());
        if outcome.is_ok()
            && let Some(name) = shared_name
        {
            self.shared.remove_pod(&name, uid).await;
        }
        outcome
    }

    async fn unmount(&self, uid: &PodUid, volume: VolumeOnDisk) -> Result<(), Error> {
        match volume.plugin.as_str() {
            layout::CSI => {
                Box::pin(unpublish(
                    &self.context.root_dir,
                    &self.drivers,
                    uid,
                    volume,
                ))
                .await
            }
            layout::LOCAL if volume.is_block => {
                let map_path = layout::local_map_path(&self.context.root_dir, &volume.name, uid);
                block::unmap(&map_path).await?;
                blocking(move || tree::remove(&volume.path)).await
            }
            plugin if volume.is_block || layout::EPHEMERAL.contains(&plugin) => {
                // Remove the marker first, so that a half-removed volume never counts as ready.
                let paths = PodPaths::new(&self.context.root_dir, uid);
                let marker = match plugin {
                    layout::EMPTY_DIR => paths.ready_marker(&volume.name),
                    _ => paths.wrapped_ready_marker(&volume.name),
                };
                blocking_on_own_thread(move || {
                    marker.parent().map_or(Ok(()), tree::remove)?;
                    unmount_and_remove_all(&volume.path)
                })
                .await
            }
            layout::NFS => {
                blocking_on_own_thread(move || {
                    // This waits for the server, as upstream does. Without one, the mount would go before its last writes.
                    rustix::fs::statfs(&volume.path).ok();
                    mounts::unmount_and_remove_dir(&volume.path)
                })
                .await
            }
            _ => blocking_on_own_thread(move || mounts::unmount_and_remove_dir(&volume.path)).await,
        }
    }
}

/// The name under which pods share a persistent volume. `None` for other volumes.
fn unique_name(root_dir: &Path, volume: &VolumeOnDisk) -> Option<String> {
    match volume.plugin.as_str() {
        layout::LOCAL => Some(local::unique_name(&volume.name)),
        layout::CSI => Some(
            StagedVolume::for_pod_volume(root_dir, volume)?
                .data
                .unique_name(),
        ),
        _ => None,
    }
}

/// Removes a directory and its files. Anything mounted in it is unmounted first, so that mount's files are kept.
fn unmount_and_remove_all(path: &Path) -> Result<(), Error> {
    mounts::unmount_all(path)?;
    tree::remove(path)
}
