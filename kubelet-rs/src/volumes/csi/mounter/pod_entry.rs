//! A CSI volume's entry in the pod's directory, which records that the volume needs unpublishing.

use std::path::{Path, PathBuf};

use component::blocking;

use super::CsiMounter;
use crate::volumes::csi::unmount::remove_mount_point;
use crate::volumes::error::Error;
use crate::volumes::host::files::create_dir_all;
use crate::volumes::host::hanging::blocking_on_own_thread;
use crate::volumes::host::tree;
use crate::volumes::persistent::block;

impl CsiMounter {
    /// What tear-down finds in the pod's directory: a symlink for a block volume, otherwise the directory with
    /// `vol_data.json`.
    pub(super) fn pod_entry(&self) -> PathBuf {
        let directory = self.target.parent().filter(|_| !self.mount_spec.is_block);
        directory.unwrap_or(&self.mounted.path).to_owned()
    }

    /// Records on disk that the volume needs unpublishing. Returns whether the entry is new, in which case no earlier
    /// call can have had an effect.
    pub(super) async fn create_pod_entry(&self) -> Result<bool, Error> {
        let pod_entry = self.pod_entry();
        let is_new = blocking(move || pod_entry.symlink_metadata().is_err()).await;
        if self.mount_spec.is_block {
            block::link(&self.target, &self.mounted.path).await?;
        }
        let directory = self.target.parent().map(Path::to_owned).unwrap_or_default();
        let volume_data = (!self.mount_spec.is_block).then(|| self.volume_data.clone());
        blocking_on_own_thread(move || match volume_data {
            Some(volume_data) => volume_data.write(&directory),
            None => create_dir_all(&directory),
        })
        .await?;
        Ok(is_new)
    }

    /// Fails, and keeps the entry, if the driver has left a mount or a file at the target path.
    pub(super) async fn remove_pod_entry(&self) -> Result<(), Error> {
        let target = self.target.clone();
        let pod_entry = self.pod_entry();
        blocking_on_own_thread(move || {
            remove_mount_point(&target).and_then(|()| tree::remove(&pod_entry))
        })
        .await
    }
}
