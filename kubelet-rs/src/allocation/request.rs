//! What each of a pod's containers asks of the managers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod};

use super::device_pool::DevicePools;
use super::numa_set::NumaSet;
use super::policy::Policy;
use super::topology::{MEMORY, MemoryAmounts};
use crate::quantity::MILLICORES_PER_CORE;
use crate::spec::resources::{self, QosClass};
use crate::spec::{PodExt, is_sidecar};

#[derive(Clone, Debug, Default)]
pub(super) struct Needs {
    /// Exclusive CPUs.
    pub(super) cpus: usize,
    pub(super) memory: MemoryAmounts,
    /// By resource name.
    pub(super) devices: BTreeMap<String, usize>,
}

#[derive(Clone, Debug)]
pub(super) struct ContainerRequest {
    pub(super) name: String,
    /// It is an init container and no sidecar, so later containers may reuse what it has.
    pub(super) runs_to_completion: bool,
    pub(super) needs: Needs,
    /// The NUMA nodes of the devices that a previous kubelet gave it.
    pub(super) device_nodes: Option<NumaSet>,
}

/// In the order in which the containers start.
pub(super) fn of_pod(policy: &Policy, pod: &Pod, pools: &DevicePools) -> Vec<ContainerRequest> {
    let is_eligible =
        resources::qos_class(pod) == QosClass::Guaranteed && !has_pod_level_resources(pod);
    let request = |(index, container): (usize, &Container)| {
        let given = container.resources.as_ref();
        let mut needs = Needs::default();
        for (resource, amount) in resources::amounts(given.and_then(|one| one.requests.as_ref())) {
            if !is_eligible {
                break;
            }
            if resource == "cpu" && policy.cpu.is_some() && amount % MILLICORES_PER_CORE == 0 {
                needs.cpus = (amount / MILLICORES_PER_CORE).unsigned_abs() as usize;
            } else if is_memory(&resource) && policy.memory.is_some() {
                needs.memory.insert(resource, amount.unsigned_abs());
            }
        }
        for resource in pools.keys() {
            if let Some(count) = resources::limit(given, resource) {
                let count = count.unsigned_abs() as usize;
                needs.devices.insert(resource.clone(), count);
            }
        }
        ContainerRequest {
            name: container.name.clone(),
            runs_to_completion: index < pod.init_containers().len() && !is_sidecar(container),
            needs,
            device_nodes: None,
        }
    };
    let containers = pod.init_and_regular_containers();
    containers.enumerate().map(request).collect()
}

fn is_memory(resource: &str) -> bool {
    resource == MEMORY || resource.starts_with("hugepages-")
}

/// As upstream: the CPU and memory managers pass over such a pod.
fn has_pod_level_resources(pod: &Pod) -> bool {
    let given = pod.pod_spec().resources.iter();
    let lists = given.flat_map(|given| given.requests.iter().chain(&given.limits));
    let mut names = lists.flat_map(BTreeMap::keys);
    names.any(|name| name == "cpu" || is_memory(name))
}

/// The most that the containers need at one time.
pub(super) fn peak(containers: &[ContainerRequest]) -> Needs {
    let peak_of = |amount: &dyn Fn(&Needs) -> u64| {
        let mut running: u64 = 0;
        let mut peak = 0;
        for container in containers {
            let stage = running.saturating_add(amount(&container.needs));
            peak = stage.max(peak);
            if !container.runs_to_completion {
                running = stage;
            }
        }
        peak
    };
    let mut total = Needs {
        cpus: peak_of(&|needs| needs.cpus as u64) as usize,
        ..Needs::default()
    };
    for container in containers {
        // As upstream: huge pages that only init containers ask for have no say in the pod's nodes.
        let memory = container.needs.memory.keys();
        for resource in memory.filter(|_| !container.runs_to_completion) {
            let bytes = peak_of(&|needs| needs.memory.get(resource).copied().unwrap_or(0));
            total.memory.insert(resource.clone(), bytes);
        }
        for resource in container.needs.devices.keys() {
            let count = peak_of(&|needs| needs.devices.get(resource).map_or(0, |n| *n as u64));
            total.devices.insert(resource.clone(), count as usize);
        }
    }
    total
}
