//! Calls that need nothing but a volume's record: unpublishing, unstaging, and asking for figures.

use std::fs;
use std::path::Path;

use tonic::Code;

use super::Drivers;
use super::driver::Driver;
use super::protocol::{Ability, UNIT_BYTES, UNIT_INODES, VolumeAtPath, VolumeStats};
use super::record::{DevicePaths, Record, Staged, target_in};
use crate::volumes::Volumes;
use crate::volumes::error::{Error, FileResult, unmet};
use crate::volumes::figures::{Amounts, Measure};
use crate::volumes::host::command::is_mounted;
use crate::volumes::host::{blocking, may_hang, mounts, tree};
use crate::volumes::persistent::block;
use crate::volumes::tear_down::Found;

pub(crate) async fn unpublish(node: &Volumes, uid: &str, found: Found) -> Result<(), Error> {
    let (volume, target) = (
        read_record(node, &found).await?,
        target_of(node, uid, &found),
    );
    if found.is_device {
        block::release(&DevicePaths::new(&node.context.root_dir, &found.name).hold(uid)).await?;
    }
    if let Some(volume) = &volume {
        let _lock = node.drivers.lock(volume).await;
        undo(
            &*node.drivers.get(&volume.driver_name).await?,
            "NodeUnpublishVolume",
            volume,
            &target,
        )
        .await?;
    } else if is_mounted(&target).await? {
        tracing::warn!(path = %target.display(), "unmounting a CSI volume without its driver: it has no usable record");
    }
    may_hang(move || {
        if volume.is_none() {
            mounts::unmount_all(&target)?;
        }
        remove_target(&target)?;
        tree::remove(&found.path)?;
        Ok(())
    })
    .await
}

impl Staged {
    pub(crate) async fn unstage(&self, drivers: &Drivers) -> Result<(), Error> {
        let driver = drivers.get(&self.volume.driver_name).await?;
        if driver.abilities().await?.has(Ability::Stage) {
            let path = self.path.clone();
            blocking(move || check_unused(&path)).await?;
            let _lock = drivers.lock(&self.volume).await;
            undo(&driver, "NodeUnstageVolume", &self.volume, &self.path).await?;
        }
        self.remove_folders().await
    }

    pub(crate) async fn remove_folders(&self) -> Result<(), Error> {
        let staged = self.clone();
        may_hang(move || {
            remove_target(&staged.path)?;
            tree::remove(&staged.record_folder)?;
            if staged.is_device {
                DevicePaths::remove_empty_folders(&staged);
            }
            Ok(())
        })
        .await
    }
}

/// As upstream's `HasMountRefs`. Once it is unstaged, the disk is detached, whoever still writes to it.
fn check_unused(staging_path: &Path) -> Result<(), Error> {
    let table = mounts::table()?;
    let point = mounts::spelled_as_in_table(staging_path)?;
    let Some(staged) = table
        .iter()
        .rfind(|mount| Some(&mount.point) == point.as_ref())
    else {
        return Ok(());
    };
    // Where the kubelet's folder is itself a bind mount, the staging path shows up twice.
    let is_staging_path = |path: &Path| {
        path.iter()
            .rev()
            .take(3)
            .eq(staged.point.iter().rev().take(3))
    };
    let mut others = table.iter().filter(|mount| !is_staging_path(&mount.point));
    match others.find(|mount| mount.device == staged.device && mount.root == staged.root) {
        Some(other) => unmet!(
            "the volume at {} is still mounted on {}",
            staging_path.display(),
            other.point.display()
        ),
        None => Ok(()),
    }
}

/// What the driver says of a volume that it has published, if it says anything.
pub(crate) async fn figures(
    node: &Volumes,
    uid: &str,
    found: &Found,
) -> Result<Option<Measure>, Error> {
    let Some(volume) = read_record(node, found).await? else {
        return Ok(None);
    };
    let driver = node.drivers.get(&volume.driver_name).await?;
    if !driver.abilities().await?.has(Ability::Stats) {
        return Ok(None);
    }
    let stats: VolumeStats = driver
        .call(
            "NodeGetVolumeStats",
            request(&volume, &target_of(node, uid, found)),
        )
        .await?;
    let amounts = |unit| {
        let usage = stats.usage.iter().find(|usage| usage.unit == unit)?;
        Some(Amounts {
            total: usage.total,
            used: usage.used,
            available: usage.available,
        })
    };
    Ok(Some(Measure::Reported {
        bytes: amounts(UNIT_BYTES),
        inodes: amounts(UNIT_INODES),
    }))
}

async fn read_record(node: &Volumes, found: &Found) -> Result<Option<Record>, Error> {
    let (root_dir, found) = (node.context.root_dir.clone(), found.clone());
    blocking(move || Ok(Record::of(&root_dir, &found))).await
}

fn target_of(node: &Volumes, uid: &str, found: &Found) -> std::path::PathBuf {
    if found.is_device {
        DevicePaths::new(&node.context.root_dir, &found.name).target(uid)
    } else {
        target_in(&found.path)
    }
}

fn request(volume: &Record, path: &Path) -> VolumeAtPath {
    VolumeAtPath {
        volume_id: volume.volume_handle.clone(),
        path: path.to_string_lossy().into_owned(),
    }
}

async fn undo(
    driver: &Driver,
    call: &'static str,
    volume: &Record,
    path: &Path,
) -> Result<(), Error> {
    let outcome = driver.call::<()>(call, request(volume, path)).await;
    match (outcome, is_mounted(path).await?) {
        (Ok(()), true) => unmet!(
            "{call} of CSI driver {} left {} mounted",
            driver.name,
            path.display()
        ),
        // A volume that the driver has never known, because its handle is wrong, must not keep the pod for ever.
        (Err(Error::Driver { status, .. }), false)
            if matches!(status.code(), Code::NotFound | Code::InvalidArgument) =>
        {
            Ok(())
        }
        (outcome, _) => outcome,
    }
}

/// Removes what was mounted on. Files that are left in it are someone's data, so then this fails.
pub(super) fn remove_target(path: &Path) -> Result<(), Error> {
    let Some(target) = fs::symlink_metadata(path).if_found("look at", path)? else {
        return Ok(());
    };
    if target.is_dir() {
        fs::remove_dir(path)
    } else {
        fs::remove_file(path)
    }
    .at("remove", path)
}
