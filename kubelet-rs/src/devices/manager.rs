//! Allocates devices to containers, and keeps the checkpoint current.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use component::{Tasks, blocking};
use k8s_openapi::api::core::v1::{Container, Pod, PodStatus};
use prost::Message;
use tokio::sync::watch;

use super::client::{PluginClient, Plugins};
use super::error::Error;
use super::protocol::ContainerAllocateResponse;
use super::state::{Allocation, AllocationKey, DeviceState};
use super::{checkpoint, run_options};
use crate::ids::PodUid;
use crate::runtime::translate::DeviceRunContainerOptions;
use crate::spec::{PodExt, claims, resources};

#[derive(Clone)]
pub(crate) struct DeviceManager {
    pub(super) state: watch::Sender<DeviceState>,
    /// By resource name.
    pub(super) plugins: watch::Sender<BTreeMap<String, Plugins>>,
    pub(super) tasks: Tasks,
    /// Keeps an older checkpoint from overwriting a newer one.
    checkpoint_lock: Arc<Mutex<()>>,
}

/// How many devices of one resource a container asks for.
pub(super) struct DeviceRequest {
    pub(super) key: AllocationKey,
    count: usize,
}

impl DeviceManager {
    pub(crate) fn new(tasks: Tasks, state: DeviceState) -> Self {
        Self {
            state: watch::Sender::new(state),
            plugins: watch::Sender::default(),
            tasks,
            checkpoint_lock: Arc::default(),
        }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<DeviceState> {
        self.state.subscribe()
    }

    /// Adds the health of the regular containers' devices. Once those are released, `last` says what they were, so
    /// that a pod which has failed still shows the device that was to blame.
    pub(crate) fn add_health(&self, uid: &PodUid, status: &mut PodStatus, last: &PodStatus) {
        let state = self.state.borrow();
        for container in status.container_statuses.iter_mut().flatten() {
            let current = state.allocated_resources_status(uid, &container.name);
            container.allocated_resources_status = if current.is_empty() {
                let mut known = last.container_statuses.iter().flatten();
                let known = known.find(|known| known.name == container.name);
                known.and_then(|known| known.allocated_resources_status.clone())
            } else {
                Some(current)
            };
        }
    }

    /// Whether any device is allocated to the pod.
    pub(crate) fn has_devices(&self, uid: &PodUid) -> bool {
        let state = self.state.borrow();
        state.allocations.keys().any(|key| key.pod_uid == *uid)
    }

    /// The UIDs of the pods that have devices.
    pub(crate) fn pods_with_devices(&self) -> Vec<PodUid> {
        let state = self.state.borrow();
        state
            .allocations
            .keys()
            .map(|key| key.pod_uid.clone())
            .collect()
    }

    /// Allocates the devices of all of a pod's containers. This must precede the sandbox, because a CNI plugin such as
    /// Multus asks for them during its ADD.
    pub(crate) async fn allocate(&self, pod: &Pod) -> Result<(), Error> {
        for container in pod.init_and_regular_containers() {
            for request in self.requests(pod, container) {
                self.get_or_allocate(pod, &request).await?;
            }
        }
        self.drop_reservations(&pod.pod_uid());
        Ok(())
    }

    fn drop_reservations(&self, uid: &PodUid) {
        self.state.send_if_modified(|state| {
            state.reservations.retain(|key, _| key.pod_uid != *uid);
            false
        });
    }

    /// As upstream's `GetDeviceRunContainerOptions`: prepares a container's devices for one start. The container keeps
    /// the same devices for the life of its pod, even if they become unhealthy.
    pub(crate) async fn container_run_options(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<DeviceRunContainerOptions, Error> {
        let mut options = DeviceRunContainerOptions::default();
        for request in self.requests(pod, container) {
            let response = Box::pin(self.pre_start(pod, &request)).await?;
            run_options::merge(&mut options, response);
        }
        Ok(options)
    }

    /// Frees a pod's devices. Call it only once none of its containers runs.
    pub(crate) async fn release(&self, uid: &PodUid) {
        self.drop_reservations(uid);
        let had_devices = self.state.send_if_modified(|state| {
            let removed = state
                .allocations
                .extract_if(.., |key, _| key.pod_uid == *uid);
            removed.count() > 0
        });
        if had_devices {
            self.write_checkpoint_or_warn().await;
        }
    }

    /// The container's limits for the resources that device plugins offer.
    pub(super) fn requests(&self, pod: &Pod, container: &Container) -> Vec<DeviceRequest> {
        let resources = container.resources.as_ref();
        let limits = resources::amounts(resources.and_then(|resources| resources.limits.as_ref()));
        let state = self.state.borrow();
        limits
            .into_iter()
            .filter(|(resource, count)| *count > 0 && state.devices.contains_key(resource))
            .filter(|(resource, _)| !claims::serves_resource(pod, &container.name, resource))
            .map(|(resource, count)| DeviceRequest {
                key: AllocationKey {
                    pod_uid: pod.pod_uid(),
                    container: container.name.clone(),
                    resource,
                },
                count: count.unsigned_abs() as usize,
            })
            .collect()
    }

    fn plugin(&self, resource: &str) -> Result<Arc<PluginClient>, Error> {
        let plugin = self
            .plugins
            .borrow()
            .get(resource)
            .map(|plugins| plugins.current.clone());
        plugin.ok_or_else(|| Error::NotRegistered {
            resource: resource.to_owned(),
        })
    }

    /// Calls `PreStartContainer` if the plugin requires it, and returns the plugin's response to `Allocate`.
    async fn pre_start(
        &self,
        pod: &Pod,
        request: &DeviceRequest,
    ) -> Result<ContainerAllocateResponse, Error> {
        let resource = &request.key.resource;
        let plugin = self.plugin(resource)?;
        let allocation = self.get_or_allocate(pod, request).await?;
        if plugin.options.pre_start_required {
            plugin.pre_start_container(allocation.device_ids()).await?;
        }
        allocation
            .response
            .and_then(|response| ContainerAllocateResponse::decode(&response[..]).ok())
            .ok_or_else(|| Error::InvalidAllocateResponse {
                resource: resource.clone(),
            })
    }

    /// Returns the container's allocation only after it has been written to the checkpoint.
    async fn get_or_allocate(
        &self,
        pod: &Pod,
        request: &DeviceRequest,
    ) -> Result<Allocation, Error> {
        let key = &request.key;
        let existing = self.state.borrow().allocations.get(key).cloned();
        if let Some(allocation) = existing.filter(|allocation| allocation.response.is_some()) {
            self.write_checkpoint().await?;
            return Ok(allocation);
        }
        // An attempt that was cancelled may have left a reservation.
        self.set_allocation(key, None);
        let plugin = self.plugin(&key.resource)?;
        let mut allocation = self.reserve(pod, request, &plugin).await?;
        allocation.response = plugin
            .allocate(allocation.device_ids())
            .await
            .inspect_err(|_| self.set_allocation(key, None))?;
        self.set_allocation(key, Some(allocation.clone()));
        self.write_checkpoint().await?;
        Ok(allocation)
    }

    /// Does not notify subscribers, because the Node's status does not depend on allocations.
    fn set_allocation(&self, key: &AllocationKey, allocation: Option<Allocation>) {
        self.state.send_if_modified(|state| {
            match allocation {
                Some(allocation) => state.allocations.insert(key.clone(), allocation),
                None => state.allocations.remove(key),
            };
            false
        });
    }

    async fn reserve(
        &self,
        pod: &Pod,
        request: &DeviceRequest,
        plugin: &PluginClient,
    ) -> Result<Allocation, Error> {
        let DeviceRequest { key, count } = request;
        loop {
            let candidates = self.state.borrow().candidates(pod, key, *count)?;
            let has_choice = candidates.must_include_device_ids.len() < *count;
            let preferred = if has_choice && plugin.options.get_preferred_allocation_available {
                plugin.get_preferred_allocation(candidates.clone()).await?
            } else {
                Vec::new()
            };
            // Start again if another container has reserved devices during that call.
            let mut reserved = None;
            self.state.send_if_modified(|state| {
                let current = state.candidates(pod, key, *count);
                if current.is_ok_and(|current| current == candidates) {
                    reserved = Some(state.reserve(key.clone(), &candidates, &preferred));
                }
                false
            });
            if let Some(allocation) = reserved {
                return Ok(allocation);
            }
        }
    }

    async fn write_checkpoint(&self) -> Result<(), Error> {
        let state = self.state.clone();
        let lock = self.checkpoint_lock.clone();
        blocking(move || {
            let _guard = lock.lock();
            let content = checkpoint::encode(&state.borrow())?;
            checkpoint::write(&content)
        })
        .await
        .map_err(|cause| Error::WriteCheckpoint {
            path: checkpoint::PATH,
            cause,
        })
    }

    pub(super) async fn write_checkpoint_or_warn(&self) {
        if let Err(error) = self.write_checkpoint().await {
            tracing::warn!("{error}");
        }
    }
}
