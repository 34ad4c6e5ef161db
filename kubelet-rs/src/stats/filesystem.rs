//! Measures the space and inodes of filesystems and files. Every function that reads the filesystem blocks.

use std::fs;
use std::iter::Sum;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

use super::summary::FsStats;
use crate::runtime::cri;
use crate::volumes::DiskUsage;

/// The unit of `st_blocks`, on every filesystem.
const STAT_BLOCK_BYTES: u64 = 512;

impl FsStats {
    /// The stats of the whole filesystem that holds `path`.
    pub(super) fn statfs(path: &Path) -> Option<Self> {
        let stat = rustix::fs::statvfs(path).ok()?;
        Some(Self {
            time: Timestamp::now(),
            available_bytes: stat.f_bavail * stat.f_frsize,
            capacity_bytes: stat.f_blocks * stat.f_frsize,
            used_bytes: stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize,
            inodes_free: stat.f_ffree,
            inodes: stat.f_files,
            inodes_used: stat.f_files.saturating_sub(stat.f_ffree),
        })
    }

    /// The same filesystem, with the usage of one container, pod or volume.
    pub(super) fn with_usage(self, DiskUsage { bytes, inodes }: DiskUsage) -> Self {
        Self {
            used_bytes: bytes,
            inodes_used: inodes,
            ..self
        }
    }

    pub(super) fn usage(&self) -> DiskUsage {
        DiskUsage {
            bytes: self.used_bytes,
            inodes: self.inodes_used,
        }
    }

    /// The usage that the runtime reports, with the capacity of the filesystem that it names.
    pub(super) fn from_cri(usage: &cri::FilesystemUsage) -> Option<Self> {
        let filesystem = Self::statfs(Path::new(&usage.fs_id.as_ref()?.mountpoint))?;
        Some(filesystem.with_usage(DiskUsage::from_cri(usage)))
    }
}

impl DiskUsage {
    pub(super) fn from_cri(usage: &cri::FilesystemUsage) -> Self {
        let number = |value: Option<cri::UInt64Value>| value.map_or(0, |value| value.value);
        Self {
            bytes: number(usage.used_bytes),
            inodes: number(usage.inodes_used),
        }
    }

    pub(super) fn of_file(path: &Path) -> Self {
        fs::symlink_metadata(path).map_or_else(
            |_| Self::default(),
            |file| Self {
                bytes: file.blocks() * STAT_BLOCK_BYTES,
                inodes: 1,
            },
        )
    }

    /// The total of a directory's entries, without descending into subdirectories.
    pub(super) fn of_files_in(directory: &Path) -> Self {
        fs::read_dir(directory)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| Self::of_file(&entry.path()))
            .sum()
    }
}

impl Sum for DiskUsage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bytes: sum.bytes + part.bytes,
            inodes: sum.inodes + part.inodes,
        })
    }
}
