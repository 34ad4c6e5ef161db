//! Disk space and inodes.

use std::fs;
use std::iter::Sum;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use super::summary::whole_seconds;
use crate::runtime::cri;

/// A file system's size and free room, and how much of it something uses.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FsStats {
    #[serde(serialize_with = "whole_seconds")]
    pub(crate) time: Timestamp,
    pub(crate) available_bytes: u64,
    pub(crate) capacity_bytes: u64,
    pub(crate) used_bytes: u64,
    pub(crate) inodes_free: u64,
    pub(crate) inodes: u64,
    pub(crate) inodes_used: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
}

impl FsStats {
    /// The whole file system that holds `path`.
    pub(crate) fn of(path: &Path) -> Option<Self> {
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

    /// One user's part of this file system.
    pub(super) fn with(self, Usage { bytes, inodes }: Usage) -> Self {
        Self {
            used_bytes: bytes,
            inodes_used: inodes,
            ..self
        }
    }

    pub(super) fn usage(&self) -> Usage {
        Usage {
            bytes: self.used_bytes,
            inodes: self.inodes_used,
        }
    }

    /// What the runtime has measured, on the file system that it names.
    pub(super) fn reported(usage: &cri::FilesystemUsage) -> Option<Self> {
        let whole = Self::of(Path::new(&usage.fs_id.as_ref()?.mountpoint))?;
        Some(whole.with(Usage::of_layer(usage)))
    }
}

impl Usage {
    pub(super) fn of_layer(reported: &cri::FilesystemUsage) -> Self {
        let number = |value: Option<cri::UInt64Value>| value.map_or(0, |value| value.value);
        Self {
            bytes: number(reported.used_bytes),
            inodes: number(reported.inodes_used),
        }
    }

    pub(super) fn of_file(path: &Path) -> Self {
        fs::symlink_metadata(path).map_or_else(
            |_| Self::default(),
            |file| Self {
                bytes: file.blocks() * 512,
                inodes: 1,
            },
        )
    }

    /// The files right in a folder.
    pub(super) fn of_files_in(folder: &Path) -> Self {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| Self::of_file(&entry.path()))
            .sum()
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bytes: sum.bytes + part.bytes,
            inodes: sum.inodes + part.inodes,
        })
    }
}
