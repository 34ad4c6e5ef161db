//! The managers' settings, checked against the machine's topology.

use std::collections::BTreeSet;

use component::features::{Gate, Release};

use super::cpu_choice;
use super::memory::MemoryAccounts;
use super::numa_set::NumaSet;
use super::state::Allocations;
use super::topology::{Cpus, MEMORY, ReadError, Topology};
use crate::config::{
    Config, CpuManagerOptions, CpuManagerPolicy, InvalidManagerValue, MemoryManagerPolicy,
    TopologyOptions, TopologyPolicy, TopologyScope,
};
use crate::machine::{self, Machine};
use crate::quantity::{self, MILLICORES_PER_CORE};

pub(crate) struct Policy {
    /// Empty if all three policies are `none`.
    pub(super) topology: Topology,
    /// `None` unless the CPU manager is `static`.
    pub(super) cpu: Option<StaticCpuPolicy>,
    /// The accounts of the machine with no pods. `None` unless the memory manager is `Static`.
    pub(super) memory: Option<MemoryAccounts>,
    pub(super) alignment: TopologyPolicy,
    pub(super) scope: TopologyScope,
    pub(super) prefer_closest_nodes: bool,
    pub(super) release: Release,
}

pub(super) struct StaticCpuPolicy {
    pub(super) options: CpuManagerOptions,
    pub(super) reserved: Cpus,
    /// Whether exclusive CPUs come with no CFS quota.
    pub(super) lifts_quota: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Topology(#[from] ReadError),
    #[error("topologyManagerPolicyOptions: {0}")]
    TopologyOptions(#[from] InvalidManagerValue),
    #[error(
        "cpuManagerPolicy: static needs reservedSystemCPUs, or a cpu in systemReserved or kubeReserved"
    )]
    NoReservedCpus,
    #[error("cpuManagerPolicy: {reserved} CPUs are reserved, and only {online} are online")]
    TooManyReservedCpus { reserved: usize, online: usize },
    #[error("memoryManagerPolicy: Static needs some memory in reservedMemory")]
    NoReservedMemory,
    #[error("reservedMemory: this machine has no NUMA node {node} with that much {resource}")]
    ReservedMemoryMissing { node: u16, resource: String },
    #[error(
        "reservedMemory: its {resource} adds up to {given}, and must equal the {expected} of systemReserved, \
         kubeReserved and evictionHard together"
    )]
    ReservedMemorySum {
        resource: String,
        given: String,
        expected: String,
    },
    #[error(
        "topologyManagerPolicy: this machine has {nodes} NUMA nodes, and max-allowable-numa-nodes is {max}"
    )]
    TooManyNodes { nodes: usize, max: usize },
    #[error("this machine has a NUMA node {0}, and the managers take only 0 to 63")]
    NodeId(u16),
}

impl Policy {
    /// Blocks. It reads nothing if all three policies are `none`.
    pub(crate) fn load(config: &Config, machine: &Machine) -> Result<Self, Error> {
        let is_off = config.cpu_manager_policy == CpuManagerPolicy::None
            && config.memory_manager_policy == MemoryManagerPolicy::None
            && config.topology_manager_policy == TopologyPolicy::None;
        let topology = if is_off {
            Topology::default()
        } else {
            Topology::read(&machine.system_devices_dir)?
        };
        Self::new(config, topology, machine.memory())
    }

    pub(super) fn new(config: &Config, topology: Topology, memory: i64) -> Result<Self, Error> {
        if let Some(id) = topology.nodes.keys().find(|id| **id >= NumaSet::ID_LIMIT) {
            return Err(Error::NodeId(*id));
        }
        let nodes = topology.nodes.len();
        let options = match config.topology_manager_policy {
            TopologyPolicy::None => TopologyOptions::default(),
            _ => config.topology_manager_policy_options.clone().try_into()?,
        };
        let max = options.max_numa_nodes;
        if config.topology_manager_policy != TopologyPolicy::None && nodes > max {
            return Err(Error::TooManyNodes { nodes, max });
        }
        Ok(Self {
            cpu: match config.cpu_manager_policy {
                CpuManagerPolicy::None => None,
                CpuManagerPolicy::Static => Some(static_cpu_policy(config, &topology)?),
            },
            memory: match config.memory_manager_policy {
                MemoryManagerPolicy::None => None,
                MemoryManagerPolicy::Static => Some(empty_accounts(config, &topology, memory)?),
            },
            alignment: config.topology_manager_policy,
            scope: config.topology_manager_scope,
            prefer_closest_nodes: options.prefer_closest_nodes,
            release: config.features.release,
            topology,
        })
    }

    /// Whether any container may get CPUs or memory of its own.
    pub(super) fn pins(&self) -> bool {
        self.cpu.is_some() || self.memory.is_some()
    }

    /// The CPUs that may be given out.
    pub(super) fn allocatable_cpus(&self) -> Cpus {
        let allocatable = |cpu: &StaticCpuPolicy| &self.topology.all_cpus() - &cpu.reserved;
        self.cpu.as_ref().map(allocatable).unwrap_or_default()
    }

    /// Where the containers without exclusive CPUs run. Empty without the `static` policy.
    pub(super) fn shared_pool(&self, allocations: &Allocations) -> Cpus {
        let usable = match &self.cpu {
            Some(cpu) if !cpu.options.strict_reservation => self.topology.all_cpus(),
            _ => self.allocatable_cpus(),
        };
        &usable - &allocations.exclusive_cpus()
    }

    pub(super) fn memory_accounts(&self, allocations: &Allocations) -> MemoryAccounts {
        let mut accounts = self.memory.clone().unwrap_or_default();
        for block in allocations.containers().flat_map(|one| &one.memory) {
            accounts.charge(block.nodes, &block.resource, block.size);
        }
        accounts
    }
}

fn static_cpu_policy(config: &Config, topology: &Topology) -> Result<StaticCpuPolicy, Error> {
    let options = config.cpu_manager_policy_options;
    let millicores = machine::reserved(config, "cpu").unsigned_abs();
    let count = millicores.div_ceil(MILLICORES_PER_CORE.unsigned_abs()) as usize;
    if count == 0 {
        return Err(Error::NoReservedCpus);
    }
    let reserved = match &config.reserved_system_cpus {
        Some(cpus) => Some(cpus.0.clone()),
        None => cpu_choice::choose(topology, options, &topology.all_cpus(), count),
    };
    Ok(StaticCpuPolicy {
        options,
        reserved: reserved.ok_or(Error::TooManyReservedCpus {
            reserved: count,
            online: topology.cpus.len(),
        })?,
        lifts_quota: (config.features).enabled(Gate::DisableCPUQuotaWithExclusiveCPUs),
    })
}

/// What is kept back on the NUMA nodes must add up to what is kept back from the Node's allocatable resources.
fn empty_accounts(
    config: &Config,
    topology: &Topology,
    capacity: i64,
) -> Result<MemoryAccounts, Error> {
    let reserved = &config.reserved_memory.0;
    for ((node, resource), bytes) in reserved {
        let total = (topology.nodes.get(node)).and_then(|node| node.total.get(resource));
        if total.is_none_or(|total| total < bytes) {
            return Err(Error::ReservedMemoryMissing {
                node: *node,
                resource: resource.clone(),
            });
        }
    }
    let resources: BTreeSet<_> = reserved.keys().map(|(_, resource)| resource).collect();
    if !resources.iter().any(|resource| *resource == MEMORY) {
        return Err(Error::NoReservedMemory);
    }
    for resource in resources {
        let amounts = reserved.iter().filter(|((_, name), _)| name == resource);
        let given = amounts.map(|(_, bytes)| bytes.cast_signed()).sum();
        let threshold = (config.eviction_hard.get("memory.available"))
            .filter(|_| resource == MEMORY && !config.allocatable_ignores_eviction)
            .map_or(0, |text| machine::eviction_threshold(text, capacity));
        let expected = machine::reserved(config, resource) + threshold;
        if given != expected {
            return Err(Error::ReservedMemorySum {
                resource: resource.clone(),
                given: quantity::from_amount(MEMORY, given).0,
                expected: quantity::from_amount(MEMORY, expected).0,
            });
        }
    }
    Ok(MemoryAccounts::new(topology, &config.reserved_memory))
}
