//! Gives running containers, and the pod's cgroup, new amounts of CPU and memory.

use k8s_openapi::api::core::v1::Container;

use super::Worker;
use crate::pod::state::Resize;
use crate::runtime::{Observed, cri, translate};
use crate::spec::demand;

impl Worker {
    /// The pod's cgroup grows first and shrinks last, so that it is never smaller than what it holds.
    pub(super) async fn resize(
        &self,
        resizes: &[Resize],
        observed: &Observed,
    ) -> Result<(), String> {
        let cgroups = &self.context.cgroups;
        let before = |container: &Container| {
            resizes
                .iter()
                .find(|resize| resize.container.name == container.name)
                .map(|resize| resize.from.clone())
        };
        let old_pod = crate::spec::with_resources(&self.pod, |container| {
            before(container).unwrap_or(container.resources.clone())
        });
        cgroups
            .ensure_room_for_both(&old_pod, &self.pod)
            .await
            .map_err(|error| error.to_string())?;
        for resize in resizes {
            if let Some(run) = observed
                .runs(&resize.container.name)
                .find(|run| run.is_running())
            {
                self.resize_container(resize, &run.id).await?;
            }
        }
        cgroups
            .ensure_pod(&self.pod)
            .await
            .map_err(|error| error.to_string())
    }

    async fn resize_container(
        &self,
        Resize { container, from }: &Resize,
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
