//! Whether an admitted pod may have the resources that its spec now asks for.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::fit::{self, Claim};
use super::{Admission, Rejection};
use crate::spec::{PodExt, is_mid_resize, with_resources};

impl Admission {
    /// The pod with the resources that it is granted, and why those are not what it asks for.
    pub(crate) fn allocate(&mut self, wanted: &Arc<Pod>) -> (Arc<Pod>, Option<Rejection>) {
        let uid = wanted.pod_uid();
        let Some(granted) = self.claims.get(uid).map(|claim| claim.pod.clone()) else {
            return (wanted.clone(), None);
        };
        if Arc::ptr_eq(&granted, wanted) {
            return (granted, None);
        }
        let is_unchanged = granted
            .declared_containers()
            .map(|c| &c.resources)
            .eq(wanted.declared_containers().map(|c| &c.resources));
        let refusal = if is_unchanged {
            None
        } else {
            self.refusal(wanted)
        };
        let pod = match refusal {
            None => wanted.clone(),
            Some(_) => {
                let of = |container: &Container| {
                    granted
                        .declared_containers()
                        .find(|old| old.name == container.name)?
                        .resources
                        .clone()
                };
                Some(with_resources(wanted, of))
                    .filter(|pod| *pod != *granted)
                    .map_or_else(|| granted.clone(), Arc::new)
            }
        };
        self.hold(&pod);
        (pod, refusal)
    }

    /// Only CPU and memory can change, so the machine's own figures decide.
    fn refusal(&self, wanted: &Arc<Pod>) -> Option<Rejection> {
        let (claim, allocatable) = (Claim::of(wanted), &self.machine.allocatable);
        let others = self
            .claims
            .iter()
            .filter(|(uid, _)| *uid != wanted.pod_uid())
            .map(|(_, claim)| claim);
        let exceeds_node = |name: &str| {
            let (requested, capacity) = (claim.requests.get(name)?, allocatable.get(name)?);
            (requested > capacity).then(|| Rejection {
                reason: "Infeasible".to_owned(),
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
                    fit::check_resources(&claim, others, allocatable).err()?;
                Some(Rejection {
                    reason: "Deferred".to_owned(),
                    message,
                })
            })
    }
}

/// The pod with what an earlier daemon had granted it, by its status.
pub(super) fn as_last_granted(pod: &Arc<Pod>) -> Arc<Pod> {
    let granted = |container: &Container| {
        let status = pod.container_status(&container.name)?;
        Some(ResourceRequirements {
            requests: status.allocated_resources.clone(),
            ..status.resources.clone()?
        })
    };
    if is_mid_resize(pod) {
        Arc::new(with_resources(pod, |container| {
            granted(container).or(container.resources.clone())
        }))
    } else {
        pod.clone()
    }
}
