//! The health of a pod's devices, as `allocatedResourcesStatus` shows it. No I/O.

use k8s_openapi::api::core::v1::{ResourceHealth, ResourceStatus};

use super::state::DeviceState;
use crate::ids::PodUid;

impl DeviceState {
    /// One entry for each resource of which the container has devices.
    pub(super) fn allocated_resources_status(
        &self,
        pod_uid: &PodUid,
        container: &str,
    ) -> Vec<ResourceStatus> {
        let allocations = self.allocations.iter().filter(|(key, allocation)| {
            key.pod_uid == *pod_uid && key.container == container && allocation.response.is_some()
        });
        let statuses = allocations.map(|(key, allocation)| {
            let describe = |id: String| ResourceHealth {
                health: Some(self.health(&key.resource, &id).to_owned()),
                message: None,
                resource_id: id,
            };
            ResourceStatus {
                name: key.resource.clone(),
                resources: Some(allocation.device_ids().into_iter().map(describe).collect()),
            }
        });
        statuses.collect()
    }

    fn health(&self, resource: &str, id: &str) -> &'static str {
        let mut devices = self.devices.get(resource).into_iter().flatten();
        match devices.find(|device| device.id == id) {
            Some(device) if device.is_healthy() => "Healthy",
            Some(device) if !device.health.is_empty() => "Unhealthy",
            // The plugin has gone, has not registered again, or no longer lists the device.
            _ => "Unknown",
        }
    }
}
