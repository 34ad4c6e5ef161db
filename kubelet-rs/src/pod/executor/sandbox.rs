//! Creates a pod's sandbox, with the devices, directories and cgroup that it needs.

use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::Executor;
use super::error::{CreateSandboxError, SandboxConfigError};
use crate::events::EventType;
use crate::resources::user_namespaces;
use crate::runtime::translate::{self, SandboxOptions, dns};
use crate::runtime::{RuntimePodStatus, cri};
use crate::spec::PodExt;
use crate::spec::api_values::EventReason;

const POD_DIR_MODE: u32 = 0o750;
const LOG_DIR_MODE: u32 = 0o755;

impl Executor {
    /// Succeeds without a sandbox if the pod begins to terminate while it waits for devices or for the limiter.
    /// Critical pods bypass the limiter.
    pub(super) async fn create_sandbox(
        &self,
        runtime_status: &RuntimePodStatus,
        terminating: &CancellationToken,
    ) -> Result<(), CreateSandboxError> {
        let context = &self.context;
        context.allocator.write_checkpoints().await?;
        let Some(allocated) = terminating
            .run_until_cancelled(context.devices.allocate(&self.pod))
            .await
        else {
            return Ok(());
        };
        allocated.map_err(CreateSandboxError::AllocateDevices)?;
        let creation = self.run_sandbox(runtime_status);
        if self.pod.is_critical() {
            return creation.await;
        }
        let created = context.sandbox_limiter.run(terminating, creation).await;
        created.unwrap_or(Ok(()))
    }

    async fn run_sandbox(
        &self,
        runtime_status: &RuntimePodStatus,
    ) -> Result<(), CreateSandboxError> {
        let context = &self.context;
        let pod = &self.pod;
        if !runtime_status.sandboxes.is_empty() {
            let message = "Pod sandbox changed, it will be killed and re-created.";
            self.pod_event(EventReason::SandboxChanged, message);
        }
        let handler = self.inputs.runtime_handler(pod).await?;
        if self.uses_user_namespace()
            && !context
                .node_state()
                .runtime
                .handler_features(&handler)
                .user_namespaces
        {
            return Err(CreateSandboxError::UserNamespacesUnsupported);
        }
        create_directory(self.pod_dir().path(), POD_DIR_MODE).await?;
        create_directory(self.log_dir().path(), LOG_DIR_MODE).await?;
        context
            .cgroups
            .ensure_pod(pod, self.lifts_cpu_quota())
            .await?;
        let attempt = runtime_status
            .sandboxes
            .first()
            .map_or(0, |last| last.attempt.saturating_add(1));
        let (config, warnings) = self.sandbox_config(attempt).await?;
        for warning in warnings {
            let reason = warning.reason();
            context.recorder.pod_warning(pod, reason, warning.message());
            if matches!(warning, dns::Warning::MissingClusterDns(_)) {
                context.recorder.node_event(
                    EventType::Warning,
                    reason,
                    dns::MISSING_CLUSTER_DNS_MESSAGE,
                );
            }
        }
        let runtime = &context.runtime;
        Ok(runtime
            .track_creation(runtime.run_sandbox(config, handler))
            .await?)
    }

    pub(super) async fn sandbox_config(
        &self,
        attempt: u32,
    ) -> Result<(cri::PodSandboxConfig, Vec<dns::Warning>), SandboxConfigError> {
        let id_mapping = self.user_id_mapping().await?;
        self.sandbox_config_with(attempt, id_mapping).await
    }

    pub(super) async fn sandbox_config_with(
        &self,
        attempt: u32,
        id_mapping: Option<cri::IdMapping>,
    ) -> Result<(cri::PodSandboxConfig, Vec<dns::Warning>), SandboxConfigError> {
        let context = &self.context;
        let host_resolv_conf =
            match &context.config.resolv_conf {
                Some(path) => tokio::fs::read(path).await.map_err(|cause| {
                    SandboxConfigError::ReadResolvConf {
                        path: path.clone(),
                        cause,
                    }
                })?,
                None => Vec::new(),
            };
        let placement = SandboxOptions {
            attempt,
            cgroup_parent: &context.cgroups.pod_path(&self.pod),
            host_resolv_conf: &String::from_utf8_lossy(&host_resolv_conf),
            lifts_cpu_quota: self.lifts_cpu_quota(),
            id_mapping,
        };
        Ok(translate::sandbox_config(
            &self.pod,
            context.host(&context.node_state()),
            &placement,
        )?)
    }

    /// The ID range of the pod's user namespace, which the first call allocates.
    pub(super) async fn user_id_mapping(
        &self,
    ) -> Result<Option<cri::IdMapping>, SandboxConfigError> {
        if !self.uses_user_namespace() {
            return Ok(None);
        }
        let root_dir = self.context.config.root_dir.clone();
        let uid = self.pod.pod_uid();
        let length = self.context.config.ids_per_pod;
        let allocated =
            component::blocking(move || user_namespaces::allocate(&root_dir, &uid, length)).await;
        allocated
            .map(Some)
            .map_err(SandboxConfigError::AllocateUserNamespace)
    }

    fn uses_user_namespace(&self) -> bool {
        self.pod.pod_spec().host_users == Some(false)
    }
}

async fn create_directory(path: &Path, mode: u32) -> Result<(), CreateSandboxError> {
    let mut builder = tokio::fs::DirBuilder::new();
    let created = builder.recursive(true).mode(mode).create(path).await;
    created.map_err(|cause| CreateSandboxError::CreateDirectory {
        path: path.to_owned(),
        cause,
    })
}
