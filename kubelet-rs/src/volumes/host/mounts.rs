//! Making, finding and removing mounts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use component::mountinfo::{self, MountInfo};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::io::Errno;

use super::tree;
use crate::volumes::error::{Error, FileResult};

const NONE: Option<&str> = None;

pub(crate) fn table() -> Result<Vec<MountInfo>, Error> {
    mountinfo::read().with_path("read", Path::new(mountinfo::PATH))
}

/// The mount on `path`. If there are several, this is the last one, which covers the others.
pub(crate) fn find<'a>(
    table: &'a [MountInfo],
    path: &Path,
) -> Result<Option<&'a MountInfo>, Error> {
    let Some(path) = canonical_mount_point(path)? else {
        return Ok(None);
    };
    Ok(table.iter().rfind(|mount| mount.mount_point == path))
}

/// Whether both mounts show the same directory of the same file system, as a bind mount and its source do.
pub(crate) fn have_same_source(one: &MountInfo, other: &MountInfo) -> bool {
    one.device == other.device && one.root == other.root
}

/// The path as it appears in the mount table, or `None` if its parent does not exist.
/// The last component is not resolved, because that would hang on a mount whose server is down.
pub(crate) fn canonical_mount_point(path: &Path) -> Result<Option<PathBuf>, Error> {
    let (directory, name) = tree::split(path)?;
    Ok(fs::canonicalize(directory)
        .if_found("resolve", directory)?
        .map(|directory| directory.join(name)))
}

pub(crate) fn are_on_same_file_system(one: &Path, other: &Path) -> Result<bool, Error> {
    let stat = |path: &Path| fs::metadata(path).with_path("look at", path);
    if stat(one)?.dev() == stat(other)?.dev() {
        return Ok(true);
    }
    // Each subvolume of one Btrfs file system has its own device. The table tells, but grows with the node's pods.
    let table = table()?;
    let device = |path: &Path| -> Result<_, Error> {
        let path = fs::canonicalize(path).with_path("resolve", path)?;
        Ok(mountinfo::containing(&table, &path).map(|mount| &mount.device))
    };
    Ok(device(one)? == device(other)?)
}

/// Also detects bind mounts within one file system. Does not access the mounted file system.
pub(crate) fn is_mount_point(path: &Path) -> Result<bool, Error> {
    let (directory, name) = tree::split(path)?;
    match tree::open_directory(directory).and_then(|directory| tree::open_entry(&directory, name)) {
        Err(Errno::XDEV) => Ok(true),
        other => other.if_found("look at", path).map(|_| false),
    }
}

/// Mounts a file system that has no device.
pub(crate) fn mount_virtual(file_system: &str, target: &Path, options: &str) -> nix::Result<()> {
    mount(
        Some(file_system),
        target,
        Some(file_system),
        MsFlags::empty(),
        Some(options),
    )
}

pub(crate) fn bind(source: &Path, target: &Path) -> Result<(), Error> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).with_path("bind-mount", target)
}

/// Unmounts everything at or below `path`. Never unmounts lazily, because a file system in use would then look
/// released.
pub(crate) fn unmount_all(path: &Path) -> Result<(), Error> {
    let Some(path) = canonical_mount_point(path)? else {
        return Ok(());
    };
    loop {
        let mut points: Vec<_> = table()?
            .into_iter()
            .map(|mount| mount.mount_point)
            .collect();
        points.retain(|point| point.starts_with(&path));
        points.sort();
        let Some(outer) = points.first() else {
            return Ok(());
        };
        let inner = points
            .iter()
            .rfind(|point| point.starts_with(outer))
            .unwrap_or(outer);
        if inner != outer {
            // `outer` may be a recursive bind mount of a host directory. While the two are in one peer group, an
            // unmount inside the copy would propagate to the original.
            mount(
                NONE,
                outer,
                NONE,
                MsFlags::MS_PRIVATE | MsFlags::MS_REC,
                NONE,
            )
            .with_path("isolate", outer)?;
        }
        // If a later mount covers `inner`, that one must be unmounted first.
        let reachable = if is_mount_point(inner).unwrap_or(true) {
            inner
        } else {
            outer
        };
        umount2(reachable, MntFlags::UMOUNT_NOFOLLOW).with_path("unmount", reachable)?;
    }
}

/// Unmounts a volume whose data outlives the pod. If there are files under the mount point, they are kept and this
/// fails.
pub(crate) fn unmount_and_remove_dir(path: &Path) -> Result<(), Error> {
    unmount_all(path)?;
    fs::remove_dir(path).if_found("remove", path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_points_are_distinguished_from_directories() {
        let directory = tempfile::tempdir().unwrap();
        assert!(is_mount_point(Path::new("/proc")).unwrap());
        assert!(!is_mount_point(directory.path()).unwrap());
        assert!(!is_mount_point(&directory.path().join("missing/too")).unwrap());
    }
}
