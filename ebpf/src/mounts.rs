//! The two file systems that the programs need: bpffs for their pins, and cgroup v2 to attach to.

use std::io;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

use crate::error::Error;

/// Mounts a BPF file system, unless one is mounted there already.
pub fn mount_bpffs(path: &Path) -> Result<(), Error> {
    if is_bpffs(path) {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), path, Some("bpf"), flags, Some("mode=700"))
        .map_err(io::Error::from)
        .map_err(Error::file(path))
}

pub(crate) fn is_bpffs(path: &Path) -> bool {
    has_filesystem_type(path, BPF_FS_MAGIC)
}

/// The root of the cgroup v2 hierarchy. On a node with both cgroup versions it is the subdirectory `unified`.
pub(crate) fn cgroup_v2_root(cgroup_root: &Path) -> Result<PathBuf, Error> {
    [cgroup_root.to_owned(), cgroup_root.join("unified")]
        .into_iter()
        .find(|path| has_filesystem_type(path, CGROUP2_SUPER_MAGIC))
        .ok_or_else(|| Error::NoCgroupV2(cgroup_root.to_owned()))
}

fn has_filesystem_type(path: &Path, expected: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == expected)
}
