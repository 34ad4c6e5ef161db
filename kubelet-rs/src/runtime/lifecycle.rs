//! The CRI calls that create, start, stop and remove sandboxes and containers, or run a command in one.

use std::time::Duration;

use tonic::Code;

use super::client::Runtime;
use super::cri;
use super::error::{Error, ignore_not_found};
use super::pod_status::RuntimePodStatus;
use crate::ids::{ContainerId, SandboxId};

/// Added to `runtimeRequestTimeout` for `RunPodSandbox`. Upstream doubles the default for the network plugin.
const SANDBOX_NETWORK_TIMEOUT: Duration = Duration::from_secs(120);
const MILLISECONDS_PER_SECOND: u128 = 1000;

impl Runtime {
    pub(crate) async fn run_sandbox(
        &self,
        config: cri::PodSandboxConfig,
        runtime_handler: String,
    ) -> Result<(), Error> {
        let request = cri::RunPodSandboxRequest {
            config: Some(config),
            runtime_handler,
        };
        self.call_with_extra_time(SANDBOX_NETWORK_TIMEOUT, request)
            .await?;
        Ok(())
    }

    pub(crate) async fn stop_sandbox(&self, id: &SandboxId) -> Result<(), Error> {
        let request = cri::StopPodSandboxRequest {
            pod_sandbox_id: id.to_string(),
        };
        ignore_not_found(self.call(request).await)?;
        Ok(())
    }

    pub(crate) async fn remove_sandbox(&self, id: &SandboxId) -> Result<(), Error> {
        let request = cri::RemovePodSandboxRequest {
            pod_sandbox_id: id.to_string(),
        };
        ignore_not_found(self.call(request).await)?;
        Ok(())
    }

    /// Removes a pod's sandboxes and containers.
    pub(crate) async fn remove_pod(&self, runtime_status: &RuntimePodStatus) -> Result<(), Error> {
        // Removing a sandbox removes its containers, but fails if an interrupted start has left a task behind.
        for instance in &runtime_status.containers {
            if instance.state == cri::ContainerState::ContainerCreated {
                self.remove_container(&instance.id).await?;
            }
        }
        for sandbox in &runtime_status.sandboxes {
            self.stop_sandbox(&sandbox.id).await?;
            self.remove_sandbox(&sandbox.id).await?;
        }
        Ok(())
    }

    pub(crate) async fn create_container(
        &self,
        request: cri::CreateContainerRequest,
    ) -> Result<ContainerId, Error> {
        Ok(self.call(request).await?.container_id.into())
    }

    pub(crate) async fn start_container(&self, id: &ContainerId) -> Result<(), Error> {
        let request = cri::StartContainerRequest {
            container_id: id.to_string(),
        };
        self.call(request).await?;
        Ok(())
    }

    /// Signals the container, and kills it after `grace_period`, which is rounded up to seconds.
    pub(crate) async fn stop_container(
        &self,
        id: &ContainerId,
        grace_period: Duration,
    ) -> Result<(), Error> {
        let request = cri::StopContainerRequest {
            container_id: id.to_string(),
            timeout: timeout_seconds(grace_period),
        };
        ignore_not_found(self.call_with_extra_time(grace_period, request).await)?;
        Ok(())
    }

    pub(crate) async fn remove_container(&self, id: &ContainerId) -> Result<(), Error> {
        let remove = || async {
            let request = cri::RemoveContainerRequest {
                container_id: id.to_string(),
            };
            ignore_not_found(self.call(request).await)?;
            Ok(())
        };
        match remove().await {
            Err(Error {
                code: code @ Code::FailedPrecondition,
                message,
            }) => {
                // If the kubelet died during `StartContainer`, containerd may hold a task that no CRI call removes.
                self.service
                    .delete_task(id.to_string())
                    .await
                    .map_err(|status| Error {
                        code,
                        message: format!(
                            "{message}; its task cannot be deleted either: {}",
                            status.message()
                        ),
                    })?;
                remove().await
            }
            result => result,
        }
    }

    /// Without a timeout, the command runs until the call is dropped.
    pub(crate) async fn exec_sync(
        &self,
        id: &ContainerId,
        command: Vec<String>,
        timeout: Option<Duration>,
    ) -> Result<cri::ExecSyncResponse, Error> {
        let request = cri::ExecSyncRequest {
            container_id: id.to_string(),
            cmd: command,
            timeout: timeout.map_or(0, timeout_seconds),
        };
        self.call_with_extra_time(timeout.unwrap_or(Duration::MAX), request)
            .await
    }
}

/// Rounds up.
fn timeout_seconds(duration: Duration) -> i64 {
    // The runtime turns this into nanoseconds, which must not overflow.
    duration
        .as_millis()
        .div_ceil(MILLISECONDS_PER_SECOND)
        .min(i32::MAX as u128) as i64
}
