//! Raw block volumes.
//!
//! The pod's directory has a symlink to the device. The device is also bind-mounted to a file for the pod, its map
//! path, which a loop device keeps open. If the disk disappears, the kernel then cannot reuse its number for
//! another pod's disk.

use std::fs;
use std::path::{Path, PathBuf};

use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::command::HostCommand;
use crate::volumes::host::files::{create_dir_all, create_file, list_names};
use crate::volumes::host::hanging::blocking_on_own_thread;
use crate::volumes::host::mounts;

/// The symlink also records that the pod uses the device, so it is created first and removed last.
pub(crate) async fn link(device: &Path, link: &Path) -> Result<(), Error> {
    let device = device.to_owned();
    let link = link.to_owned();
    blocking_on_own_thread(move || {
        // Upstream's symlink points to a name such as `/dev/sdb`, which may be another disk after a reboot.
        if fs::read_link(&link).ok().as_ref() != Some(&device) {
            if let Some(parent) = link.parent() {
                create_dir_all(parent)?;
            }
            let new = link.with_added_extension("new~");
            fs::remove_file(&new).if_found("remove", &new)?;
            std::os::unix::fs::symlink(device, &new).with_path("create", &new)?;
            fs::rename(&new, &link).with_path("replace", &link)?;
        }
        Ok(())
    })
    .await
}

pub(crate) async fn map(device: &Path, map_path: &Path) -> Result<(), Error> {
    let device = device.to_owned();
    let target = map_path.to_owned();
    let attached = blocking_on_own_thread(move || {
        if !mounts::is_mount_point(&target)? {
            create_file(&target)?;
            mounts::bind(&device, &target)?;
        }
        loop_devices(&target)
    });
    if attached.await?.is_empty() {
        HostCommand::new("losetup", ["--find"])
            .arg(map_path)
            .run(&[])
            .await?;
    }
    Ok(())
}

pub(crate) async fn unmap(map_path: &Path) -> Result<(), Error> {
    let map_path = map_path.to_owned();
    let backing_file = map_path.clone();
    for device in blocking_on_own_thread(move || loop_devices(&backing_file)).await? {
        HostCommand::new("losetup", ["--detach"])
            .arg(device)
            .run(&[])
            .await?;
    }
    blocking_on_own_thread(move || {
        mounts::unmount_all(&map_path)?;
        fs::remove_file(&map_path).if_found("remove", &map_path)?;
        if let Some(parent) = map_path.parent() {
            // This fails while other pods use the volume, and the directory then stays.
            fs::remove_dir(parent).ok();
        }
        Ok(())
    })
    .await
}

/// Matches by path. `losetup --associated` matches by inode, and would also find other pods' loop devices.
fn loop_devices(map_path: &Path) -> Result<Vec<PathBuf>, Error> {
    let Some(map_path) = mounts::canonical_mount_point(map_path)? else {
        return Ok(Vec::new());
    };
    let disks = Path::new("/sys/block");
    let is_backed_by_map_path = |disk: &String| {
        let backing =
            fs::read_to_string(disks.join(disk).join("loop/backing_file")).unwrap_or_default();
        Path::new(backing.trim_end().trim_end_matches(" (deleted)")) == map_path
    };
    Ok(list_names(disks)?
        .into_iter()
        .filter(is_backed_by_map_path)
        .map(|disk| Path::new("/dev").join(disk))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_link_to_another_device_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("disk");
        std::os::unix::fs::symlink("/dev/sdb", &path).unwrap();
        link(Path::new("/dev/disk/by-id/x"), &path).await.unwrap();
        assert_eq!(fs::read_link(path).unwrap(), Path::new("/dev/disk/by-id/x"));
    }
}
