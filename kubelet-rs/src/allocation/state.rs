//! Which CPUs and memory each container has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::numa_set::NumaSet;
use super::topology::Cpus;
use crate::ids::PodUid;

/// Only pods and containers that hold something have an entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Allocations(pub(super) BTreeMap<PodUid, PodAllocation>);

/// By container name.
pub(super) type PodAllocation = BTreeMap<String, ContainerAllocation>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ContainerAllocation {
    /// Its exclusive CPUs. Without any, it runs in the shared pool.
    pub(crate) cpus: Cpus,
    pub(crate) memory: Vec<MemoryBlock>,
}

/// An amount of memory or huge pages on a group of NUMA nodes. This is also its form in the checkpoint.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct MemoryBlock {
    #[serde(rename = "numaAffinity")]
    pub(crate) nodes: NumaSet,
    #[serde(rename = "type")]
    pub(crate) resource: String,
    /// In bytes. An init container's block has only what no later container reuses.
    pub(crate) size: u64,
}

impl ContainerAllocation {
    pub(super) fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.memory.is_empty()
    }

    pub(crate) fn memory_nodes(&self) -> NumaSet {
        let blocks = self.memory.iter();
        blocks.flat_map(|block| block.nodes.nodes()).collect()
    }
}

impl Allocations {
    pub(super) fn containers(&self) -> impl Iterator<Item = &ContainerAllocation> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub(super) fn container(&self, uid: &PodUid, name: &str) -> Option<&ContainerAllocation> {
        self.0.get(uid)?.get(name)
    }

    pub(super) fn exclusive_cpus(&self) -> Cpus {
        let sets = self.containers().map(|container| &container.cpus);
        sets.flatten().copied().collect()
    }

    /// Returns whether anything has changed.
    pub(super) fn set(&mut self, uid: &PodUid, mut pod: PodAllocation) -> bool {
        pod.retain(|_, container| !container.is_empty());
        if pod.is_empty() {
            return self.0.remove(uid).is_some();
        }
        self.0.insert(uid.clone(), pod.clone()) != Some(pod)
    }
}
