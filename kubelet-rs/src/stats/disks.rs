//! The node's own filesystems, with the I/O of their disks. Everything here blocks.

use std::path::Path;
use std::time::Duration;

use component::mountinfo::{self, MountInfo};
use itertools::Itertools;

use super::kernel_file::KernelFile;
use super::summary::FsStats;

pub(super) struct Disk {
    /// A block device's path, or else the mount point.
    pub(super) device: String,
    pub(super) fs: FsStats,
    pub(super) io: DiskStats,
}

/// A line of `/proc/diskstats`. All are zero for a filesystem with no disk.
#[derive(Debug, Default, PartialEq)]
pub(super) struct DiskStats {
    pub(super) reads: Direction,
    pub(super) writes: Direction,
    pub(super) in_progress: u64,
    pub(super) busy: Duration,
    pub(super) weighted: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Direction {
    pub(super) completed: u64,
    pub(super) merged: u64,
    pub(super) sectors: u64,
    pub(super) time: Duration,
}

/// Leaves out what is mounted below `kubelet_dir`, and network filesystems, since either may hang.
pub(super) fn read(kubelet_dir: &Path) -> Vec<Disk> {
    let diskstats = KernelFile::read("/proc/diskstats");
    let is_volume = |mount: &MountInfo| {
        mount.mount_point.starts_with(kubelet_dir) && mount.mount_point != kubelet_dir
    };
    let mounts = mountinfo::read().unwrap_or_default().into_iter();
    let local = mounts.filter(|mount| !is_volume(mount));
    let named = local.filter_map(|mount| Some((device_name(&mount)?, mount)));
    let disk = |(device, mount): (String, MountInfo)| {
        let io = diskstats
            .lines()
            .find_map(|line| parse(line, &mount.device));
        Some(Disk {
            device,
            fs: FsStats::statfs(&mount.mount_point)?,
            io: io.unwrap_or_default(),
        })
    };
    let distinct = named.unique_by(|(device, _)| device.clone());
    distinct.filter_map(disk).collect()
}

fn device_name(mount: &MountInfo) -> Option<String> {
    let point = mount.mount_point.to_string_lossy();
    match mount.fs_type.as_str() {
        _ if mount.source.starts_with("/dev/") => Some(mount.source.clone()),
        "zfs" => Some(mount.source.clone()),
        "overlay" if point == "/" => Some(mount.source.clone()),
        // The others are those of sandboxes and of units, which come and go.
        "tmpfs" if ["/dev/shm", "/run", "/tmp"].contains(&&*point) => Some(point.into_owned()),
        _ => None,
    }
}

/// `None` unless the line is that of the device `MAJOR:MINOR`.
fn parse(line: &str, device: &str) -> Option<DiskStats> {
    let mut words = line.split_whitespace();
    if (words.next()?, words.next()?) != device.split_once(':')? {
        return None;
    }
    let mut numbers = words.skip(1).map_while(|word| word.parse().ok());
    let mut direction = || {
        Some(Direction {
            completed: numbers.next()?,
            merged: numbers.next()?,
            sectors: numbers.next()?,
            time: Duration::from_millis(numbers.next()?),
        })
    };
    Some(DiskStats {
        reads: direction()?,
        writes: direction()?,
        in_progress: numbers.next()?,
        busy: Duration::from_millis(numbers.next()?),
        weighted: Duration::from_millis(numbers.next()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_diskstats_is_read_only_for_its_device() {
        let line = " 254   0 vda 1 2 3 4 5 6 7 8 9 10 11 0 0";
        assert_eq!(parse(line, "254:1"), None);
        let stats = parse(line, "254:0").unwrap();
        assert_eq!((stats.reads.sectors, stats.writes.completed), (3, 5));
        assert_eq!(stats.weighted, Duration::from_millis(11));
    }
}
