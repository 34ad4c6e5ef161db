//! Resizes running containers and the pod's cgroup in place.

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::{Value, json};

use super::Executor;
use super::error::ResizeContainerError;
use crate::ids::ContainerId;
use crate::pod::action::ResizeFailure;
use crate::pod::state::ContainerResize;
use crate::resources::cgroups;
use crate::runtime::{RuntimePodStatus, cri, translate};
use crate::spec::api_values::EventReason;
use crate::spec::{PodExt, resources, with_container_resources};

impl Executor {
    /// Applies the resizes that are due. A container that cannot be resized does not hold up the others.
    ///
    /// The pod's cgroup grows first and shrinks last, so that it is never smaller than its containers.
    pub(super) async fn resize(
        &self,
        resizes: &[ContainerResize],
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), ResizeFailure> {
        let cgroups = &self.context.cgroups;
        cgroups
            .raise_limits_for_resize(&self.actuated_pod(resizes, &[]), &self.pod)
            .await
            .map_err(cgroup_failure)?;
        let mut resized = Vec::new();
        let mut errors = Vec::new();
        for resize in resizes.iter().filter(|resize| resize.can_apply_now) {
            let name = &resize.spec.name;
            let outcome = match runtime_status
                .instances_of(name)
                .find(|instance| instance.is_running())
            {
                Some(instance) => self.resize_container(resize, &instance.id).await,
                None => Ok(()),
            };
            match outcome {
                Ok(()) => resized.push(name.clone()),
                Err(error) => errors.push(error.to_string()),
            }
        }
        cgroups
            .ensure_pod(&self.actuated_pod(resizes, &resized))
            .await
            .map_err(cgroup_failure)?;
        if errors.is_empty() {
            return Ok(());
        }
        Err(ResizeFailure {
            message: errors.join("; "),
            resized,
        })
    }

    pub(super) fn record_resize_completed(&self) {
        let describe = |container: &Container| {
            let resources = container.resources.clone().unwrap_or_default();
            json!({"name": container.name, "resources": resources})
        };
        let list = |containers: &[Container]| Value::from_iter(containers.iter().map(describe));
        let inits = match self.pod.init_containers() {
            [] => String::new(),
            inits => format!(r#""initContainers":{},"#, list(inits)),
        };
        let regular = list(&self.pod.pod_spec().containers);
        let message = format!(r#"Pod resize completed: {{{inits}"containers":{regular}}}"#);
        self.pod_event(EventReason::ResizeCompleted, message);
    }

    /// The pod with the resources that its containers really have, once those named in `resized` have their new ones.
    fn actuated_pod(&self, resizes: &[ContainerResize], resized: &[String]) -> Pod {
        with_container_resources(&self.pod, |container| {
            match resizes
                .iter()
                .find(|resize| resize.spec.name == container.name)
            {
                Some(resize) if !resized.contains(&container.name) => resize.old_resources.clone(),
                _ => container.resources.clone(),
            }
        })
    }

    async fn resize_container(
        &self,
        resize: &ContainerResize,
        id: &ContainerId,
    ) -> Result<(), ResizeContainerError> {
        let context = &self.context;
        let container = &resize.spec;
        let limit = memory_limit(container.resources.as_ref());
        // On cgroup v2 the kernel accepts a limit below the current usage, and then kills the container.
        if limit < memory_limit(resize.old_resources.as_ref()) {
            let request = cri::ContainerStatsRequest {
                container_id: id.to_string(),
            };
            let stats = context.runtime.call(request).await?.stats;
            let working_set = stats.and_then(|stats| stats.memory?.working_set_bytes);
            let usage = working_set.map_or(0, |bytes| bytes.value);
            if usage >= limit.unsigned_abs() {
                let name = container.name.clone();
                return Err(ResizeContainerError::LimitBelowUsage { name, limit, usage });
            }
        }
        let resources = translate::resources::container(
            &self.pod,
            container,
            context.host(&context.node_state()),
        );
        let request = cri::UpdateContainerResourcesRequest {
            container_id: id.to_string(),
            linux: Some(resources),
        };
        context.runtime.call(request).await?;
        Ok(())
    }
}

/// No container counts as resized, so that the retry updates the cgroup again.
fn cgroup_failure(error: cgroups::Error) -> ResizeFailure {
    ResizeFailure {
        message: error.to_string(),
        resized: Vec::new(),
    }
}

fn memory_limit(resources: Option<&ResourceRequirements>) -> i64 {
    resources::limit(resources, "memory").unwrap_or(i64::MAX)
}
