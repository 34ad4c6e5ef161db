//! Takes a pod's volumes down, going by what is in its folder.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;

use super::Volumes;
use super::error::{Error, FileResult};
use super::host::{blocking, mounts, names_in, tree};
use super::layout::{self, PodPaths};
use super::retry::Retry;

/// A volume or a device in a pod's folder.
pub(super) struct Found {
    pub(super) plugin: String,
    pub(super) name: String,
    pub(super) path: PathBuf,
}

impl Volumes {
    /// Returns once nothing of the pod is mounted. Its containers must have ended, and its `PodVolumes` stopped.
    pub(crate) async fn tear_down(&self, uid: &str, pod: Option<&Pod>) {
        let mut retry = Retry::new();
        while let Err(error) = self.try_tear_down(uid).await {
            if let Some(cause) = retry.news(&error) {
                tracing::warn!(uid, "the pod's volumes stay: {cause}");
                if let Some(pod) = pod {
                    self.context.recorder.warning(pod, "FailedUnmount", cause);
                }
            }
            retry.pause().await;
        }
    }

    /// Fails rather than enter a mount.
    pub(crate) async fn remove_pod_folder(&self, uid: &str) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        blocking(move || tree::remove(&paths.0)).await
    }

    async fn try_tear_down(&self, uid: &str) -> Result<(), Error> {
        let paths = PodPaths::new(&self.context.root_dir, uid);
        let volumes = blocking(move || {
            // These keep their volumes' file systems busy, so they go first.
            if paths.sub_paths().exists() {
                discard(&paths.sub_paths())?;
            }
            find(&paths.volumes())
        })
        .await?;
        // One volume that cannot be released does not hold back the others.
        futures::future::join_all(volumes.into_iter().map(|found| self.release(found))).await.into_iter().collect()
    }

    async fn release(&self, found: Found) -> Result<(), Error> {
        match found.plugin.as_str() {
            plugin if layout::EPHEMERAL.contains(&plugin) => blocking(move || discard(&found.path)).await,
            _ => blocking(move || detach(&found.path)).await,
        }
    }
}

pub(super) fn find(folder: &Path) -> Result<Vec<Found>, Error> {
    let mut found = Vec::new();
    for plugin in names_in(folder)? {
        for name in names_in(&folder.join(&plugin))? {
            found.push(Found { path: folder.join(&plugin).join(&name), plugin: plugin.clone(), name });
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
