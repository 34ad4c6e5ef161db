//! The device manager's part in the topology manager's choice: what is free on each NUMA node, and what admission
//! has reserved. No I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;

use super::manager::DeviceManager;
use super::protocol::Device;
use super::state::{AllocationKey, DeviceState};
use crate::allocation::{DevicePools, DeviceReservation, NumaSet, PoolDevice};
use crate::ids::PodUid;
use crate::spec::{PodExt, claims, resources};

impl Device {
    pub(super) fn numa_set(&self) -> NumaSet {
        let ids = self.numa_nodes().into_iter();
        ids.filter_map(|id| u16::try_from(id).ok()).collect()
    }
}

impl DeviceManager {
    /// The pools of the pod's resources, or `None` until each of their plugins has listed its devices.
    pub(crate) fn pools(&self, pod: &Pod) -> Option<DevicePools> {
        self.state.borrow().pools(pod)
    }

    /// Keeps the devices from other pods until the pod's own task has allocated them.
    pub(crate) fn reserve_aligned(&self, uid: &PodUid, reservations: Vec<DeviceReservation>) {
        self.state.send_if_modified(|state| {
            state.add_reservations(uid, reservations);
            false
        });
    }

    /// For a pod that the previous kubelet admitted: devices that a container still lacks should be on these nodes.
    pub(crate) fn prefer_nodes(&self, pod: &Pod, nodes_of: impl Fn(&str) -> Option<NumaSet>) {
        let mut reservations = Vec::new();
        for container in pod.init_and_regular_containers() {
            let affinity = nodes_of(&container.name);
            let requests = self.requests(pod, container).into_iter();
            reservations.extend(requests.map(|request| DeviceReservation {
                container: request.key.container,
                resource: request.key.resource,
                ids: BTreeSet::new(),
                affinity,
            }));
        }
        self.reserve_aligned(&pod.pod_uid(), reservations);
    }

    /// The NUMA nodes of the container's devices, if it has any that are on one.
    pub(crate) fn nodes_of(&self, uid: &PodUid, container: &str) -> Option<NumaSet> {
        let state = self.state.borrow();
        let nodes: NumaSet = (state.allocations.iter())
            .filter(|(key, _)| key.pod_uid == *uid && key.container == container)
            .flat_map(|(_, allocation)| allocation.ids_by_numa_node.keys())
            .filter_map(|id| u16::try_from(*id).ok())
            .collect();
        (nodes != NumaSet::default()).then_some(nodes)
    }

    /// Each resource of which the container has devices, with their IDs.
    pub(crate) fn devices_of(&self, uid: &PodUid, container: &str) -> Vec<(String, Vec<String>)> {
        let state = self.state.borrow();
        let allocations = state.allocations.iter();
        allocations
            .filter(|(key, _)| key.pod_uid == *uid && key.container == container)
            .map(|(key, allocation)| (key.resource.clone(), allocation.device_ids()))
            .collect()
    }
}

impl DeviceState {
    pub(super) fn pools(&self, pod: &Pod) -> Option<DevicePools> {
        let uid = pod.pod_uid();
        let mut pools = DevicePools::new();
        for (resource, count) in resources::pod_limits(pod) {
            let mut containers = pod.init_and_regular_containers();
            if containers.any(|user| claims::serves_resource(pod, &user.name, &resource)) {
                continue;
            }
            let Some(devices) = self.devices.get(&resource).filter(|_| count > 0) else {
                continue;
            };
            if devices.is_empty() {
                return None;
            }
            // The pod may have devices already, if the kubelet died before it had reported the admission.
            let allocated = (self.allocations.iter())
                .filter(|(key, _)| key.resource == resource && key.pod_uid != uid)
                .flat_map(|(_, allocation)| allocation.ids_by_numa_node.values().flatten());
            let reserved = (self.reservations.iter())
                .filter(|(key, _)| key.resource == resource)
                .flat_map(|(_, reservation)| &reservation.ids);
            let taken: BTreeSet<_> = allocated.chain(reserved).collect();
            let pool: Vec<_> = (devices.iter())
                .map(|device| PoolDevice {
                    id: device.id.clone(),
                    nodes: device.numa_set(),
                    is_free: device.is_healthy() && !taken.contains(&device.id),
                })
                .collect();
            if pool.iter().any(|device| device.nodes != NumaSet::default()) {
                pools.insert(resource, pool);
            }
        }
        Some(pools)
    }

    pub(super) fn add_reservations(&mut self, uid: &PodUid, reservations: Vec<DeviceReservation>) {
        for reservation in reservations {
            let key = AllocationKey {
                pod_uid: uid.clone(),
                container: reservation.container.clone(),
                resource: reservation.resource.clone(),
            };
            self.reservations.insert(key, reservation);
        }
    }

    /// The devices that are reserved for others. Containers of one pod with the same affinity may swap theirs.
    pub(super) fn reserved_for_others(&self, key: &AllocationKey) -> BTreeSet<&String> {
        let own = self.reservations.get(key);
        let may_swap = |other: &AllocationKey, reservation: &DeviceReservation| {
            other.pod_uid == key.pod_uid
                && (self.allocations.contains_key(other)
                    || own.is_some_and(|own| own.affinity == reservation.affinity))
        };
        (self.reservations.iter())
            .filter(|(other, one)| other.resource == key.resource && !may_swap(other, one))
            .flat_map(|(_, reservation)| &reservation.ids)
            .filter(|id| own.is_none_or(|own| !own.ids.contains(*id)))
            .collect()
    }

    /// The healthy devices on the nodes that admission chose for the container.
    pub(super) fn aligned(&self, key: &AllocationKey) -> BTreeSet<&String> {
        let affinity = self.reservations.get(key).and_then(|own| own.affinity);
        let devices = self.healthy(&key.resource);
        devices
            .filter(|device| affinity.is_some_and(|nodes| device.numa_set().intersects(nodes)))
            .map(|device| &device.id)
            .collect()
    }
}
