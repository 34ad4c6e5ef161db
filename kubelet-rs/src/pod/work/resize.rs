//! Gives running containers, and the pod's cgroup, new amounts of CPU and memory.

use k8s_openapi::api::core::v1::{Container, Pod};
use serde_json::{Value, json};

use super::Worker;
use crate::pod::state::{ChoreFailure, Resize};
use crate::runtime::{Observed, cri, translate};
use crate::spec::{PodExt, demand, with_resources};

impl Worker {
    /// Once no container is left to resize.
    pub(super) fn tell_if_resized(&self, resizes: &[Resize]) {
        if resizes.iter().any(|resize| !resize.is_due) {
            return;
        }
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
        self.context
            .recorder
            .normal(&self.pod, "ResizeCompleted", message);
    }

    /// The pod's cgroup grows first and shrinks last, so that it is never smaller than what it holds. One container
    /// that cannot be resized holds up no other.
    pub(super) async fn resize(
        &self,
        resizes: &[Resize],
        observed: &Observed,
    ) -> Result<(), ChoreFailure> {
        let cgroups = &self.context.cgroups;
        cgroups
            .ensure_room_for_both(&self.as_applied(resizes, &[]), &self.pod)
            .await?;
        let mut resized = Vec::new();
        let mut problems = Vec::new();
        for resize in resizes.iter().filter(|resize| resize.is_due) {
            let name = &resize.container.name;
            let outcome = match observed.runs(name).find(|run| run.is_running()) {
                Some(run) => self.resize_container(resize, &run.id).await,
                None => Ok(()),
            };
            match outcome {
                Ok(()) => resized.push(name.clone()),
                Err(problem) => problems.push(problem),
            }
        }
        cgroups
            .ensure_pod(&self.as_applied(resizes, &resized))
            .await?;
        if problems.is_empty() {
            return Ok(());
        }
        Err(ChoreFailure {
            message: problems.join("; "),
            resized,
        })
    }

    /// The pod with the resources that its containers really have, once these have been resized.
    fn as_applied(&self, resizes: &[Resize], resized: &[String]) -> Pod {
        with_resources(&self.pod, |container| {
            let is_pending = |resize: &&Resize| {
                resize.container.name == container.name && !resized.contains(&container.name)
            };
            resizes
                .iter()
                .find(is_pending)
                .map_or(&container.resources, |resize| &resize.from)
                .clone()
        })
    }

    async fn resize_container(
        &self,
        Resize {
            container, from, ..
        }: &Resize,
        id: &str,
    ) -> Result<(), String> {
        let (runtime, container_id) = (&self.context.runtime, id.to_owned());
        let [old, new] = [from, &container.resources]
            .map(|resources| demand::limit(resources.as_ref(), "memory").unwrap_or(i64::MAX));
        // On cgroup v2 the kernel would accept a limit below the use, and kill the container.
        if new < old {
            let request = cri::ContainerStatsRequest {
                container_id: container_id.clone(),
            };
            let reply = runtime
                .call(request)
                .await
                .map_err(|error| error.to_string())?;
            let used = reply
                .stats
                .and_then(|stats| stats.memory?.working_set_bytes)
                .map_or(0, |bytes| bytes.value);
            if used >= new.unsigned_abs() {
                let name = &container.name;
                return Err(format!(
                    "attempting to set container {name:?} memory limit ({new}) below current usage ({used})"
                ));
            }
        }
        let linux = Some(translate::resources::container(
            &self.pod,
            container,
            self.context.host(&self.context.facts()),
        ));
        let request = cri::UpdateContainerResourcesRequest {
            container_id,
            linux,
            ..Default::default()
        };
        let updated = runtime.call(request).await;
        updated.map(drop).map_err(|error| error.to_string())
    }
}
