//! Finds where the actual resources of a pod and its containers differ from those that admission has allocated.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::PodState;
use super::container::{ContainerKind, ContainerRecord};
use super::inherited_limits::Limits;
use crate::pod::action::ResizeFailure;
use crate::spec::pod_fields::ResizeRestartPolicy;
use crate::spec::resize::{RESIZABLE_RESOURCES, with_resources};
use crate::spec::{PodExt, resources};

/// All that is still to be done to give a pod its allocated resources.
#[derive(Clone, Debug)]
pub(in crate::pod) struct PodResize {
    pub(in crate::pod) containers: Vec<ContainerResize>,
    /// `None` if the pod-level resources stay as they are.
    pub(in crate::pod) pod_level: Option<PodLevelResize>,
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct PodLevelResize {
    pub(in crate::pod) old: Option<ResourceRequirements>,
    pub(in crate::pod) new: Option<ResourceRequirements>,
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct ContainerResize {
    /// The container's spec, with the new resources.
    pub(in crate::pod) spec: Arc<Container>,
    pub(in crate::pod) old_resources: Option<ResourceRequirements>,
    /// These include what the container inherits from the pod.
    pub(in crate::pod) old_memory_limit: Option<i64>,
    pub(in crate::pod) new_memory_limit: Option<i64>,
    inherited_limits: Limits,
    /// False while the container is starting, or has to stop first because of its `resizePolicy`.
    pub(in crate::pod) can_apply_now: bool,
}

/// The request and the limit of each of [`RESIZABLE_RESOURCES`].
fn amounts(resources: Option<&ResourceRequirements>, inherited: Limits) -> [[Option<i64>; 2]; 2] {
    std::array::from_fn(|index| {
        let name = RESIZABLE_RESOURCES[index];
        let limit = resources::limit(resources, name).or(inherited[index]);
        [resources::request(resources, name), limit]
    })
}

impl PodResize {
    pub(in crate::pod) fn is_empty(&self) -> bool {
        self.containers.is_empty() && self.pod_level.is_none()
    }

    /// Whether some part of it can be applied now.
    pub(in crate::pod) fn is_due(&self) -> bool {
        let mut containers = self.containers.iter();
        containers.any(|resize| resize.can_apply_now) || (!self.is_empty() && self.can_finish_now())
    }

    pub(in crate::pod) fn can_finish_now(&self) -> bool {
        self.containers.iter().all(|resize| resize.can_apply_now)
    }

    /// The pod with the resources that it really has, once the containers in `resized` have their new ones.
    pub(in crate::pod) fn actuated_pod(&self, allocated: &Pod, resized: &[String]) -> Pod {
        let pod_level = match &self.pod_level {
            Some(resize) => &resize.old,
            None => &allocated.pod_spec().resources,
        };
        with_resources(allocated, pod_level.clone(), |container| {
            let mut resizes = self.containers.iter();
            match resizes.find(|resize| resize.spec.name == container.name) {
                Some(resize) if !resized.contains(&container.name) => resize.old_resources.clone(),
                _ => container.resources.clone(),
            }
        })
    }
}

impl PodState {
    pub(in crate::pod) fn resize(&self) -> PodResize {
        let old = &self.actuated_pod_resources;
        let new = &self.pod.pod_spec().resources;
        let differs = amounts(old.as_ref(), [None; 2]) != amounts(new.as_ref(), [None; 2]);
        let containers = self.containers.iter();
        PodResize {
            containers: containers.filter_map(ContainerRecord::resize).collect(),
            pod_level: differs.then(|| PodLevelResize {
                old: old.clone(),
                new: new.clone(),
            }),
        }
    }

    pub(super) fn resize_ended(&mut self, failure: Option<ResizeFailure>) {
        let Some(resize) = self.resize_in_progress.take() else {
            return;
        };
        for change in &resize.containers {
            let name = &change.spec.name;
            let succeeded = match &failure {
                Some(failure) => failure.resized.contains(name),
                None => change.can_apply_now,
            };
            if succeeded && let Some(container) = self.container_mut(name) {
                container.resize_succeeded(change);
            }
        }
        if failure.is_none()
            && resize.can_finish_now()
            && let Some(pod_level) = resize.pod_level
        {
            self.actuated_pod_resources = pod_level.new;
        }
        self.resize_error = failure.map(|failure| failure.message);
    }
}

impl ContainerRecord {
    pub(in crate::pod) fn is_resizing(&self) -> bool {
        self.changed_resources().next().is_some()
    }

    /// The resize that the container needs, if any.
    fn resize(&self) -> Option<ContainerResize> {
        let [_, [_, old_memory_limit]] = self.actuated_amounts();
        let [_, [_, new_memory_limit]] = self.allocated_amounts();
        let must_stop_first = || self.running().is_some() && self.must_restart_to_resize();
        self.is_resizing().then(|| ContainerResize {
            spec: self.spec.clone(),
            old_resources: self.actuated_resources.clone(),
            old_memory_limit,
            new_memory_limit,
            inherited_limits: self.inherited_limits.allocated,
            can_apply_now: self.starting.is_none() && !must_stop_first(),
        })
    }

    fn resize_succeeded(&mut self, resize: &ContainerResize) {
        self.inherited_limits.actuated = resize.inherited_limits;
        self.actuated_resources = resize.spec.resources.clone();
        self.backoff_exempt_id = self.latest.as_ref().map(|instance| instance.id.clone());
    }

    pub(super) fn must_restart_to_resize(&self) -> bool {
        let policies = self.spec.resize_policy.as_deref().unwrap_or_default();
        self.changed_resources().any(|name| {
            policies.iter().any(|policy| {
                policy.resource_name == name
                    && ResizeRestartPolicy::parse(&policy.restart_policy)
                        == Some(ResizeRestartPolicy::RestartContainer)
            })
        })
    }

    fn changed_resources(&self) -> impl Iterator<Item = &'static str> {
        let is_resizable = self.kind != ContainerKind::Ephemeral;
        let pairs = self
            .actuated_amounts()
            .into_iter()
            .zip(self.allocated_amounts());
        RESIZABLE_RESOURCES
            .into_iter()
            .zip(pairs)
            .filter(move |(_, (actuated, allocated))| is_resizable && actuated != allocated)
            .map(|(name, _)| name)
    }

    fn actuated_amounts(&self) -> [[Option<i64>; 2]; 2] {
        amounts(
            self.actuated_resources.as_ref(),
            self.inherited_limits.actuated,
        )
    }

    fn allocated_amounts(&self) -> [[Option<i64>; 2]; 2] {
        amounts(
            self.spec.resources.as_ref(),
            self.inherited_limits.allocated,
        )
    }
}
