//! Resizes running containers and the pod's cgroup in place.

use component::features::Release;
use k8s_openapi::api::core::v1::Pod;
use tonic::Code;

use super::Executor;
use super::error::ResizeError;
use crate::ids::ContainerId;
use crate::pod::action::ResizeFailure;
use crate::pod::state::{ContainerResize, PodResize};
use crate::runtime::{self, RuntimePodStatus, cri, translate};
use crate::spec::{PodExt, resources};

impl Executor {
    /// Applies what is due of the resize. A container that cannot be resized does not hold up the others.
    ///
    /// The pod's cgroup grows first and shrinks last, so that it is never smaller than its containers.
    pub(super) async fn resize(
        &self,
        resize: &PodResize,
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), ResizeFailure> {
        let refusal = self.check_resize(resize, runtime_status).await.err();
        let running = |change: &ContainerResize| {
            let mut instances = runtime_status.instances_of(&change.spec.name);
            instances
                .find(|instance| instance.is_running())
                .map(|instance| instance.id.clone())
        };
        // A container that is stopped cannot start until it is resized, so a refusal holds back only the others.
        let mut due: Vec<_> = resize.containers.iter().collect();
        due.retain(|change| {
            change.can_apply_now && (refusal.is_none() || running(change).is_none())
        });
        let cgroups = &self.context.cgroups;
        if refusal.is_none() || !due.is_empty() {
            let actuated = resize.actuated_pod(&self.pod, &[]);
            let raised =
                cgroups.raise_limits_for_resize(&actuated, &self.pod, self.lifts_cpu_quota());
            raised.await.map_err(ResizeError::from)?;
        }
        let mut resized = Vec::new();
        let mut errors = Vec::from_iter(refusal.as_ref().map(ResizeError::to_string));
        for change in due {
            let name = &change.spec.name;
            let outcome = match running(change) {
                Some(id) => self.resize_container(change, &id).await,
                None => Ok(()),
            };
            match outcome {
                Ok(()) => resized.push(name.clone()),
                Err(error) => errors.push(error.to_string()),
            }
        }
        let shrunk = match &resize.pod_level {
            _ if refusal.is_some() => None,
            _ if resized.len() == resize.containers.len() => Some(Pod::clone(&self.pod)),
            Some(_) => None,
            None => Some(resize.actuated_pod(&self.pod, &resized)),
        };
        if let Some(pod) = shrunk {
            cgroups
                .ensure_pod(&pod, self.lifts_cpu_quota())
                .await
                .map_err(ResizeError::from)?;
        }
        if errors.is_empty() {
            return Ok(());
        }
        Err(ResizeFailure {
            message: errors.join("; "),
            resized,
        })
    }

    async fn check_resize(
        &self,
        resize: &PodResize,
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), ResizeError> {
        if let Some(change) = &resize.pod_level
            && let Some(limit) = lowered_limit(
                resources::limit(change.old.as_ref(), "memory"),
                resources::limit(change.new.as_ref(), "memory"),
            )
        {
            let mut usage = 0;
            for instance in runtime_status
                .containers
                .iter()
                .filter(|one| one.is_running())
            {
                usage += self.working_set(&instance.id).await?;
            }
            if usage >= limit.unsigned_abs() {
                return Err(ResizeError::PodLimitBelowUsage { limit, usage });
            }
        }
        self.update_sandbox_resources(runtime_status).await
    }

    /// Tells the runtime, and through it NRI plugins and virtual machines. From 1.36 it may refuse the resize.
    async fn update_sandbox_resources(
        &self,
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), ResizeError> {
        let Some(sandbox) = runtime_status.ready_sandbox() else {
            return Ok(());
        };
        let context = &self.context;
        let node_state = context.node_state();
        let host = context.host(&node_state);
        let request = cri::UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: sandbox.id.to_string(),
            overhead: Some(translate::resources::overhead(&self.pod, host)),
            resources: Some(translate::resources::sandbox(
                &self.pod,
                host,
                self.lifts_cpu_quota(),
            )),
        };
        match context.runtime.call(request).await {
            Err(error) if is_unimplemented(&error) => {}
            Err(error) if context.config.features.release >= Release::V1_36 => {
                return Err(ResizeError::RejectedByRuntime(error));
            }
            Err(error) => tracing::warn!(%error, "cannot tell the runtime of a resize"),
            Ok(_) => {}
        }
        Ok(())
    }

    async fn resize_container(
        &self,
        change: &ContainerResize,
        id: &ContainerId,
    ) -> Result<(), ResizeError> {
        let context = &self.context;
        let container = &change.spec;
        if let Some(limit) = lowered_limit(change.old_memory_limit, change.new_memory_limit) {
            let usage = self.working_set(id).await?;
            if usage >= limit.unsigned_abs() {
                let name = container.name.clone();
                return Err(ResizeError::LimitBelowUsage { name, limit, usage });
            }
        }
        // The cpuset is left out, so that this call cannot undo a change of the shared pool.
        let pinning = context
            .allocator
            .pinning(&self.pod.pod_uid(), &container.name);
        let pinning = translate::Pinning {
            cpus: String::new(),
            ..pinning
        };
        let resources = translate::resources::container(
            &self.pod,
            container,
            context.host(&context.node_state()),
            &pinning,
        );
        let request = cri::UpdateContainerResourcesRequest {
            container_id: id.to_string(),
            linux: Some(resources),
        };
        context.runtime.call(request).await?;
        Ok(())
    }

    async fn working_set(&self, id: &ContainerId) -> Result<u64, runtime::Error> {
        let request = cri::ContainerStatsRequest {
            container_id: id.to_string(),
        };
        let stats = self.context.runtime.call(request).await?.stats;
        let working_set = stats.and_then(|stats| stats.memory?.working_set_bytes);
        Ok(working_set.map_or(0, |bytes| bytes.value))
    }
}

/// No container counts as resized, so that the retry does all of it again.
impl From<ResizeError> for ResizeFailure {
    fn from(error: ResizeError) -> Self {
        Self {
            message: error.to_string(),
            resized: Vec::new(),
        }
    }
}

/// The new memory limit, if it has to be checked against the usage. On cgroup v2 the kernel accepts a limit below
/// that, and then kills the container.
fn lowered_limit(old: Option<i64>, new: Option<i64>) -> Option<i64> {
    new.filter(|new| *new < old.unwrap_or(i64::MAX))
}

/// containerd 2.1 and 2.2 have the method, and answer it with an ordinary error.
fn is_unimplemented(error: &runtime::Error) -> bool {
    error.code == Code::Unimplemented
        || (error.code == Code::Unknown && error.message.contains("not implemented"))
}
