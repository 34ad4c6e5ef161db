//! Takes a pod's volumes down, going by what is in its folder.

use std::path::{Path, PathBuf};
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;

use super::error::{Error, FileResult};
use super::host::{blocking, may_hang, mounts, names_in, tree};
use super::layout::{self, PodPaths};
use super::persistent::{block, local};
use super::retry::persist;
use super::{Volumes, csi};
use crate::metrics::record_storage_work;
use crate::overdue::with_reminders;

/// A volume or a device in a pod's folder.
#[derive(Clone)]
pub(super) struct Found {
    pub(super) plugin: String,
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) is_device: bool,
}

impl Found {
    /// None unless it is a persistent volume that pods can share.
    fn ledger_name(&self, root_dir: &Path) -> Option<String> {
        match self.plugin.as_str() {
            layout::LOCAL => Some(local::ledger_name(&self.name)),
            layout::CSI => Some(csi::Staged::behind(root_dir, self)?.volume.ledger_name()),
            _ => None,
        }
    }
}

impl Volumes {
    /// Returns once nothing of the pod is mounted. Its containers must have ended, and its `PodVolumes` stopped.
    pub(crate) async fn tear_down(&self, uid: &str, pod: Option<&Pod>) {
        let report = |cause| match pod {
            Some(pod) => self.context.recorder.warning(pod, "FailedUnmount", cause),
            None => tracing::warn!(uid, "the volumes of a pod that is gone stay: {cause}"),
        };
        let remind = |time| {
            report(format!(
                "Its volumes are still being unmounted after {time}"
            ))
        };
        persist(|| with_reminders(self.try_tear_down(uid), remind), report).await;
    }

    /// Fails rather than enter a mount.
    pub(crate) async fn remove_pod_folder(&self, uid: &str) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        blocking(move || tree::remove(&paths.0)).await
    }

    async fn try_tear_down(&self, uid: &str) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        let sub_paths = paths.sub_paths();
        let (volumes, has_sub_paths) =
            blocking(move || Ok((find(&paths)?, paths.sub_paths().exists()))).await?;
        // These keep their volumes' file systems busy, so they go first.
        if has_sub_paths {
            may_hang(move || discard(&sub_paths)).await?;
        }
        // One volume that cannot be released does not hold back the others.
        let outcomes = futures::future::join_all(
            volumes
                .into_iter()
                .map(|found| self.release_measured(uid, found)),
        )
        .await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        // Those that were staged for it, and never published.
        self.ledger.leave_all(uid).await;
        Ok(())
    }

    async fn release_measured(&self, uid: &str, found: Found) -> Result<(), Error> {
        let (began, plugin) = (Instant::now(), layout::plugin_name(Some(&found.path)));
        let (root_dir, entry) = (self.context.root_dir.clone(), found.clone());
        let shared_as = blocking(move || Ok(entry.ledger_name(&root_dir))).await?;
        let outcome = self.release(uid, found).await;
        record_storage_work("volume_unmount", &plugin, outcome.is_ok(), began.elapsed());
        if let (Ok(()), Some(name)) = (&outcome, shared_as) {
            self.ledger.leave(&name, uid).await;
        }
        outcome
    }

    async fn release(&self, uid: &str, found: Found) -> Result<(), Error> {
        match found.plugin.as_str() {
            layout::CSI => Box::pin(csi::unpublish(self, uid, found)).await,
            layout::LOCAL if found.is_device => {
                block::release(&layout::local_hold(
                    &self.context.root_dir,
                    &found.name,
                    uid,
                ))
                .await?;
                blocking(move || tree::remove(&found.path)).await
            }
            plugin if found.is_device || layout::EPHEMERAL.contains(&plugin) => {
                // First, so that no volume is ever taken for ready that is not there.
                let paths = PodPaths::new(&self.context.root_dir, uid);
                let marker = match plugin {
                    layout::EMPTY_DIR => paths.ready_marker(&found.name),
                    _ => paths.ready_marker(&format!("wrapped_{}", found.name)),
                };
                may_hang(move || {
                    marker.parent().map_or(Ok(()), tree::remove)?;
                    discard(&found.path)
                })
                .await
            }
            _ => may_hang(move || detach(&found.path)).await,
        }
    }
}

pub(super) fn find(paths: &PodPaths) -> Result<Vec<Found>, Error> {
    let mut found = Vec::new();
    for (folder, is_device) in [(paths.volumes(), false), (paths.devices(), true)] {
        for plugin in names_in(&folder)? {
            for name in names_in(&folder.join(&plugin))? {
                found.push(Found {
                    path: folder.join(&plugin).join(&name),
                    plugin: plugin.clone(),
                    name,
                    is_device,
                });
            }
        }
    }
    Ok(found)
}

/// Removes a folder and what it holds of its own. Whatever is mounted in it is unmounted, not emptied.
fn discard(path: &Path) -> Result<(), Error> {
    mounts::unmount_all(path)?;
    tree::remove(path)
}

/// Unmounts a volume whose data outlives the pod. If files remain below the mount, they are kept and this fails.
pub(super) fn detach(path: &Path) -> Result<(), Error> {
    mounts::unmount_all(path)?;
    std::fs::remove_dir(path).if_found("remove", path).map(drop)
}
