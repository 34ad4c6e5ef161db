//! Keeps the allocation of every pod, and its checkpoints.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use component::blocking;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::checkpoint::{self, WriteError};
use super::device_pool::{DevicePools, DeviceReservation};
use super::numa_set::NumaSet;
use super::place::place;
use super::policy::Policy;
use super::refusal::Refusal;
use super::state::{Allocations, ContainerAllocation, MemoryBlock, PodAllocation};
use super::topology::{Cpus, cpu_list};
use super::{recovery, request};
use crate::config::TopologyPolicy;
use crate::ids::PodUid;
use crate::retry;
use crate::runtime::Runtime;
use crate::runtime::translate::Pinning;
use crate::spec::{PodExt, is_sidecar};

#[derive(Clone)]
pub(crate) struct Allocator {
    pub(super) policy: Arc<Policy>,
    pub(super) allocations: watch::Sender<Allocations>,
    root_dir: PathBuf,
    /// What the checkpoints hold. The lock keeps an older state from overwriting a newer one.
    written: Arc<Mutex<Option<Allocations>>>,
}

/// One NUMA node, as `kubelet-rs topology` shows it.
pub(crate) struct NodeUsage {
    pub(crate) id: u16,
    pub(crate) cpus: Cpus,
    pub(crate) reserved_cpus: Cpus,
    pub(crate) shared_cpus: Cpus,
    pub(crate) free_memory: Vec<MemoryBlock>,
}

impl Allocator {
    pub(crate) fn new(policy: Policy, root_dir: PathBuf) -> Self {
        Self {
            policy: Arc::new(policy),
            allocations: watch::Sender::default(),
            root_dir,
            written: Arc::default(),
        }
    }

    /// Takes over what the previous kubelet gave out. If a manager is on, this waits for the runtime.
    pub(crate) async fn restore(&self, runtime: &Runtime) {
        let this = self.clone();
        blocking(move || checkpoint::remove_outdated(&this.root_dir, &this.policy)).await;
        if !self.pins() {
            return;
        }
        let root_dir = self.root_dir.clone();
        let checkpointed = blocking(move || checkpoint::read(&root_dir)).await;
        let warn = |error| tracing::warn!(error, "cannot read the containers' CPUs and memory");
        let observed = retry::until_ok(|| recovery::observe(runtime), warn).await;
        let restored = recovery::restore(&self.policy, checkpointed, observed);
        self.allocations.send_replace(restored);
    }

    /// Whether any container may get CPUs or memory of its own.
    pub(crate) fn pins(&self) -> bool {
        self.policy.pins()
    }

    /// Whether devices are chosen by their NUMA nodes.
    pub(crate) fn aligns(&self) -> bool {
        self.policy.alignment != TopologyPolicy::None
    }

    /// Places a new pod. The caller must reserve the devices that this returns.
    pub(crate) fn admit(
        &self,
        pod: &Pod,
        pools: DevicePools,
    ) -> Result<Vec<DeviceReservation>, Refusal> {
        if !self.pins() && pools.is_empty() {
            return Ok(Vec::new());
        }
        let uid = pod.pod_uid();
        let requests = request::of_pod(&self.policy, pod, &pools);
        let taken = self.allocations.borrow().clone();
        let placement = place(&self.policy, &taken, pools, &uid, &requests)?;
        self.update(&uid, |allocation| *allocation = placement.containers);
        Ok(placement.devices)
    }

    /// Whether the pod could be placed once these others have gone. Their devices still count as taken.
    pub(crate) fn check_without(
        &self,
        pod: &Pod,
        pools: DevicePools,
        leaving: &[PodUid],
    ) -> Result<(), Refusal> {
        let requests = request::of_pod(&self.policy, pod, &pools);
        let mut taken = self.allocations.borrow().clone();
        taken.0.retain(|uid, _| !leaving.contains(uid));
        place(&self.policy, &taken, pools, &pod.pod_uid(), &requests).map(drop)
    }

    /// For a pod that the previous kubelet admitted: keeps what it holds by right, and places what it lacks.
    /// `device_nodes` gives the NUMA nodes of a container's devices, if it has any.
    pub(crate) fn readmit(
        &self,
        pod: &Pod,
        device_nodes: impl Fn(&str) -> Option<NumaSet>,
    ) -> Result<(), Refusal> {
        if !self.pins() {
            return Ok(());
        }
        let uid = pod.pod_uid();
        let mut requests = request::of_pod(&self.policy, pod, &DevicePools::new());
        self.update(&uid, |allocation| {
            for (name, held) in allocation {
                let request = requests.iter().find(|request| request.name == *name);
                let needs = request.map(|one| one.needs.clone()).unwrap_or_default();
                if held.cpus.len() != needs.cpus {
                    held.cpus.clear();
                }
                if needs.memory.is_empty() {
                    held.memory.clear();
                }
            }
        });
        // An init container that lacks its share, when a later container has one, has finished and given it back.
        let mut later = ContainerAllocation::default();
        for request in requests.iter_mut().rev() {
            request.device_nodes = device_nodes(&request.name);
            if request.runs_to_completion && !later.cpus.is_empty() {
                request.needs.cpus = 0;
            }
            if request.runs_to_completion && !later.memory.is_empty() {
                request.needs.memory.clear();
            }
            let held = self.container(&uid, &request.name);
            later.cpus.extend(held.cpus);
            later.memory.extend(held.memory);
        }
        let taken = self.allocations.borrow().clone();
        let placement = place(&self.policy, &taken, DevicePools::new(), &uid, &requests)?;
        self.update(&uid, |allocation| *allocation = placement.containers);
        Ok(())
    }

    /// Frees a pod's CPUs and memory. Call it only once none of its containers runs.
    pub(crate) fn release(&self, uid: &PodUid) {
        self.update(uid, PodAllocation::clear);
    }

    /// Frees the CPUs and memory of all other pods.
    pub(crate) fn retain(&self, exists: impl Fn(&PodUid) -> bool) {
        self.allocations.send_if_modified(|allocations| {
            allocations.0.extract_if(.., |uid, _| !exists(uid)).count() > 0
        });
    }

    fn update(&self, uid: &PodUid, change: impl FnOnce(&mut PodAllocation)) {
        self.allocations.send_if_modified(|allocations| {
            let mut pod = allocations.0.get(uid).cloned().unwrap_or_default();
            change(&mut pod);
            allocations.set(uid, pod)
        });
    }

    /// As upstream: once a container is created, the init containers before it give their memory back.
    pub(crate) fn release_init_memory(&self, pod: &Pod, created: &str) {
        let init_containers = pod.init_containers().iter();
        let earlier = init_containers.take_while(|container| container.name != created);
        let is_ephemeral = (pod.init_and_regular_containers()).all(|one| one.name != created);
        self.update(&pod.pod_uid(), |allocation| {
            for finished in earlier.filter(|container| !is_ephemeral && !is_sidecar(container)) {
                if let Some(held) = allocation.get_mut(&finished.name) {
                    held.memory.clear();
                }
            }
        });
    }

    /// Returns once the checkpoints hold every allocation made so far.
    pub(crate) async fn write_checkpoints(&self) -> Result<(), WriteError> {
        if !self.pins() {
            return Ok(());
        }
        let this = self.clone();
        blocking(move || {
            let mut written = this.written.lock().unwrap_or_else(PoisonError::into_inner);
            let current = this.allocations.borrow().clone();
            if written.as_ref() != Some(&current) {
                // If only the first file can be written, neither state is on disk.
                *written = None;
                checkpoint::write(&this.root_dir, &this.policy, &current)?;
                *written = Some(current);
            }
            Ok(())
        })
        .await
    }

    pub(crate) fn container(&self, uid: &PodUid, name: &str) -> ContainerAllocation {
        let allocations = self.allocations.borrow();
        let allocation = allocations.container(uid, name);
        allocation.cloned().unwrap_or_default()
    }

    /// The NUMA nodes of a container's exclusive CPUs and memory, if it has any.
    pub(crate) fn nodes_of(&self, uid: &PodUid, name: &str) -> Option<NumaSet> {
        let held = self.container(uid, name);
        (!held.is_empty()).then(|| self.policy.topology.nodes_of(&held.cpus) | held.memory_nodes())
    }

    pub(crate) fn pinning(&self, uid: &PodUid, name: &str) -> Pinning {
        let held = self.container(uid, name);
        let is_exclusive = !held.cpus.is_empty();
        Pinning {
            memory_nodes: held.memory_nodes().to_string(),
            cpus: if is_exclusive {
                cpu_list(&held.cpus)
            } else {
                cpu_list(&self.policy.shared_pool(&self.allocations.borrow()))
            },
            lifts_cpu_quota: is_exclusive && self.lifts_cpu_quota(uid),
        }
    }

    /// Whether the pod has no CFS quota, because one of its containers has none.
    pub(crate) fn lifts_cpu_quota(&self, uid: &PodUid) -> bool {
        let allocations = self.allocations.borrow();
        let mut containers = allocations.0.get(uid).into_iter().flatten();
        self.policy.cpu.as_ref().is_some_and(|cpu| cpu.lifts_quota)
            && containers.any(|(_, held)| !held.cpus.is_empty())
    }

    pub(crate) fn allocatable_cpus(&self) -> Cpus {
        self.policy.allocatable_cpus()
    }

    /// One block for each NUMA node and resource.
    pub(crate) fn allocatable_memory(&self) -> Vec<MemoryBlock> {
        self.free_memory(&Allocations::default())
    }

    fn free_memory(&self, allocations: &Allocations) -> Vec<MemoryBlock> {
        let mut blocks = Vec::new();
        for (id, account) in self.policy.memory_accounts(allocations).0 {
            let tables = account.tables.into_iter();
            for (resource, table) in tables.filter(|(_, table)| table.allocatable > 0) {
                blocks.push(MemoryBlock {
                    nodes: NumaSet::of(id),
                    resource,
                    size: table.free,
                });
            }
        }
        blocks
    }

    /// Empty if all three policies are `none`.
    pub(crate) fn usage(&self) -> Vec<NodeUsage> {
        let policy = &self.policy;
        let allocations = self.allocations.borrow();
        let reserved = policy.cpu.as_ref().map(|cpu| cpu.reserved.clone());
        let reserved = reserved.unwrap_or_default();
        let usage = |&id: &u16| {
            let on_node = |cpus: &Cpus| policy.topology.cpus_on(NumaSet::of(id), cpus);
            let mut free_memory = self.free_memory(&allocations);
            free_memory.retain(|block| block.nodes.contains(id));
            NodeUsage {
                id,
                cpus: on_node(&policy.topology.all_cpus()),
                reserved_cpus: on_node(&reserved),
                shared_cpus: on_node(&policy.shared_pool(&allocations)),
                free_memory,
            }
        };
        policy.topology.nodes.keys().map(usage).collect()
    }
}
