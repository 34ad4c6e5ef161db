//! Unpublishes and unstages CSI volumes, using only their `vol_data.json`.

use std::fs;
use std::path::Path;

use component::blocking;
use tonic::Code;

use super::driver::{Driver, Drivers};
use super::paths::{self, BlockVolumePaths};
use super::protocol::{NodeCapability, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest};
use super::staged::{StagedVolume, read_volume_data};
use crate::ids::PodUid;
use crate::volumes::error::{Error, FileResult, failed_precondition};
use crate::volumes::host::command::is_mounted;
use crate::volumes::host::hanging::blocking_on_own_thread;
use crate::volumes::host::{mounts, tree};
use crate::volumes::on_disk::VolumeOnDisk;
use crate::volumes::persistent::block;

/// The last components of a staging path, which identify the volume: `<driver>/<digest>/globalmount`.
const STAGING_PATH_COMPONENTS: usize = 3;

pub(crate) async fn unpublish(
    root_dir: &Path,
    drivers: &Drivers,
    uid: &PodUid,
    volume: VolumeOnDisk,
) -> Result<(), Error> {
    let data = read_volume_data(root_dir, &volume).await;
    let target = paths::target(root_dir, uid, &volume);
    if volume.is_block {
        block::unmap(&BlockVolumePaths::new(root_dir, &volume.name).map_path(uid)).await?;
    }
    if let Some(data) = &data {
        let _lock = drivers.lock(data).await;
        let driver = drivers.get(&data.driver_name).await?;
        let request = NodeUnpublishVolumeRequest {
            volume_id: data.volume_handle.clone(),
            target_path: paths::to_proto_string(&target),
        };
        let result = driver.unpublish_volume(request).await;
        check_unmounted(&driver, "NodeUnpublishVolume", result, &target).await?;
    } else if is_mounted(&target).await? {
        tracing::warn!(path = %target.display(), "unmounting a CSI volume without its driver: it has no usable record");
    }
    blocking_on_own_thread(move || {
        if data.is_none() {
            mounts::unmount_all(&target)?;
        }
        remove_mount_point(&target)?;
        tree::remove(&volume.path)
    })
    .await
}

pub(crate) async fn unstage(drivers: &Drivers, staged: &StagedVolume) -> Result<(), Error> {
    let driver = drivers.get(&staged.data.driver_name).await?;
    if driver
        .capabilities()
        .await?
        .has(NodeCapability::StageUnstageVolume)
    {
        let path = staged.path.clone();
        blocking(move || check_no_mount_refs(&path)).await?;
        let _lock = drivers.lock(&staged.data).await;
        let request = NodeUnstageVolumeRequest {
            volume_id: staged.data.volume_handle.clone(),
            staging_target_path: paths::to_proto_string(&staged.path),
        };
        let result = driver.unstage_volume(request).await;
        check_unmounted(&driver, "NodeUnstageVolume", result, &staged.path).await?;
    }
    remove_staging_dirs(staged).await
}

pub(crate) async fn remove_staging_dirs(staged: &StagedVolume) -> Result<(), Error> {
    let staged = staged.clone();
    blocking_on_own_thread(move || {
        remove_mount_point(&staged.path)?;
        tree::remove(&staged.data_dir)?;
        for directory in &staged.parent_dirs {
            // A directory that is still in use is not empty, and stays.
            fs::remove_dir(directory).ok();
        }
        Ok(())
    })
    .await
}

/// As upstream's `HasMountRefs`. An unstaged disk gets detached, even if another mount still writes to it.
fn check_no_mount_refs(staging_path: &Path) -> Result<(), Error> {
    let table = mounts::table()?;
    let Some(staged) = mounts::find(&table, staging_path)? else {
        return Ok(());
    };
    // If the kubelet's directory is itself a bind mount, the staging path appears twice, with different prefixes.
    let is_staging_path = |path: &Path| {
        let suffix = path.iter().rev().take(STAGING_PATH_COMPONENTS);
        suffix.eq(staged
            .mount_point
            .iter()
            .rev()
            .take(STAGING_PATH_COMPONENTS))
    };
    let mut others = table
        .iter()
        .filter(|mount| !is_staging_path(&mount.mount_point));
    match others.find(|mount| mounts::have_same_source(mount, staged)) {
        Some(other) => failed_precondition!(
            "the volume at {} is still mounted on {}",
            staging_path.display(),
            other.mount_point.display()
        ),
        None => Ok(()),
    }
}

/// Checks the `result` of the driver's `method` against whether `path` is still mounted.
async fn check_unmounted(
    driver: &Driver,
    method: &'static str,
    result: Result<(), Error>,
    path: &Path,
) -> Result<(), Error> {
    let is_still_mounted = is_mounted(path).await?;
    match result {
        Ok(()) if is_still_mounted => failed_precondition!(
            "{method} of CSI driver {} left {} mounted",
            driver.name,
            path.display()
        ),
        // A volume with a wrong handle, which the driver never knew, must not block the pod's deletion.
        Err(Error::Driver { status, .. })
            if !is_still_mounted
                && matches!(status.code(), Code::NotFound | Code::InvalidArgument) =>
        {
            Ok(())
        }
        other => other,
    }
}

/// Fails if a directory is not empty, because files left in it are a user's data.
pub(super) fn remove_mount_point(path: &Path) -> Result<(), Error> {
    match fs::symlink_metadata(path).if_found("look at", path)? {
        Some(metadata) if metadata.is_dir() => fs::remove_dir(path).with_path("remove", path),
        Some(_) => fs::remove_file(path).with_path("remove", path),
        None => Ok(()),
    }
}
