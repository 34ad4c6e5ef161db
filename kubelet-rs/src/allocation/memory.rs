//! The memory manager's accounts of each NUMA node, and its choice of nodes for a container.
//!
//! The kernel takes a container's memory from any of its nodes. So that the accounts hold, containers whose nodes
//! overlap must have exactly the same nodes: a group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::hints::{Affinity, Hints};
use super::numa_set::NumaSet;
use super::state::MemoryBlock;
use super::topology::{MEMORY, MemoryAmounts, Topology};
use crate::config::ReservedMemory;

/// By NUMA node. This is also the `machineState` of the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct MemoryAccounts(pub(super) BTreeMap<u16, NodeAccount>);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(super) struct NodeAccount {
    #[serde(rename = "numberOfAssignments")]
    pub(super) blocks: usize,
    #[serde(rename = "memoryMap")]
    pub(super) tables: BTreeMap<String, MemoryTable>,
    /// Only the node itself, while it has no blocks.
    #[serde(rename = "cells")]
    pub(super) group: NumaSet,
}

/// The bytes of one resource on one node.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct MemoryTable {
    pub(super) total: u64,
    pub(super) system_reserved: u64,
    pub(super) allocatable: u64,
    /// What containers have.
    pub(super) reserved: u64,
    pub(super) free: u64,
}

/// The messages are upstream's.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum MemoryError {
    #[error(
        "failed to get the default NUMA affinity, no NUMA nodes with enough memory is available"
    )]
    NoNodes,
    #[error("failed to find the default preferred hint")]
    NoPreferredNodes,
    #[error("failed to find NUMA nodes to extend the current topology hint")]
    NoExtension,
    #[error("failed to find the extended preferred hint")]
    NoPreferredExtension,
    #[error("preferred hint violates NUMA node allocation")]
    OverlapsGroup,
}

/// The memory of a pod's init containers that later containers have not yet reused, by group and resource.
pub(super) type Reusable = BTreeMap<NumaSet, MemoryAmounts>;

impl MemoryAccounts {
    /// The accounts of a machine with no pods.
    pub(super) fn new(topology: &Topology, reserved: &ReservedMemory) -> Self {
        let accounts = topology.nodes.iter().map(|(&id, node)| {
            let huge_pages = node.total.iter().filter(|(name, _)| *name != MEMORY);
            let huge_page_bytes: u64 = huge_pages.map(|(_, bytes)| bytes).sum();
            let tables = node.total.iter().map(|(resource, &total)| {
                let system_reserved = reserved.0.get(&(id, resource.clone()));
                let system_reserved = system_reserved.copied().unwrap_or(0);
                let set_aside = if resource == MEMORY {
                    huge_page_bytes
                } else {
                    0
                };
                let allocatable = total.saturating_sub(system_reserved + set_aside);
                let table = MemoryTable {
                    total,
                    system_reserved,
                    allocatable,
                    reserved: 0,
                    free: allocatable,
                };
                (resource.clone(), table)
            });
            let account = NodeAccount {
                blocks: 0,
                tables: tables.collect(),
                group: NumaSet::of(id),
            };
            (id, account)
        });
        Self(accounts.collect())
    }

    /// Takes the bytes from the group's nodes, the lowest first.
    pub(super) fn charge(&mut self, group: NumaSet, resource: &str, mut bytes: u64) {
        for (_, account) in self.0.iter_mut().filter(|(id, _)| group.contains(**id)) {
            account.blocks += 1;
            account.group = group;
            if let Some(table) = account.tables.get_mut(resource) {
                let taken = bytes.min(table.free);
                table.free -= taken;
                table.reserved += taken;
                bytes -= taken;
            }
        }
    }

    fn sum(&self, nodes: NumaSet, resource: &str, field: fn(&MemoryTable) -> u64) -> u64 {
        let tables = nodes
            .nodes()
            .filter_map(|id| self.0.get(&id)?.tables.get(resource));
        tables.map(field).sum()
    }

    pub(super) fn free(&self, nodes: NumaSet, resource: &str) -> u64 {
        self.sum(nodes, resource, |table| table.free)
    }

    /// Whether all the nodes exist, and are either unused or already this very group.
    fn can_group(&self, nodes: NumaSet) -> bool {
        nodes.nodes().all(|id| {
            let account = self.0.get(&id);
            account.is_some_and(|account| account.blocks == 0 || account.group == nodes)
        })
    }

    pub(super) fn has_room_for(&self, block: &MemoryBlock) -> bool {
        let has_resource = |id| self.0[&id].tables.contains_key(&block.resource);
        !block.nodes.is_empty()
            && self.can_group(block.nodes)
            && block.nodes.nodes().all(has_resource)
            && self.free(block.nodes, &block.resource) >= block.size
    }

    pub(super) fn hints<'a>(
        &'a self,
        request: &'a MemoryAmounts,
        reusable: &'a Reusable,
    ) -> Hints<'a> {
        let could_fit = move |nodes| {
            let allocatable = |resource| self.sum(nodes, resource, |table| table.allocatable);
            let mut amounts = request.iter();
            amounts.all(|(resource, bytes)| allocatable(resource) >= *bytes)
        };
        let fits = move |nodes| {
            self.can_group(nodes)
                && request.iter().all(|(resource, bytes)| {
                    let own = reusable.get(&nodes).and_then(|own| own.get(resource));
                    self.free(nodes, resource) + own.unwrap_or(&0) >= *bytes
                })
        };
        // Some machines have dozens of nodes with no memory, and each would double the sets to try.
        let has_memory = |account: &NodeAccount| account.tables.values().any(|one| one.total > 0);
        let nodes = self.0.iter().filter(|(_, account)| has_memory(account));
        Hints::new(nodes.map(|(id, _)| *id).collect(), could_fit, fits)
    }

    /// The nodes of the affinity, or else the smallest group that includes them and has room.
    pub(super) fn choose(
        &self,
        request: &MemoryAmounts,
        reusable: &Reusable,
        affinity: Affinity,
    ) -> Result<NumaSet, MemoryError> {
        if let Some(nodes) = affinity.nodes
            && (request.iter()).all(|(resource, bytes)| self.free(nodes, resource) >= *bytes)
        {
            if self.can_group(nodes) {
                return Ok(nodes);
            }
            // Upstream gives out a single node of a group, which spoils its accounts. Here the search finds the group.
            if nodes.len() > 1 {
                return Err(MemoryError::OverlapsGroup);
            }
        }
        let (none_fits, none_preferred) = match affinity.nodes {
            None => (MemoryError::NoNodes, MemoryError::NoPreferredNodes),
            Some(_) => (MemoryError::NoExtension, MemoryError::NoPreferredExtension),
        };
        let hints = self.hints(request, reusable);
        let wanted = affinity.nodes.unwrap_or_default();
        let best = (hints.preferred_size..=hints.nodes.len()).find_map(|size| {
            let sets = hints.nodes.subsets_of_size(size);
            sets.filter(|set| wanted.is_subset(*set) && (hints.fits)(*set))
                .min()
        });
        match best {
            None => Err(none_fits),
            Some(nodes) if affinity.is_preferred && nodes.len() > hints.preferred_size => {
                Err(none_preferred)
            }
            Some(nodes) => Ok(nodes),
        }
    }
}
