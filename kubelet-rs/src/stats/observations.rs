//! The node-level values that eviction signals are based on. They are cheap to read, so that eviction can poll them.

use std::collections::HashMap;
use std::path::Path;

use super::cgroup_reader::MetricSet;
use super::kernel_file::KernelFile;
use super::sample::SystemContainer;
use super::summary::FsStats;
use super::{Shared, StatsProvider, rlimit};
use crate::ids::ContainerId;
use crate::runtime::cri;
use crate::volumes::are_on_same_file_system;

/// How much of a resource is available, as upstream's `signalObservation`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Observation {
    pub(crate) available: i64,
    pub(crate) capacity: i64,
}

pub(crate) struct MemoryObservations {
    pub(crate) node: Option<Observation>,
    /// Of the cgroup that holds all pods.
    pub(crate) allocatable: Option<Observation>,
}

#[derive(Clone, Copy)]
pub(crate) struct Filesystems {
    /// Holds the kubelet's root directory.
    pub(crate) node_fs: Option<FsStats>,
    pub(crate) image_fs: Option<FsStats>,
    /// Holds containers' writable layers.
    pub(crate) container_fs: Option<FsStats>,
    pub(crate) layout: DiskLayout,
}

/// Which of the three are the same filesystem.
#[derive(Clone, Copy)]
pub(crate) struct DiskLayout {
    pub(crate) images_on_node_fs: bool,
    pub(crate) layers_on_node_fs: bool,
    pub(crate) layers_on_image_fs: bool,
}

impl DiskLayout {
    /// As upstream's `HasDedicatedImageFs`, which also counts a filesystem of the layers alone.
    pub(crate) fn has_dedicated_image_fs(self) -> bool {
        !(self.images_on_node_fs && self.layers_on_node_fs)
    }
}

impl Observation {
    fn new(available: u64, capacity: u64) -> Self {
        Self {
            available: i64::try_from(available).unwrap_or(i64::MAX),
            capacity: i64::try_from(capacity).unwrap_or(i64::MAX),
        }
    }

    pub(crate) fn of_bytes(fs: FsStats) -> Self {
        Self::new(fs.available_bytes, fs.capacity_bytes)
    }

    pub(crate) fn of_inodes(fs: FsStats) -> Self {
        Self::new(fs.inodes_free, fs.inodes)
    }
}

impl StatsProvider {
    /// Reads inline, because the blocking pool cannot start a thread on a node that is out of PIDs, and cgroupfs never
    /// waits for a disk.
    pub(crate) fn observe_memory(&self, machine_bytes: i64) -> MemoryObservations {
        let observe = |cgroup| self.0.observe_cgroup_memory(cgroup, machine_bytes);
        let node_bytes = machine_bytes.saturating_sub_unsigned(self.0.unavailable_memory);
        MemoryObservations {
            node: self.0.observe_cgroup_memory("/", node_bytes.max(0)),
            allocatable: self.0.pods_cgroup().and_then(observe),
        }
    }

    /// Reads `/proc` inline, for the same reason as [`Self::observe_memory`].
    pub(crate) fn observe_pids(&self) -> Option<Observation> {
        let pids = rlimit::read()?;
        Some(Observation::new(
            pids.maxpid.saturating_sub(pids.curproc),
            pids.maxpid,
        ))
    }

    /// How many processes the kernel has killed for want of memory. Reads `/proc` inline.
    pub(crate) fn oom_kills_on_machine(&self) -> u64 {
        KernelFile::read("/proc/vmstat").get("oom_kill")
    }

    /// The same for each running container that has a cgroup.
    pub(crate) async fn oom_kills_by_container(&self) -> HashMap<ContainerId, u64> {
        self.with_shared(|shared| {
            let pods = shared.sample(MetricSet::Usage).pods.into_iter();
            let containers = pods.flat_map(|pod| pod.containers);
            containers
                .map(|one| {
                    (
                        one.instance.id.clone(),
                        shared.cgroups.oom_kills(&one.cgroup.path),
                    )
                })
                .collect()
        })
        .await
    }

    pub(crate) async fn filesystems(&self) -> Filesystems {
        let image_fs_info = self.image_fs_info().await;
        self.with_shared(move |shared| {
            let root_dir = shared.config.root_dir.as_path();
            let image_fs = image_fs_info.image_filesystems.first();
            // A runtime that keeps the layers with the images need not name their filesystem.
            let container_fs = image_fs_info.container_filesystems.first().or(image_fs);
            Filesystems {
                node_fs: FsStats::statfs(root_dir),
                image_fs: image_fs.and_then(FsStats::from_cri),
                container_fs: container_fs.and_then(FsStats::from_cri),
                layout: DiskLayout {
                    images_on_node_fs: are_together(mount_point(image_fs), Some(root_dir)),
                    layers_on_node_fs: are_together(mount_point(container_fs), Some(root_dir)),
                    layers_on_image_fs: are_together(
                        mount_point(container_fs),
                        mount_point(image_fs),
                    ),
                },
            }
        })
        .await
    }
}

fn mount_point(usage: Option<&cri::FilesystemUsage>) -> Option<&Path> {
    Some(Path::new(&usage?.fs_id.as_ref()?.mountpoint))
}

/// What cannot be told apart counts as one filesystem.
fn are_together(one: Option<&Path>, other: Option<&Path>) -> bool {
    one.zip(other).is_none_or(|(one, other)| {
        one == other || are_on_same_file_system(one, other).unwrap_or(true)
    })
}

impl Shared {
    pub(super) fn pods_cgroup(&self) -> Option<&str> {
        self.system_cgroups
            .iter()
            .find(|(container, _)| *container == SystemContainer::Pods)
            .map(|(_, path)| path.as_str())
    }

    fn observe_cgroup_memory(&self, cgroup: &str, machine_bytes: i64) -> Option<Observation> {
        let memory = self.cgroups.read(cgroup, MetricSet::Usage)?.memory;
        let capacity = memory
            .limit
            .unwrap_or(u64::MAX)
            .min(machine_bytes.unsigned_abs());
        Some(Observation::new(
            capacity.saturating_sub(memory.working_set()),
            capacity,
        ))
    }
}
