//! Raw block devices.
//!
//! The pod's folder has a link to the device. The device is also bind-mounted to a file of the pod's own, and a loop
//! device keeps that open: if the disk goes away, the kernel then cannot give its number to another pod's disk.

use std::fs;
use std::path::{Path, PathBuf};

use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::command::Tool;
use crate::volumes::host::{self, may_hang, mounts, names_in};

/// The link is also the record that the pod uses the device, so it is made first and removed last.
pub(crate) async fn link(device: &Path, link: &Path) -> Result<(), Error> {
    let (device, link) = (device.to_owned(), link.to_owned());
    may_hang(move || {
        // Upstream's link holds a name such as `/dev/sdb`, which after a reboot may be another disk's.
        if fs::read_link(&link).ok().as_ref() != Some(&device) {
            link.parent().map(host::make_folder).transpose()?;
            let new = link.with_added_extension("new~");
            fs::remove_file(&new).if_found("remove", &new)?;
            std::os::unix::fs::symlink(device, &new).at("create", &new)?;
            fs::rename(&new, &link).at("replace", &link)?;
        }
        Ok(())
    })
    .await
}

pub(crate) async fn hold(device: &Path, file: &Path) -> Result<(), Error> {
    let (device, target) = (device.to_owned(), file.to_owned());
    let loops = may_hang(move || {
        if !mounts::is_mount_point(&target)? {
            host::make_file(&target)?;
            mounts::bind(&device, &target)?;
        }
        loops_on(&target)
    });
    if loops.await?.is_empty() {
        Tool::new("losetup", ["--find"]).arg(file).run(&[]).await?;
    }
    Ok(())
}

pub(crate) async fn release(file: &Path) -> Result<(), Error> {
    let (held, file) = (file.to_owned(), file.to_owned());
    for device in may_hang(move || loops_on(&held)).await? {
        Tool::new("losetup", ["--detach"])
            .arg(device)
            .run(&[])
            .await?;
    }
    may_hang(move || {
        mounts::unmount_all(&file)?;
        fs::remove_file(&file).if_found("remove", &file)?;
        // The folder stays while other pods have a file in it.
        file.parent().and_then(|folder| fs::remove_dir(folder).ok());
        Ok(())
    })
    .await
}

/// By path, since `losetup --associated` goes by inode and would find those of other pods too.
fn loops_on(file: &Path) -> Result<Vec<PathBuf>, Error> {
    let Some(file) = mounts::spelled_as_in_table(file)? else {
        return Ok(Vec::new());
    };
    let disks = Path::new("/sys/block");
    let is_on_file = |disk: &String| {
        let backing =
            fs::read_to_string(disks.join(disk).join("loop/backing_file")).unwrap_or_default();
        Path::new(backing.trim_end().trim_end_matches(" (deleted)")) == file
    };
    Ok(names_in(disks)?
        .into_iter()
        .filter(is_on_file)
        .map(|disk| Path::new("/dev").join(disk))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_link_to_another_device_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        std::os::unix::fs::symlink("/dev/sdb", &path).unwrap();
        link(Path::new("/dev/disk/by-id/x"), &path).await.unwrap();
        assert_eq!(fs::read_link(path).unwrap(), Path::new("/dev/disk/by-id/x"));
    }
}
