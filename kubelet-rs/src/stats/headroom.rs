//! How much of the node is left, read cheaply enough for eviction to ask often.

use super::cgroup::Extent;
use super::{FsStats, Stats, summarize};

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

    /// The one that holds the kubelet's folder, and the one that holds images.
    pub(crate) async fn file_systems(&self) -> (Option<FsStats>, Option<FsStats>) {
        let images = self.image_file_systems().await;
        self.blocking(move |sources| {
            let images = images.image_filesystems.first();
            (
                FsStats::of(&sources.config.root_dir),
                images.and_then(FsStats::reported),
            )
        })
        .await
    }
}
