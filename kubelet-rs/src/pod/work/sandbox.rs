//! Makes a pod's sandbox, with the cgroup and the folders that it needs.

use tokio_util::sync::CancellationToken;

use super::{Worker, blocking};
use crate::events::Severity;
use crate::resources::user_namespaces;
use crate::runtime::translate::{self, Placement, dns};
use crate::runtime::{Observed, cri};
use crate::spec::PodExt;

impl Worker {
    /// A pod that ends while it waits gets none.
    pub(super) async fn create_sandbox_in_turn(
        &self,
        observed: &Observed,
        ending: &CancellationToken,
    ) -> Result<(), String> {
        match ending
            .run_until_cancelled(self.context.devices.allocate(&self.pod))
            .await
        {
            Some(allocated) => {
                allocated.map_err(|problem| format!("cannot allocate devices: {problem}"))?
            }
            None => return Ok(()),
        }
        let creation = self.create_sandbox(observed);
        if self.pod.is_critical() {
            return creation.await;
        }
        self.context
            .sandbox_turns
            .run(ending, creation)
            .await
            .unwrap_or(Ok(()))
    }

    async fn create_sandbox(&self, observed: &Observed) -> Result<(), String> {
        let (context, pod) = (&self.context, &self.pod);
        if !observed.sandboxes.is_empty() {
            context.recorder.normal(
                pod,
                "SandboxChanged",
                "Pod sandbox changed, it will be killed and re-created.",
            );
        }
        let handler = self.inputs.runtime_handler(pod).await?;
        if pod.pod_spec().host_users == Some(false)
            && !context.facts().runtime.features(&handler).user_namespaces
        {
            return Err(
                "spec.hostUsers is false, but the container runtime does not support user namespaces".to_owned()
            );
        }
        for (folder, mode) in [
            (self.folder().path(), 0o750),
            (self.log_folder().path(), 0o755),
        ] {
            tokio::fs::DirBuilder::new()
                .recursive(true)
                .mode(mode)
                .create(folder)
                .await
                .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
        }
        context
            .cgroups
            .ensure_pod(pod)
            .await
            .map_err(|error| error.to_string())?;
        let attempt = observed
            .sandboxes
            .first()
            .map_or(0, |last| last.attempt.saturating_add(1));
        let (config, warnings) = self.sandbox_config(attempt).await?;
        for (reason, message) in warnings {
            context.recorder.warning(pod, reason, message);
            if reason == dns::MISSING_CLUSTER_DNS {
                context
                    .recorder
                    .node(Severity::Warning, reason, dns::NO_CLUSTER_DNS);
            }
        }
        context
            .runtime
            .uninterrupted(context.runtime.run_sandbox(config, handler))
            .await
            .map_err(|error| error.to_string())
    }

    pub(super) async fn sandbox_config(
        &self,
        attempt: u32,
    ) -> Result<(cri::PodSandboxConfig, Vec<dns::Warning>), String> {
        let context = &self.context;
        let host_resolv_conf = match &context.config.resolv_conf {
            Some(path) => tokio::fs::read(path)
                .await
                .map_err(|error| format!("cannot read {}: {error}", path.display()))?,
            None => Vec::new(),
        };
        let placement = Placement {
            attempt,
            cgroup: &context.cgroups.pod_path(&self.pod),
            host_resolv_conf: &String::from_utf8_lossy(&host_resolv_conf),
            user_ids: self.user_ids().await?,
        };
        translate::sandbox(&self.pod, context.host(&context.facts()), &placement)
    }

    pub(super) async fn user_ids(&self) -> Result<Option<cri::IdMapping>, String> {
        if self.pod.pod_spec().host_users != Some(false) {
            return Ok(None);
        }
        let (root_dir, uid) = (
            self.context.config.root_dir.clone(),
            self.pod.pod_uid().to_owned(),
        );
        let allocated = blocking(move || user_namespaces::allocate(&root_dir, &uid)).await;
        allocated
            .map(Some)
            .map_err(|error| format!("cannot give the pod a user namespace: {error}"))
    }
}
