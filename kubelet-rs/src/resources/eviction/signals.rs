//! Eviction signals, with the resource and the node condition of each.

use std::collections::BTreeMap;

use crate::stats::Observation;

/// In the order in which their thresholds are acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Signal {
    MemoryAvailable,
    /// The memory left in the cgroup of all pods. It inherits the hard threshold of `memory.available`.
    AllocatableMemoryAvailable,
    NodeFsAvailable,
    NodeFsInodesFree,
    ImageFsAvailable,
    ImageFsInodesFree,
    /// These two are observed only if writable layers have a filesystem to themselves.
    ContainerFsAvailable,
    ContainerFsInodesFree,
    PidAvailable,
}

/// The resource that an eviction reclaims.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Resource {
    Memory,
    EphemeralStorage,
    Inodes,
    Pids,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PressureCondition {
    Memory,
    Disk,
    Pid,
}

pub(super) type Observations = BTreeMap<Signal, Observation>;

impl Signal {
    pub(super) const ALL: [Self; 9] = [
        Self::MemoryAvailable,
        Self::AllocatableMemoryAvailable,
        Self::NodeFsAvailable,
        Self::NodeFsInodesFree,
        Self::ImageFsAvailable,
        Self::ImageFsInodesFree,
        Self::ContainerFsAvailable,
        Self::ContainerFsInodesFree,
        Self::PidAvailable,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::MemoryAvailable => "memory.available",
            Self::AllocatableMemoryAvailable => "allocatableMemory.available",
            Self::NodeFsAvailable => "nodefs.available",
            Self::NodeFsInodesFree => "nodefs.inodesFree",
            Self::ImageFsAvailable => "imagefs.available",
            Self::ImageFsInodesFree => "imagefs.inodesFree",
            Self::ContainerFsAvailable => "containerfs.available",
            Self::ContainerFsInodesFree => "containerfs.inodesFree",
            Self::PidAvailable => "pid.available",
        }
    }

    pub(super) fn resource(self) -> Resource {
        match self {
            Self::MemoryAvailable | Self::AllocatableMemoryAvailable => Resource::Memory,
            Self::NodeFsAvailable | Self::ImageFsAvailable | Self::ContainerFsAvailable => {
                Resource::EphemeralStorage
            }
            Self::NodeFsInodesFree | Self::ImageFsInodesFree | Self::ContainerFsInodesFree => {
                Resource::Inodes
            }
            Self::PidAvailable => Resource::Pids,
        }
    }

    pub(super) fn condition(self) -> PressureCondition {
        match self.resource() {
            Resource::Memory => PressureCondition::Memory,
            Resource::EphemeralStorage | Resource::Inodes => PressureCondition::Disk,
            Resource::Pids => PressureCondition::Pid,
        }
    }

    /// The name under which the signal's thresholds are configured. As in upstream's `UpdateContainerFsThresholds`,
    /// the container filesystem has those of the node's, and any of its own are ignored.
    pub(super) fn threshold_name(self) -> &'static str {
        match self {
            Self::ContainerFsAvailable => Self::NodeFsAvailable.name(),
            Self::ContainerFsInodesFree => Self::NodeFsInodesFree.name(),
            _ => self.name(),
        }
    }
}

impl Resource {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::EphemeralStorage => "ephemeral-storage",
            Self::Inodes => "inodes",
            Self::Pids => "pids",
        }
    }
}

/// Leaves out the signals that could not be observed, and those without a capacity, such as the inodes of a
/// filesystem that allocates them on demand.
pub(super) fn observations(
    observed: impl IntoIterator<Item = (Signal, Option<Observation>)>,
) -> Observations {
    observed
        .into_iter()
        .filter_map(|(signal, observation)| Some((signal, observation?)))
        .filter(|(_, observation)| observation.capacity > 0)
        .collect()
}
