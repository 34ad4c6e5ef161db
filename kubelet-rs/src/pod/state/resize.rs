//! Which containers have other resources than the pod was granted.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, ResourceRequirements};

use super::{ChoreFailure, PodState, Role, Slot};
use crate::spec::demand;

#[derive(Clone, Debug)]
pub(in crate::pod) struct Resize {
    pub(in crate::pod) container: Arc<Container>,
    pub(in crate::pod) from: Option<ResourceRequirements>,
    /// A container that has to restart for it is resized between its two runs.
    pub(in crate::pod) is_due: bool,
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
    pub(in crate::pod) fn resizes(&self) -> Vec<Resize> {
        let resize = |slot: &Slot| Resize {
            container: slot.spec.clone(),
            from: slot.applied.clone(),
            is_due: slot.starting.is_none()
                && !(slot.running().is_some() && slot.must_restart_to_resize()),
        };
        self.slots
            .iter()
            .filter(|slot| slot.is_resizing())
            .map(resize)
            .collect()
    }

    pub(in crate::pod) fn due_resizes(&self) -> Vec<Resize> {
        self.resizes()
            .into_iter()
            .filter(|resize| resize.is_due)
            .collect()
    }

    pub(super) fn resize_ended(&mut self, failure: Option<ChoreFailure>) {
        for Resize { container, .. } in std::mem::take(&mut self.resizing) {
            let is_done = failure
                .as_ref()
                .is_none_or(|failure| failure.resized.contains(&container.name));
            if let Some(slot) = self.slot_mut(&container.name).filter(|_| is_done) {
                slot.applied = container.resources.clone();
                slot.spared_run = slot.latest.as_ref().map(|run| run.id.clone());
            }
        }
        self.resize_problem = failure.map(|failure| failure.message);
    }
}
