//! The devices of each resource, and their allocations to containers. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;

use super::error::Error;
use super::protocol::{ContainerPreferredAllocationRequest, Device, HEALTHY};
use crate::allocation::DeviceReservation;
use crate::ids::PodUid;
use crate::spec::{PodExt, is_sidecar};

/// Upstream's key in the checkpoint for devices without a NUMA node.
pub(super) const NO_NUMA_NODE: i64 = -1;

#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceState {
    /// By resource name. A resource whose plugin is down has an empty list.
    pub(super) devices: BTreeMap<String, Vec<Device>>,
    pub(super) allocations: BTreeMap<AllocationKey, Allocation>,
    /// What the topology manager has chosen for pods whose plugins have not been asked yet.
    pub(super) reservations: BTreeMap<AllocationKey, DeviceReservation>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AllocationKey {
    pub(super) pod_uid: PodUid,
    pub(super) container: String,
    pub(super) resource: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Allocation {
    pub(super) ids_by_numa_node: BTreeMap<i64, Vec<String>>,
    /// The plugin's encoded `ContainerAllocateResponse`. `None` while the devices are only reserved.
    pub(super) response: Option<Vec<u8>>,
}

pub(crate) struct DeviceCount {
    pub(crate) capacity: usize,
    pub(crate) allocatable: usize,
}

impl Device {
    pub(super) fn is_healthy(&self) -> bool {
        self.health == HEALTHY
    }

    pub(super) fn numa_nodes(&self) -> Vec<i64> {
        let ids: Vec<_> = self
            .topology
            .iter()
            .flat_map(|topology| &topology.nodes)
            .map(|node| node.id)
            .collect();
        if ids.is_empty() {
            vec![NO_NUMA_NODE]
        } else {
            ids
        }
    }
}

impl Allocation {
    /// Sorted, and without the duplicates of devices that are on several NUMA nodes.
    pub(super) fn device_ids(&self) -> Vec<String> {
        let ids: BTreeSet<_> = self.ids_by_numa_node.values().flatten().collect();
        ids.into_iter().cloned().collect()
    }
}

impl DeviceState {
    pub(crate) fn device_counts(&self) -> impl Iterator<Item = (&String, DeviceCount)> {
        self.devices.iter().map(|(resource, all)| {
            (
                resource,
                DeviceCount {
                    capacity: all.len(),
                    allocatable: self.healthy(resource).count(),
                },
            )
        })
    }

    /// For a plugin that has gone. An empty health counts as unhealthy, and is shown to pods as unknown.
    pub(super) fn mark_unhealthy(&mut self, resource: &str) {
        for device in self.devices.entry(resource.to_owned()).or_default() {
            device.health.clear();
        }
    }

    pub(super) fn clear_devices(&mut self, resource: &str) {
        if let Some(devices) = self.devices.get_mut(resource) {
            devices.clear();
        }
    }

    /// Removes a resource that has no devices and no allocations. Returns whether it was removed.
    pub(super) fn remove_if_unused(&mut self, resource: &str) -> bool {
        let is_allocated = self.allocations.keys().any(|key| key.resource == resource);
        let has_no_devices = self.devices.get(resource).is_some_and(Vec::is_empty);
        has_no_devices && !is_allocated && self.devices.remove(resource).is_some()
    }

    pub(super) fn healthy(&self, resource: &str) -> impl Iterator<Item = &Device> + use<'_> {
        self.devices
            .get(resource)
            .into_iter()
            .flatten()
            .filter(|device| device.is_healthy())
    }

    /// The devices that a container may get. It must first reuse those of its pod's finished init containers, and
    /// then take those on its NUMA nodes.
    pub(super) fn candidates(
        &self,
        pod: &Pod,
        key: &AllocationKey,
        count: usize,
    ) -> Result<ContainerPreferredAllocationRequest, Error> {
        let resource = key.resource.as_str();
        let is_own_init_container = |key: &AllocationKey| {
            let mut init_containers = pod
                .init_containers()
                .iter()
                .filter(|container| !is_sidecar(container));
            key.pod_uid == pod.pod_uid()
                && init_containers.any(|container| container.name == key.container)
        };
        let mut reusable = BTreeSet::new();
        let mut taken = self.reserved_for_others(key);
        let allocations = self
            .allocations
            .iter()
            .filter(|(key, _)| key.resource == resource);
        for (key, allocation) in allocations {
            let ids = allocation.ids_by_numa_node.values().flatten();
            if is_own_init_container(key) {
                reusable.extend(ids);
            } else {
                taken.extend(ids);
            }
        }
        let free = self
            .healthy(resource)
            .map(|device| &device.id)
            .filter(|id| !taken.contains(id));
        let mut available: Vec<_> = free.cloned().collect();
        if available.len() < count {
            return Err(Error::InsufficientDevices {
                resource: resource.to_owned(),
                requested: count,
                available: available.len(),
            });
        }
        let mut required: Vec<_> = available
            .iter()
            .filter(|id| reusable.contains(id))
            .take(count)
            .cloned()
            .collect();
        let aligned = self.aligned(key);
        let mut nearest = available.clone();
        nearest.retain(|id| aligned.contains(id) || required.contains(id));
        if nearest.len() > count {
            available = nearest;
        } else {
            required = nearest;
        }
        Ok(ContainerPreferredAllocationRequest {
            available_device_ids: available,
            must_include_device_ids: required,
            allocation_size: i32::try_from(count).unwrap_or(i32::MAX),
        })
    }

    /// Reserves the devices that must be included, then those that the plugin prefers, then any that are available.
    pub(super) fn reserve(
        &mut self,
        key: AllocationKey,
        candidates: &ContainerPreferredAllocationRequest,
        preferred: &[String],
    ) -> Allocation {
        let count = candidates.allocation_size.unsigned_abs() as usize;
        let available = &candidates.available_device_ids;
        let preferred = preferred.iter().filter(|id| available.contains(id));
        let in_order = candidates
            .must_include_device_ids
            .iter()
            .chain(preferred)
            .chain(available);
        let mut chosen = BTreeSet::new();
        for id in in_order {
            if chosen.len() < count {
                chosen.insert(id);
            }
        }
        let mut allocation = Allocation::default();
        for device in self
            .healthy(&key.resource)
            .filter(|device| chosen.contains(&device.id))
        {
            for node in device.numa_nodes() {
                allocation
                    .ids_by_numa_node
                    .entry(node)
                    .or_default()
                    .push(device.id.clone());
            }
        }
        self.allocations.insert(key, allocation.clone());
        allocation
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::devices::protocol::{NumaNode, TopologyInfo};

    /// Device IDs are single characters here, so a string is a list of them.
    fn allocate(
        state: &mut DeviceState,
        uid: &str,
        container: &str,
        count: usize,
        preferred: &str,
    ) -> Result<String, Error> {
        let init_containers =
            json!([{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]);
        let pod = from_value(
            json!({"metadata": {"uid": uid}, "spec": {"initContainers": init_containers}}),
        )
        .unwrap();
        let key = AllocationKey {
            pod_uid: uid.into(),
            container: container.into(),
            resource: "a/b".into(),
        };
        let candidates = state.candidates(&pod, &key, count)?;
        let preferred: Vec<_> = preferred.chars().map(String::from).collect();
        Ok(state
            .reserve(key, &candidates, &preferred)
            .device_ids()
            .concat())
    }

    #[test]
    fn devices_are_exclusive_but_those_of_init_containers_are_reused() {
        let device = |id: char| Device {
            id: id.into(),
            health: if id == 'x' { "" } else { "Healthy" }.into(),
            topology: None,
        };
        let mut state = DeviceState::default();
        state
            .devices
            .insert("a/b".into(), "xabcde".chars().map(device).collect());
        assert_eq!(allocate(&mut state, "one", "init", 2, "xed").unwrap(), "de");
        assert_eq!(allocate(&mut state, "two", "main", 1, "e").unwrap(), "a");
        assert_eq!(allocate(&mut state, "one", "sidecar", 1, "c").unwrap(), "d");
        assert_eq!(allocate(&mut state, "one", "main", 2, "c").unwrap(), "ce");
        assert_eq!(
            allocate(&mut state, "three", "main", 2, "")
                .unwrap_err()
                .to_string(),
            "it needs 2 of a/b, and 1 are healthy and free"
        );
    }

    #[test]
    fn a_plugin_chooses_only_among_aligned_devices_that_no_other_pod_has_reserved() {
        let device = |(id, node): (char, i64)| Device {
            id: id.into(),
            health: HEALTHY.into(),
            topology: Some(TopologyInfo {
                nodes: vec![NumaNode { id: node }],
            }),
        };
        let mut state = DeviceState::default();
        let devices = "abcdef".chars().zip([0, 0, 0, 1, 1, 1]).map(device);
        state.devices.insert("a/b".into(), devices.collect());
        for (uid, ids, node) in [("one", "a", 0), ("two", "b", 0), ("wide", "de", 1)] {
            let reservation = DeviceReservation {
                container: "main".into(),
                resource: "a/b".into(),
                ids: ids.chars().map(String::from).collect(),
                affinity: Some(vec![node].into()),
            };
            state.add_reservations(&uid.into(), vec![reservation]);
        }
        let container = json!({"name": "main", "resources": {"limits": {"a/b": "1"}}});
        let pod = from_value(json!({"spec": {"containers": [container]}})).unwrap();
        let pools = state.pools(&pod).unwrap();
        let free = pools["a/b"].iter().filter(|device| device.is_free);
        assert_eq!(free.map(|device| &*device.id).collect::<String>(), "cf");

        assert_eq!(allocate(&mut state, "one", "main", 1, "fbc").unwrap(), "c");
        assert_eq!(allocate(&mut state, "two", "main", 1, "fc").unwrap(), "b");
        assert_eq!(
            allocate(&mut state, "wide", "main", 2, "afe").unwrap(),
            "ef"
        );
        state.clear_devices("a/b");
        assert!(state.pools(&pod).is_none());
    }

    #[test]
    fn a_resource_is_removed_only_once_it_has_no_allocations() {
        let key = AllocationKey {
            pod_uid: "a".into(),
            container: "main".into(),
            resource: "a.io/gpu".into(),
        };
        let mut state = DeviceState {
            devices: [("a.io/gpu".into(), Vec::new())].into(),
            allocations: [(key, Allocation::default())].into(),
            reservations: BTreeMap::new(),
        };
        assert!(!state.remove_if_unused("a.io/gpu"));
        state.allocations.clear();
        assert!(state.remove_if_unused("a.io/gpu"));
        assert_eq!(state.device_counts().count(), 0);
    }
}
