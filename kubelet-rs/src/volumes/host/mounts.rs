//! Making, finding and removing mounts.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::io::Errno;

use super::tree;
use crate::volumes::error::{Error, FileResult};

const NONE: Option<&str> = None;

/// A line of the kernel's mount table.
#[derive(Debug, PartialEq)]
pub(crate) struct Mount {
    pub(crate) device: String,
    /// The folder of the file system that is shown.
    pub(crate) root: PathBuf,
    pub(crate) point: PathBuf,
    pub(crate) has_selinux_labels: bool,
}

pub(crate) fn table() -> Result<Vec<Mount>, Error> {
    let path = Path::new("/proc/self/mountinfo");
    Ok(fs::read(path)
        .at("read", path)?
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let [_, _, device, root, point, .., options] = fields[..] else {
        return None;
    };
    Some(Mount {
        device: String::from_utf8_lossy(device).into_owned(),
        root: unescape(root),
        point: unescape(point),
        has_selinux_labels: options
            .split(|&byte| byte == b',')
            .any(|option| option == b"seclabel"),
    })
}

/// The kernel writes spaces and a few other bytes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        let (byte, rest) = match field {
            [b'\\', high, middle, low, rest @ ..] => {
                ((high & 3) << 6 | (middle & 7) << 3 | low & 7, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        field = rest;
    }
}

/// The path as the mount table spells it, or `None` if its folder is missing.
/// The last part is not looked at, because it may be a mount whose server is gone.
pub(crate) fn spelled_as_in_table(path: &Path) -> Result<Option<PathBuf>, Error> {
    let (folder, name) = tree::split(path)?;
    Ok(fs::canonicalize(folder)
        .if_found("resolve", folder)?
        .map(|folder| folder.join(name)))
}

/// By the mount table, since the subvolumes of one Btrfs each show a device of their own to `stat`.
pub(crate) fn share_a_file_system(one: &Path, other: &Path) -> Result<bool, Error> {
    let table = table()?;
    let device = |path: &Path| -> Result<_, Error> {
        let path = fs::canonicalize(path).at("resolve", path)?;
        let above = table.iter().filter(|mount| path.starts_with(&mount.point));
        Ok(above
            .max_by_key(|mount| mount.point.as_os_str().len())
            .map(|mount| &mount.device))
    };
    Ok(device(one)? == device(other)?)
}

/// True for bind mounts within one device too. Does not enter the mount.
pub(crate) fn is_mount_point(path: &Path) -> Result<bool, Error> {
    let (folder, name) = tree::split(path)?;
    match tree::open_folder(folder).and_then(|folder| tree::open_entry(&folder, name)) {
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
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).at("bind-mount", target)
}

/// Unmounts all that is at or below `path`. Never lazily: a file system in use must not look released.
pub(crate) fn unmount_all(path: &Path) -> Result<(), Error> {
    let Some(path) = spelled_as_in_table(path)? else {
        return Ok(());
    };
    loop {
        let mut points: Vec<_> = table()?.into_iter().map(|mount| mount.point).collect();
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
            // `outer` may be a recursive bind of a folder of the node. While the two are peers, unmounting
            // something inside the copy would unmount the original too.
            mount(
                NONE,
                outer,
                NONE,
                MsFlags::MS_PRIVATE | MsFlags::MS_REC,
                NONE,
            )
            .at("isolate", outer)?;
        }
        // A mount that is covered by a later one can be reached only once the cover is gone.
        let reachable = if is_mount_point(inner).unwrap_or(true) {
            inner
        } else {
            outer
        };
        umount2(reachable, MntFlags::UMOUNT_NOFOLLOW).at("unmount", reachable)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_table_is_unescaped() {
        let line =
            br"36 35 98:0 /a\134b /mnt/my\040disk rw,noatime master:1 - ext4 /dev/sda rw,seclabel";
        let expected = Mount {
            device: "98:0".into(),
            root: r"/a\b".into(),
            point: "/mnt/my disk".into(),
            has_selinux_labels: true,
        };
        assert_eq!(parse(line), Some(expected));
        assert_eq!(parse(b""), None);
    }

    #[test]
    fn mount_points_are_told_from_folders() {
        let folder = tempfile::tempdir().unwrap();
        assert!(is_mount_point(Path::new("/proc")).unwrap());
        assert!(!is_mount_point(folder.path()).unwrap());
        assert!(!is_mount_point(&folder.path().join("missing/too")).unwrap());
    }
}
