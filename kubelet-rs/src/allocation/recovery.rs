//! Works out at the kubelet's start who holds what, from the checkpoints and from the containers in the runtime.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use tonic::Code;

use super::numa_set::NumaSet;
use super::policy::Policy;
use super::state::{Allocations, ContainerAllocation, MemoryBlock};
use super::topology::{MEMORY, huge_page_resource, parse_cpu_list};
use crate::ids::PodUid;
use crate::machine::cgroup_values::{cpu_shares, page_size_name};
use crate::quantity::{self, MILLICORES_PER_CORE};
use crate::runtime::{self, Runtime, cri, labels};

const CONCURRENT_READS: usize = 8;

/// The newest instance of a container in a ready sandbox.
pub(super) struct Observed {
    pub(super) uid: PodUid,
    pub(super) name: String,
    pub(super) is_running: bool,
    pub(super) resources: cri::LinuxContainerResources,
}

pub(super) async fn observe(runtime: &Runtime) -> Result<Vec<Observed>, runtime::Error> {
    let listing = runtime.list_sandboxes_and_containers(HashMap::new());
    let (mut sandboxes, mut containers) = listing.await?;
    sandboxes.retain(|sandbox| sandbox.state() == cri::PodSandboxState::SandboxReady);
    containers.sort_by_key(|container| Reverse(container.created_at));
    let mut seen = HashSet::new();
    containers.retain(|container| {
        let sandbox = &container.pod_sandbox_id;
        let name = container.labels.get(labels::CONTAINER_NAME);
        sandboxes.iter().any(|ready| ready.id == *sandbox)
            && seen.insert((sandbox.clone(), name.cloned()))
    });
    let reads = stream::iter(containers).map(|container| observe_container(runtime, container));
    let observed: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
    Ok(observed.into_iter().flatten().collect())
}

async fn observe_container(
    runtime: &Runtime,
    mut container: cri::Container,
) -> Result<Option<Observed>, runtime::Error> {
    let request = cri::ContainerStatusRequest {
        container_id: container.id.clone(),
        verbose: false,
    };
    let status = match runtime.call(request).await {
        Err(error) if error.code == Code::NotFound => None,
        // One broken container must not keep the kubelet from starting. The checkpoints still speak for it.
        Err(error) if error.code != Code::Unavailable => {
            tracing::warn!(container = container.id, %error, "cannot read a container's CPUs and memory");
            None
        }
        response => response?.status,
    };
    let is_running = container.state() != cri::ContainerState::ContainerExited;
    Ok(status.and_then(|status| {
        Some(Observed {
            uid: container.labels.remove(labels::POD_UID)?.into(),
            name: container.labels.remove(labels::CONTAINER_NAME)?,
            is_running,
            resources: status.resources?.linux?,
        })
    }))
}

/// Keeps each claim that the machine and the policy still allow, and that overlaps no earlier one.
/// A container whose claim is dropped is placed anew when its pod is admitted again.
pub(super) fn restore(
    policy: &Policy,
    checkpointed: Allocations,
    mut observed: Vec<Observed>,
) -> Allocations {
    let mut restored = Allocations::default();
    for (uid, pod) in checkpointed.0 {
        for (name, claim) in pod {
            if !grant(policy, &mut restored, &uid, &name, claim) {
                tracing::warn!(%uid, container = name, "a container's CPUs or memory are no longer allocatable");
            }
        }
    }
    // A container with no quota is more surely exclusive than one whose CPUs only happen to match its request.
    observed.sort_by_key(|one| (!one.is_running, one.resources.cpu_quota > 0));
    for container in observed {
        let claim = claim_of(policy, &container);
        grant(
            policy,
            &mut restored,
            &container.uid,
            &container.name,
            claim,
        );
    }
    restored
}

/// Gives the container the parts of the claim that it does not have yet. Returns whether all were allowed.
fn grant(
    policy: &Policy,
    allocations: &mut Allocations,
    uid: &PodUid,
    name: &str,
    claim: ContainerAllocation,
) -> bool {
    let mut pod = allocations.0.get(uid).cloned().unwrap_or_default();
    // The containers of one pod may have the same CPUs, if one is an init container.
    let mut available = &policy.allocatable_cpus() - &allocations.exclusive_cpus();
    available.extend(pod.values().flat_map(|sibling| &sibling.cpus));
    let accounts = policy.memory_accounts(allocations);
    let cpus_fit = claim.cpus.is_subset(&available);
    let memory_fits = claim.memory.iter().all(|one| accounts.has_room_for(one));
    let container = pod.entry(name.to_owned()).or_default();
    if cpus_fit && container.cpus.is_empty() {
        container.cpus = claim.cpus;
    }
    if memory_fits && container.memory.is_empty() {
        container.memory = claim.memory;
    }
    allocations.set(uid, pod);
    cpus_fit && memory_fits
}

/// What a container seems to hold. Its pod's spec is not known yet, and corrects this once it is.
fn claim_of(policy: &Policy, container: &Observed) -> ContainerAllocation {
    let resources = &container.resources;
    let cpus = parse_cpu_list(&resources.cpuset_cpus)
        .filter(|cpus| resources.cpu_shares == cpu_shares(cpus.len() as i64 * MILLICORES_PER_CORE));
    let nodes = parse_cpu_list(&resources.cpuset_mems).unwrap_or_default();
    let nodes: NumaSet = nodes.into_iter().collect();
    let mut memory = Vec::new();
    if container.is_running && !nodes.is_empty() {
        let limit = resources.memory_limit_in_bytes.unsigned_abs();
        let huge_pages = (resources.hugepage_limits.iter())
            .filter(|pages| pages.limit > 0)
            .filter_map(|pages| Some((resource_of(policy, &pages.page_size)?, pages.limit)));
        for (resource, size) in huge_pages.chain([(MEMORY.to_owned(), limit)]) {
            memory.push(MemoryBlock {
                nodes,
                resource,
                size,
            });
        }
    }
    ContainerAllocation {
        cpus: cpus.unwrap_or_default(),
        memory,
    }
}

/// The resource for a page size as the runtime spells it, such as `2MB`.
fn resource_of(policy: &Policy, page_size: &str) -> Option<String> {
    let nodes = policy.topology.nodes.values();
    let mut sizes = nodes
        .flat_map(|node| node.total.keys())
        .filter_map(|resource| quantity::parse(resource.strip_prefix("hugepages-")?).ok());
    let bytes = sizes.find(|bytes| page_size_name(*bytes) == page_size)?;
    Some(huge_page_resource(bytes))
}
