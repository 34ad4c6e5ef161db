//! Chooses a pod's CPUs, memory and devices together. This is a pure function of the topology and of what is taken.

use std::collections::{BTreeMap, BTreeSet};

use component::features::Release;
use itertools::Itertools;

use super::cpu_choice;
use super::device_pool::{self, DevicePools, DeviceReservation};
use super::hints::{self, Affinity, Hints};
use super::memory::{self, MemoryAccounts};
use super::numa_set::NumaSet;
use super::policy::{Policy, StaticCpuPolicy};
use super::refusal::{Cause, Refusal};
use super::request::{self, ContainerRequest, Needs};
use super::state::{Allocations, MemoryBlock, PodAllocation};
use super::topology::{Cpus, MEMORY};
use crate::config::{TopologyPolicy, TopologyScope};
use crate::ids::PodUid;
use crate::quantity;

#[derive(Debug, Default)]
pub(super) struct Placement {
    pub(super) containers: PodAllocation,
    pub(super) devices: Vec<DeviceReservation>,
}

/// What the pod already has in `taken` stays where it is, and the rest is placed beside it.
pub(super) fn place(
    policy: &Policy,
    taken: &Allocations,
    pools: DevicePools,
    uid: &PodUid,
    containers: &[ContainerRequest],
) -> Result<Placement, Refusal> {
    let lasting = containers.iter().filter(|one| !one.runs_to_completion);
    let held = lasting.filter_map(|container| taken.container(uid, &container.name));
    let mut placer = Placer {
        kept_cpus: held.flat_map(|held| &held.cpus).copied().collect(),
        policy,
        free_cpus: &policy.allocatable_cpus() - &taken.exclusive_cpus(),
        accounts: policy.memory_accounts(taken),
        pools,
        reusable_cpus: Cpus::new(),
        reusable_memory: memory::Reusable::new(),
        reusable_devices: BTreeMap::new(),
        placement: Placement {
            containers: taken.0.get(uid).cloned().unwrap_or_default(),
            devices: Vec::new(),
        },
    };
    let mut pod_affinity = None;
    if policy.scope == TopologyScope::Pod {
        let needs = request::peak(containers);
        let affinity = placer.affinity(&needs, containers);
        pod_affinity = Some(affinity.map_err(|cause| placer.refuse(cause, "The pod", &needs))?);
    }
    for (index, container) in containers.iter().enumerate() {
        let affinity = match pod_affinity {
            Some(affinity) => Ok(affinity),
            None => placer.affinity(&container.needs, &containers[index..=index]),
        };
        let chosen = affinity.and_then(|affinity| placer.choose(container, affinity));
        let subject = format!("The container {}", container.name);
        let chosen = chosen.map_err(|cause| placer.refuse(cause, &subject, &container.needs))?;
        placer.commit(container, &containers[..index], chosen);
    }
    Ok(placer.placement)
}

/// The machine as the pod's next container finds it.
struct Placer<'a> {
    policy: &'a Policy,
    free_cpus: Cpus,
    accounts: MemoryAccounts,
    pools: DevicePools,
    /// What the pod's sidecars and regular containers had already, which no other container may reuse.
    kept_cpus: Cpus,
    reusable_cpus: Cpus,
    reusable_memory: memory::Reusable,
    reusable_devices: BTreeMap<String, BTreeSet<String>>,
    placement: Placement,
}

/// One container's share.
struct Choice {
    cpus: Cpus,
    /// `None` if it needs no memory, or already has it.
    memory_nodes: Option<NumaSet>,
    devices: Vec<DeviceReservation>,
    /// The pools without those devices.
    pools: DevicePools,
}

impl Placer<'_> {
    fn affinity(&self, needs: &Needs, containers: &[ContainerRequest]) -> Result<Affinity, Cause> {
        let policy = self.policy;
        if policy.alignment == TopologyPolicy::None {
            return Ok(Affinity::default());
        }
        let held = (containers.iter())
            .filter_map(|container| self.placement.containers.get(&container.name))
            .map(|held| policy.topology.nodes_of(&held.cpus) | held.memory_nodes())
            .chain(containers.iter().filter_map(|one| one.device_nodes))
            .reduce(|all, nodes| all | nodes);
        if held.is_some() {
            return Ok(Affinity {
                nodes: held,
                is_preferred: false,
            });
        }
        let hints = self.hints(needs);
        let prefer_closest = policy.prefer_closest_nodes;
        hints::merge(&policy.topology, policy.alignment, prefer_closest, &hints)
            .ok_or(Cause::TopologyAffinity)
    }

    fn hints<'a>(&'a self, needs: &'a Needs) -> Vec<Hints<'a>> {
        let mut all = Vec::new();
        for (resource, &count) in &needs.devices {
            let pool = &self.pools[resource];
            let mut nodes = self.policy.topology.all_nodes();
            if self.policy.release >= Release::V1_35 {
                nodes = nodes & pool.iter().flat_map(|one| one.nodes.nodes()).collect();
            }
            let reusable = self.reusable_devices(resource);
            all.push(device_pool::hints(nodes, pool, &reusable, count));
        }
        if needs.cpus > 0 {
            all.push(self.cpu_hints(needs.cpus));
        }
        let memory = || self.accounts.hints(&needs.memory, &self.reusable_memory);
        // As upstream: memory that fits nowhere has no say here, and fails when it is allocated.
        if !needs.memory.is_empty() && memory().all().next().is_some() {
            all.extend(needs.memory.keys().map(|_| memory()));
        }
        all
    }

    fn cpu_hints(&self, count: usize) -> Hints<'static> {
        let topology = &self.policy.topology;
        let counter = |cpus: Cpus| {
            let mut by_node = [0; NumaSet::ID_LIMIT as usize];
            for cpu in cpus.iter().filter_map(|id| topology.cpus.get(id)) {
                by_node[usize::from(cpu.node)] += 1;
            }
            move |set: NumaSet| -> usize { set.nodes().map(|id| by_node[usize::from(id)]).sum() }
        };
        let total = counter(topology.all_cpus());
        let available = counter(&self.free_cpus | &self.reusable_cpus);
        let must_include = topology.nodes_of(&self.reusable_cpus);
        Hints::new(
            topology.nodes_of(&topology.all_cpus()),
            |set| total(set) >= count,
            move |set| must_include.is_subset(set) && available(set) >= count,
        )
    }

    fn reusable_devices(&self, resource: &str) -> BTreeSet<String> {
        let reusable = self.reusable_devices.get(resource);
        reusable.cloned().unwrap_or_default()
    }

    fn choose(&self, container: &ContainerRequest, affinity: Affinity) -> Result<Choice, Cause> {
        let needs = &container.needs;
        let mut pools = self.pools.clone();
        let mut devices = Vec::new();
        for (resource, &count) in &needs.devices {
            let pool = pools.entry(resource.clone()).or_default();
            let reusable = self.reusable_devices(resource);
            let ids = device_pool::take(pool, &reusable, affinity.nodes, count);
            if ids.len() < count {
                return Err(Cause::TooFewDevices {
                    resource: resource.clone(),
                    requested: count - reusable.len(),
                    available: ids.len() - reusable.len(),
                });
            }
            devices.push(DeviceReservation {
                container: container.name.clone(),
                resource: resource.clone(),
                ids,
                affinity: affinity.nodes,
            });
        }
        let held = self.placement.containers.get(&container.name);
        let held = held.cloned().unwrap_or_default();
        let cpus = match &self.policy.cpu {
            Some(cpu) if needs.cpus > 0 && held.cpus.is_empty() => {
                self.choose_cpus(cpu, needs.cpus, affinity)?
            }
            _ => held.cpus,
        };
        let memory_nodes = (held.memory.is_empty() && !needs.memory.is_empty())
            .then(|| (self.accounts).choose(&needs.memory, &self.reusable_memory, affinity));
        Ok(Choice {
            cpus,
            memory_nodes: memory_nodes.transpose()?,
            devices,
            pools,
        })
    }

    /// As many as possible come from the nodes of the affinity.
    fn choose_cpus(
        &self,
        policy: &StaticCpuPolicy,
        requested: usize,
        affinity: Affinity,
    ) -> Result<Cpus, Cause> {
        let topology = &self.policy.topology;
        if policy.options.full_pcpus_only {
            let per_core = topology.cpus_per_core();
            if !requested.is_multiple_of(per_core) {
                return Err(Cause::PartOfCore {
                    requested,
                    per_core,
                });
            }
            let available = (&self.free_cpus - &topology.whole_cores(&policy.reserved)).len();
            if requested > available {
                return Err(Cause::TooFewCores {
                    requested,
                    available,
                    per_core,
                });
            }
        }
        let choose = |from: &Cpus, count: usize| {
            cpu_choice::choose(topology, policy.options, from, count).ok_or(Cause::TooFewCpus {
                requested: count,
                available: from.len(),
            })
        };
        let available = &self.free_cpus | &self.reusable_cpus;
        let aligned = topology.cpus_on(affinity.nodes.unwrap_or_default(), &available);
        let first = choose(&aligned, requested.min(aligned.len()))?;
        let rest = choose(&(&available - &first), requested - first.len())?;
        Ok(&first | &rest)
    }

    fn commit(
        &mut self,
        container: &ContainerRequest,
        earlier: &[ContainerRequest],
        choice: Choice,
    ) {
        self.pools = choice.pools;
        for reservation in choice.devices {
            let reusable = self.reusable_devices.entry(reservation.resource.clone());
            update_reusable(reusable.or_default(), &reservation.ids, container);
            self.placement.devices.push(reservation);
        }
        self.free_cpus = &self.free_cpus - &choice.cpus;
        update_reusable(&mut self.reusable_cpus, &choice.cpus, container);
        self.reusable_cpus = &self.reusable_cpus - &self.kept_cpus;
        let mut blocks = Vec::new();
        if let Some(nodes) = choice.memory_nodes {
            for (resource, &size) in &container.needs.memory {
                let block = MemoryBlock {
                    nodes,
                    resource: resource.clone(),
                    size,
                };
                self.charge(&block, container, earlier);
                blocks.push(block);
            }
        }
        let allocation = self.placement.containers.entry(container.name.clone());
        let allocation = allocation.or_default();
        allocation.cpus = choice.cpus;
        allocation.memory.extend(blocks);
    }

    /// Moves what it can from the blocks of earlier init containers, and charges the rest to the nodes.
    fn charge(
        &mut self,
        block: &MemoryBlock,
        container: &ContainerRequest,
        earlier: &[ContainerRequest],
    ) {
        let mut missing = block.size;
        for init_container in earlier.iter().filter(|one| one.runs_to_completion) {
            let allocation = self.placement.containers.get_mut(&init_container.name);
            for donor in allocation.into_iter().flat_map(|one| &mut one.memory) {
                if donor.nodes == block.nodes && donor.resource == block.resource {
                    let moved = missing.min(donor.size);
                    donor.size -= moved;
                    missing -= moved;
                }
            }
        }
        self.accounts.charge(block.nodes, &block.resource, missing);
        let reusable = self.reusable_memory.entry(block.nodes).or_default();
        let reusable = reusable.entry(block.resource.clone()).or_default();
        *reusable = if container.runs_to_completion {
            block.size.max(*reusable)
        } else {
            reusable.saturating_sub(block.size)
        };
    }

    fn refuse(&self, cause: Cause, subject: &str, needs: &Needs) -> Refusal {
        let topology = &self.policy.topology;
        let mut nodes = topology.nodes.keys().map(|&id| {
            let node = NumaSet::of(id);
            let mut free = needs.clone();
            free.cpus = topology.cpus_on(node, &self.free_cpus).len();
            for (resource, bytes) in &mut free.memory {
                *bytes = self.accounts.free(node, resource);
            }
            for (resource, count) in &mut free.devices {
                let devices = self.pools[resource].iter().filter(|device| device.is_free);
                *count = devices.filter(|one| one.nodes.contains(id)).count();
            }
            format!("{id} has {}", describe(&free, needs.cpus > 0))
        });
        let circumstances = format!(
            "{subject} needs {}. Free by NUMA node: {}",
            describe(needs, needs.cpus > 0),
            nodes.join("; ")
        );
        Refusal {
            cause,
            circumstances,
        }
    }
}

/// What an init container gets is there for the next container. What any other gets is not.
fn update_reusable<T: Ord + Clone>(
    reusable: &mut BTreeSet<T>,
    given: &BTreeSet<T>,
    container: &ContainerRequest,
) {
    if container.runs_to_completion {
        reusable.extend(given.iter().cloned());
    } else {
        reusable.retain(|item| !given.contains(item));
    }
}

fn describe(amounts: &Needs, with_cpus: bool) -> String {
    let cpus = with_cpus.then(|| format!("cpu={}", amounts.cpus));
    let memory = amounts.memory.iter().map(|(resource, bytes)| {
        let amount = quantity::from_amount(MEMORY, bytes.cast_signed());
        format!("{resource}={}", amount.0)
    });
    let devices = (amounts.devices.iter()).map(|(resource, count)| format!("{resource}={count}"));
    cpus.into_iter().chain(memory).chain(devices).join(", ")
}
