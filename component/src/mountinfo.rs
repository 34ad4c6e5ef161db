//! The kernel's mount table, in the format of `proc_pid_mountinfo(5)`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The mount table of this process. It polls as `POLLPRI` when a mount is added or removed.
pub const PATH: &str = "/proc/self/mountinfo";

/// One line of the mount table.
#[derive(Clone, Debug, PartialEq)]
pub struct MountInfo {
    /// The device of the file system, as `major:minor`.
    pub device: String,
    /// The directory of the file system that is mounted. For a namespace it is like `net:[4026532001]`.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub fs_type: String,
    /// Such as the path of a block device.
    pub source: String,
    /// Whether mounts below this one propagate to a peer group.
    pub is_shared: bool,
    /// Whether the file system supports SELinux labels, which its `seclabel` option shows.
    pub has_selinux_labels: bool,
}

/// Reads the mount table of this process. Blocks.
pub fn read() -> io::Result<Vec<MountInfo>> {
    Ok(parse(&fs::read(PATH)?))
}

/// Skips malformed lines. Takes bytes, because paths need not be UTF-8.
pub fn parse(table: &[u8]) -> Vec<MountInfo> {
    table
        .split(|&byte| byte == b'\n')
        .filter_map(parse_line)
        .collect()
}

/// The mount that `path` is on. `path` must be canonical. Of several mounts at one point, the last covers the others.
pub fn containing<'a>(mounts: &'a [MountInfo], path: &Path) -> Option<&'a MountInfo> {
    mounts
        .iter()
        .filter(|mount| path.starts_with(&mount.mount_point))
        .max_by_key(|mount| mount.mount_point.as_os_str().len())
}

fn parse_line(line: &[u8]) -> Option<MountInfo> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let [
        _id,
        _parent_id,
        device,
        root,
        mount_point,
        _mount_options,
        rest @ ..,
        fs_type,
        source,
        super_options,
    ] = fields.as_slice()
    else {
        return None;
    };
    let mut optional_fields = rest.iter().take_while(|field| **field != b"-");
    Some(MountInfo {
        device: String::from_utf8_lossy(device).into_owned(),
        root: unescape(root),
        mount_point: unescape(mount_point),
        fs_type: String::from_utf8_lossy(fs_type).into_owned(),
        source: unescape(source).to_string_lossy().into_owned(),
        is_shared: optional_fields.any(|field| field.starts_with(b"shared:")),
        has_selinux_labels: super_options
            .split(|&byte| byte == b',')
            .any(|option| option == b"seclabel"),
    })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [
                b'\\',
                high @ b'0'..=b'3',
                middle @ b'0'..=b'7',
                low @ b'0'..=b'7',
                rest @ ..,
            ] => {
                let digits = [high, middle, low].map(|digit| digit - b'0');
                path.push(digits.into_iter().fold(0, |byte, digit| byte * 8 + digit));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn octal_escapes_are_decoded() {
        let line =
            br"36 35 98:0 /a\134b /mnt/my\040disk rw,noatime master:1 - ext4 /dev/sda rw,seclabel";
        let expected = MountInfo {
            device: "98:0".into(),
            root: r"/a\b".into(),
            mount_point: "/mnt/my disk".into(),
            fs_type: "ext4".into(),
            source: "/dev/sda".into(),
            is_shared: false,
            has_selinux_labels: true,
        };
        assert_eq!(parse(line), [expected]);
    }

    #[test]
    fn paths_need_not_be_utf8() {
        let mounts = parse(b"9 8 0:4 net:[7] /mnt/\xff\\9 rw - nsfs nsfs rw\n");
        assert_eq!(mounts[0].root, Path::new("net:[7]"));
        assert_eq!(
            mounts[0].mount_point.as_os_str().as_bytes(),
            b"/mnt/\xff\\9"
        );
    }

    #[test]
    fn only_an_optional_field_marks_a_mount_as_shared() {
        let mounts = parse(
            b"1 0 8:1 / / rw master:2 shared:1 - ext4 /dev/sda1 rw\n\
              2 1 0:50 / /mnt rw - nfs shared:/export rw\n",
        );
        assert!(mounts[0].is_shared);
        assert!(!mounts[1].is_shared);
    }

    #[test]
    fn malformed_lines_are_skipped() {
        assert_eq!(parse(b"\n1 0 8:1 /\n"), []);
    }

    #[test]
    fn a_path_is_on_the_deepest_and_latest_mount_above_it() {
        let mounts = parse(
            b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
              2 1 8:2 / /var rw - ext4 /dev/sda2 rw\n\
              3 2 8:3 / /var rw - ext4 /dev/sda3 rw\n",
        );
        let device = |path| &containing(&mounts, Path::new(path)).unwrap().device;
        assert_eq!(device("/var/lib"), "8:3");
        assert_eq!(device("/variable"), "8:1");
    }
}
