//! The system-reserved and kube-reserved cgroups that `enforceNodeAllocatable` limits.

use std::path::PathBuf;

use super::cgroupfs::Cgroupfs;
use super::limits::CgroupLimits;
use super::name::CgroupName;
use crate::config::{CgroupDriver, Config, NodeAllocatableEnforcement, ReservedCgroup};
use crate::machine::Machine;
use crate::machine::memory_qos::MemoryQos;

pub(super) enum Target {
    /// systemd creates it if need be.
    Slice(CgroupName),
    /// The path of one that the operator creates.
    Existing(String),
}

pub(super) fn enforced(
    config: &Config,
    machine: &Machine,
    driver: CgroupDriver,
) -> Vec<(Target, CgroupLimits)> {
    let memory_qos = MemoryQos::new(config, machine);
    let of_entry = |entry: &NodeAllocatableEnforcement| {
        let NodeAllocatableEnforcement::Reserved {
            cgroup,
            is_compressible_only,
        } = *entry
        else {
            return None;
        };
        let (reserved, path) = match cgroup {
            ReservedCgroup::System => (&config.system_reserved, &config.system_reserved_cgroup),
            ReservedCgroup::Kube => (&config.kube_reserved, &config.kube_reserved_cgroup),
        };
        let path = path.clone()?;
        let slice = CgroupName::of_slice(&path).filter(|_| driver == CgroupDriver::Systemd);
        Some((
            slice.map_or(Target::Existing(path), Target::Slice),
            CgroupLimits::of_reserved(reserved, is_compressible_only, memory_qos),
        ))
    };
    let entries = config.enforce_node_allocatable.iter();
    entries.filter_map(of_entry).collect()
}

/// The files of those cgroups that a start would have to write, and that do not exist. Blocks.
pub(crate) fn missing_reserved_cgroups(
    config: &Config,
    machine: &Machine,
    driver: CgroupDriver,
) -> Vec<PathBuf> {
    let cgroupfs = Cgroupfs::new(machine);
    let first_missing = |(target, limits)| match target {
        Target::Slice(_) => None,
        Target::Existing(path) => {
            let files = cgroupfs.limit_files(&path, &limits).into_iter();
            files.map(|(file, _)| file).find(|file| !file.exists())
        }
    };
    let cgroups = enforced(config, machine, driver).into_iter();
    cgroups.filter_map(first_missing).collect()
}
