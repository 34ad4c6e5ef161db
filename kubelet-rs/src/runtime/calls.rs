//! The calls that change sandboxes and containers, or run something in them.

use std::time::Duration;

use tonic::Code;

use super::observed::unless_gone;
use super::{Error, Observed, Runtime, cri};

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
        // Upstream allows twice the usual time, for the network plugin.
        let usual = Duration::from_secs(120);
        self.call_lasting(usual, request).await.map(drop)
    }

    pub(crate) async fn stop_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = cri::StopPodSandboxRequest {
            pod_sandbox_id: id.to_owned(),
        };
        unless_gone(self.call(request).await).map(drop)
    }

    pub(crate) async fn remove_sandbox(&self, id: &str) -> Result<(), Error> {
        let request = cri::RemovePodSandboxRequest {
            pod_sandbox_id: id.to_owned(),
        };
        unless_gone(self.call(request).await).map(drop)
    }

    /// Removes a pod's sandboxes and containers.
    pub(crate) async fn remove_all(&self, observed: &Observed) -> Result<(), Error> {
        // A sandbox takes its containers with it, but not one whose start has left a task behind.
        for instance in &observed.instances {
            if instance.state == cri::ContainerState::ContainerCreated {
                self.remove_container(&instance.id).await?;
            }
        }
        for sandbox in &observed.sandboxes {
            self.stop_sandbox(&sandbox.id).await?;
            self.remove_sandbox(&sandbox.id).await?;
        }
        Ok(())
    }

    pub(crate) async fn create_container(
        &self,
        request: cri::CreateContainerRequest,
    ) -> Result<String, Error> {
        Ok(self.call(request).await?.container_id)
    }

    pub(crate) async fn start_container(&self, id: &str) -> Result<(), Error> {
        let request = cri::StartContainerRequest {
            container_id: id.to_owned(),
        };
        self.call(request).await.map(drop)
    }

    /// Signals the container, and kills it after `grace`, which is rounded up to seconds.
    pub(crate) async fn stop_container(&self, id: &str, grace: Duration) -> Result<(), Error> {
        let request = cri::StopContainerRequest {
            container_id: id.to_owned(),
            timeout: whole_seconds(grace),
        };
        unless_gone(self.call_lasting(grace, request).await).map(drop)
    }

    pub(crate) async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let remove = || async {
            let request = cri::RemoveContainerRequest {
                container_id: id.to_owned(),
            };
            unless_gone(self.call(request).await).map(drop)
        };
        match remove().await {
            Err(Error {
                code: code @ Code::FailedPrecondition,
                message,
            }) => {
                // A start whose caller died at the wrong moment has left a task that no CRI call removes.
                self.service
                    .delete_task(id.to_owned())
                    .await
                    .map_err(|refusal| Error {
                        code,
                        message: format!(
                            "{message}; its task cannot be deleted either: {}",
                            refusal.message()
                        ),
                    })?;
                remove().await
            }
            outcome => outcome,
        }
    }

    /// With no limit, the command runs until the call is dropped.
    pub(crate) async fn exec_sync(
        &self,
        id: &str,
        command: Vec<String>,
        limit: Option<Duration>,
    ) -> Result<cri::ExecSyncResponse, Error> {
        let request = cri::ExecSyncRequest {
            container_id: id.to_owned(),
            cmd: command,
            timeout: limit.map_or(0, whole_seconds),
        };
        self.call_lasting(limit.unwrap_or(Duration::MAX), request)
            .await
    }
}

fn whole_seconds(duration: Duration) -> i64 {
    // The runtime turns this into nanoseconds, which must not overflow.
    duration.as_millis().div_ceil(1000).min(i32::MAX as u128) as i64
}
