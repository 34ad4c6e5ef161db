//! Decides whether an admitted pod may be resized to what its spec now asks for.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod};

use super::Admission;
use super::fit::{self, Allocation};
use super::rejection::Rejection;
use crate::spec::PodExt;
use crate::spec::api_values::RejectionReason;
use crate::spec::resize::with_resources;

impl Admission {
    /// Allocates the desired resources if they fit. Returns the pod with the resources that it then has, and why the
    /// resize is pending if they do not fit.
    pub(crate) fn allocate(&mut self, desired: &Arc<Pod>) -> (Arc<Pod>, Option<Rejection>) {
        let uid = desired.pod_uid();
        let Some(allocated) = self
            .allocations
            .get(&uid)
            .map(|allocation| allocation.pod.clone())
        else {
            return (desired.clone(), None);
        };
        if Arc::ptr_eq(&allocated, desired) {
            return (allocated, None);
        }
        let pod_level = &allocated.pod_spec().resources;
        let is_unchanged = *pod_level == desired.pod_spec().resources
            && allocated
                .init_and_regular_containers()
                .map(|container| &container.resources)
                .eq(desired
                    .init_and_regular_containers()
                    .map(|container| &container.resources));
        let rejection = if is_unchanged {
            None
        } else {
            self.check_static_resize(&allocated, desired)
                .or_else(|| self.check_resize(desired))
        };
        let pod = match rejection {
            None => desired.clone(),
            Some(_) => {
                let allocated_resources = |container: &Container| {
                    allocated
                        .init_and_regular_containers()
                        .find(|old| old.name == container.name)?
                        .resources
                        .clone()
                };
                Some(with_resources(
                    desired,
                    pod_level.clone(),
                    allocated_resources,
                ))
                .filter(|pod| *pod != *allocated)
                .map_or_else(|| allocated.clone(), Arc::new)
            }
        };
        self.set_allocation(&pod);
        (pod, rejection)
    }

    /// Only CPU and memory can be resized, so the Node's extended resources are not needed.
    fn check_resize(&self, desired: &Arc<Pod>) -> Option<Rejection> {
        let allocation = Allocation::of(desired);
        let allocatable = &self.machine.allocatable;
        let others = self
            .allocations
            .iter()
            .filter(|(uid, _)| **uid != desired.pod_uid())
            .map(|(_, allocation)| allocation);
        let exceeds_node = |name: &str| {
            let requested = allocation.requests.get(name)?;
            let capacity = allocatable.get(name)?;
            (requested > capacity).then(|| Rejection {
                reason: RejectionReason::Infeasible,
                message: format!(
                    "Node didn't have enough capacity: {name}, requested: {requested}, \
                     capacity: {capacity}"
                ),
            })
        };
        ["memory", "cpu"]
            .into_iter()
            .find_map(exceeds_node)
            .or_else(|| {
                let Rejection { message, .. } =
                    fit::check_resources(&allocation, others, allocatable).err()?;
                Some(Rejection {
                    reason: RejectionReason::Deferred,
                    message,
                })
            })
    }
}
