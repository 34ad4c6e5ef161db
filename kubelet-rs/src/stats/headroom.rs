//! How much of the node is left, read cheaply enough for eviction to ask often.

use std::path::Path;

use super::cgroup::Extent;
use super::{FsStats, Stats, summarize};
use crate::volumes::share_a_file_system;

#[derive(Clone, Copy)]
pub(crate) struct Disks {
    /// It holds the kubelet's folder.
    pub(crate) node: Option<FsStats>,
    /// It holds the images, and containers' writable layers.
    pub(crate) images: Option<FsStats>,
    pub(crate) are_one: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Headroom {
    pub(crate) available: i64,
    pub(crate) capacity: i64,
}

impl Headroom {
    fn new(available: u64, capacity: u64) -> Self {
        let [available, capacity] =
            [available, capacity].map(|amount| i64::try_from(amount).unwrap_or(i64::MAX));
        Self {
            available,
            capacity,
        }
    }

    pub(crate) fn of_bytes(disk: FsStats) -> Self {
        Self::new(disk.available_bytes, disk.capacity_bytes)
    }

    pub(crate) fn of_inodes(disk: FsStats) -> Self {
        Self::new(disk.inodes_free, disk.inodes)
    }

    pub(crate) fn of_process_ids() -> Option<Self> {
        summarize::process_ids()
            .map(|ids| Self::new(ids.maxpid.saturating_sub(ids.curproc), ids.maxpid))
    }
}

impl Stats {
    /// That of the node, and that of all pods together.
    pub(crate) fn memory_headroom(
        &self,
        machine_bytes: i64,
    ) -> (Option<Headroom>, Option<Headroom>) {
        let of = |path: &str| {
            let memory = self.0.cgroups.read(path, Extent::Usage)?.memory;
            let capacity = memory
                .limit
                .unwrap_or(u64::MAX)
                .min(machine_bytes.unsigned_abs());
            Some(Headroom::new(
                capacity.saturating_sub(memory.working_set()),
                capacity,
            ))
        };
        let pods = self
            .0
            .system_cgroups
            .iter()
            .find(|(name, _)| *name == "pods");
        (of("/"), pods.and_then(|(_, path)| of(path)))
    }

    pub(crate) async fn disks(&self) -> Disks {
        let images = self.image_file_systems().await;
        self.blocking(move |sources| {
            let root_dir = &sources.config.root_dir;
            let images = images.image_filesystems.first();
            let images_dir = images
                .and_then(|usage| usage.fs_id.as_ref())
                .map(|id| Path::new(&id.mountpoint));
            Disks {
                node: FsStats::of(root_dir),
                images: images.and_then(FsStats::reported),
                are_one: images_dir.is_none_or(|images_dir| {
                    share_a_file_system(root_dir, images_dir).unwrap_or(true)
                }),
            }
        })
        .await
    }
}
