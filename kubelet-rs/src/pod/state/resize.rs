//! Which containers have other resources than the pod was granted.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, ResourceRequirements};

use super::{PodState, Role, Slot};
use crate::spec::demand;

#[derive(Clone, Debug)]
pub(in crate::pod) struct Resize {
    pub(in crate::pod) container: Arc<Container>,
    pub(in crate::pod) from: Option<ResourceRequirements>,
}

impl Slot {
    pub(in crate::pod) fn is_resizing(&self) -> bool {
        self.changed_resources().next().is_some()
    }

    pub(super) fn must_restart_to_resize(&self) -> bool {
        let policies = self.spec.resize_policy.as_deref().unwrap_or_default();
        self.changed_resources().any(|name| {
            policies.iter().any(|policy| {
                policy.resource_name == name && policy.restart_policy == "RestartContainer"
            })
        })
    }

    fn changed_resources(&self) -> impl Iterator<Item = &'static str> {
        let amounts = |resources: &Option<ResourceRequirements>, name| {
            (
                demand::request(resources.as_ref(), name),
                demand::limit(resources.as_ref(), name),
            )
        };
        let can_change = matches!(self.role, Role::Regular | Role::Sidecar);
        ["cpu", "memory"].into_iter().filter(move |name| {
            can_change && amounts(&self.applied, name) != amounts(&self.spec.resources, name)
        })
    }
}

impl PodState {
    /// What can be resized now. A container that has to restart for it is resized between its two runs.
    pub(in crate::pod) fn due_resizes(&self) -> Vec<Resize> {
        let is_due = |slot: &&Slot| {
            slot.is_resizing()
                && slot.starting.is_none()
                && !(slot.running().is_some() && slot.must_restart_to_resize())
        };
        self.slots
            .iter()
            .filter(is_due)
            .map(|slot| Resize {
                container: slot.spec.clone(),
                from: slot.applied.clone(),
            })
            .collect()
    }

    pub(super) fn resize_ended(&mut self, problem: Option<String>) {
        for resize in std::mem::take(&mut self.resizing)
            .into_iter()
            .filter(|_| problem.is_none())
        {
            if let Some(slot) = self.slot_mut(&resize.container.name) {
                slot.applied = resize.container.resources.clone();
            }
        }
        self.resize_problem = problem;
    }
}
