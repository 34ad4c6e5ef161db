//! Reads the status of a pod's sandboxes and containers, and of images, from the runtime.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;
use jiff::Timestamp;

use super::client::Runtime;
use super::cri::{self, ContainerState};
use super::error::{Error, ignore_not_found};
use super::pod_status::{ContainerInstance, RuntimePodStatus, SandboxStatus};
use super::{labels, termination};
use crate::ids::PodUid;

impl Runtime {
    /// As upstream's `GetPodStatus`. A sandbox or container whose state is the same as in `previous` is not read again.
    pub(crate) async fn pod_status(
        &self,
        uid: &PodUid,
        previous: &RuntimePodStatus,
    ) -> Result<RuntimePodStatus, Error> {
        let (sandboxes, containers) = self
            .list_sandboxes_and_containers([(labels::POD_UID.to_owned(), uid.to_string())].into())
            .await?;
        let sandboxes = try_join_all(
            sandboxes
                .iter()
                .map(|listed| self.sandbox_status(listed, previous)),
        );
        let instances = try_join_all(
            containers
                .iter()
                .map(|listed| self.container_status(listed, previous)),
        );
        let (sandboxes, instances) = tokio::try_join!(sandboxes, instances)?;
        let mut runtime_status = RuntimePodStatus {
            sandboxes: sandboxes.into_iter().flatten().collect(),
            containers: instances.into_iter().flatten().collect(),
        };
        // Sort by attempt first, so that the order is right even if the clock was set back.
        runtime_status
            .sandboxes
            .sort_by_key(|sandbox| Reverse((sandbox.attempt, sandbox.created_at)));
        runtime_status
            .containers
            .sort_by_key(|instance| Reverse((instance.restart_count, instance.created_at)));
        Ok(runtime_status)
    }

    /// Lists the sandboxes and containers that have all the given labels.
    pub(crate) async fn list_sandboxes_and_containers(
        &self,
        label_selector: HashMap<String, String>,
    ) -> Result<(Vec<cri::PodSandbox>, Vec<cri::Container>), Error> {
        let filter = Some(cri::PodSandboxFilter {
            label_selector: label_selector.clone(),
        });
        let sandboxes = cri::ListPodSandboxRequest { filter };
        let containers = cri::ListContainersRequest {
            filter: Some(cri::ContainerFilter { label_selector }),
        };
        let (sandboxes, containers) =
            tokio::try_join!(self.call(sandboxes), self.call(containers))?;
        Ok((sandboxes.items, containers.containers))
    }

    /// The IDs of the images that a container has as volumes. Only its status shows them.
    pub(crate) async fn mounted_images(&self, container_id: String) -> Result<Vec<String>, Error> {
        let request = cri::ContainerStatusRequest {
            container_id,
            verbose: false,
        };
        let response = ignore_not_found(self.call(request).await)?;
        let status = response.and_then(|response| response.status);
        let mounts = status.into_iter().flat_map(|status| status.mounts);
        Ok(mounts
            .filter_map(|mount| Some(mount.image?.image))
            .collect())
    }

    /// The image with this name or ID, if it is present.
    pub(super) async fn image(&self, image: &str) -> Result<Option<cri::Image>, Error> {
        let request = cri::ImageStatusRequest {
            image: Some(cri::ImageSpec {
                image: image.to_owned(),
                user_specified_image: image.to_owned(),
                ..Default::default()
            }),
        };
        Ok(self.call(request).await?.image)
    }

    async fn sandbox_status(
        &self,
        listed: &cri::PodSandbox,
        previous: &RuntimePodStatus,
    ) -> Result<Option<SandboxStatus>, Error> {
        let is_ready = listed.state() == cri::PodSandboxState::SandboxReady;
        if let Some(cached) = previous
            .sandboxes
            .iter()
            .find(|cached| listed.id == cached.id && cached.is_ready && is_ready)
        {
            return Ok(Some(cached.clone()));
        }
        let request = cri::PodSandboxStatusRequest {
            pod_sandbox_id: listed.id.clone(),
            verbose: false,
        };
        let response = ignore_not_found(self.call(request).await)?;
        Ok(response.and_then(|response| response.status).map(|status| {
            let is_ready = status.state() == cri::PodSandboxState::SandboxReady;
            let network = status.network.unwrap_or_default();
            let ips = std::iter::once(network.ip)
                .chain(network.additional_ips.into_iter().map(|extra| extra.ip));
            SandboxStatus {
                id: status.id.into(),
                attempt: status.metadata.map_or(0, |metadata| metadata.attempt),
                is_ready,
                created_at: timestamp(status.created_at),
                ips: ips.filter_map(|ip| ip.parse().ok()).collect(),
                runtime_handler: status.runtime_handler,
            }
        }))
    }

    async fn container_status(
        &self,
        listed: &cri::Container,
        previous: &RuntimePodStatus,
    ) -> Result<Option<Arc<ContainerInstance>>, Error> {
        if let Some(cached) = previous
            .containers
            .iter()
            .find(|cached| listed.id == cached.id && cached.state == listed.state())
        {
            return Ok(Some(cached.clone()));
        }
        let request = cri::ContainerStatusRequest {
            container_id: listed.id.clone(),
            verbose: false,
        };
        let response = ignore_not_found(self.call(request).await)?;
        let Some(status) = response.and_then(|response| response.status) else {
            return Ok(None);
        };
        let message = termination::message(&status).await;
        let annotation = |key| status.annotations.get(key).cloned().unwrap_or_default();
        Ok(Some(Arc::new(ContainerInstance {
            sandbox_id: listed.pod_sandbox_id.as_str().into(),
            termination_log_path: termination::log_path(&status),
            name: status
                .labels
                .get(labels::CONTAINER_NAME)
                .cloned()
                .unwrap_or_default(),
            state: if start_was_interrupted(&status) {
                ContainerState::ContainerCreated
            } else {
                status.state()
            },
            restart_count: annotation(labels::RESTART_COUNT).parse().unwrap_or(0),
            container_hash: annotation(labels::CONTAINER_HASH),
            id: status.id.into(),
            image: status.image.unwrap_or_default().image,
            image_ref: status.image_ref,
            created_at: timestamp(status.created_at),
            started_at: timestamp(status.started_at),
            finished_at: timestamp(status.finished_at),
            exit_code: status.exit_code,
            reason: status.reason,
            message,
            log_path: status.log_path,
            user: status.user.and_then(|user| user.linux),
            annotations: status.annotations,
        })))
    }
}

/// Whether the container failed only because the kubelet died during `StartContainer`, before its process began.
/// containerd reports it as exited, but it has never run and should not count as a restart.
fn start_was_interrupted(status: &cri::ContainerStatus) -> bool {
    let message_contains = |text| status.message.contains(text);
    let was_cancelled = message_contains("context canceled")
        || (message_contains("failed to start shim") && message_contains("signal: killed"));
    status.reason == "StartError"
        && was_cancelled
        && !message_contains("failed to start containerd task")
}

fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.max(0).into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_counts_as_interrupted_only_before_the_process_began() {
        let cases = [
            (
                "StartError",
                "failed to create containerd task: context canceled",
                true,
            ),
            (
                "StartError",
                "failed to create containerd task: failed to start shim: signal: killed",
                true,
            ),
            (
                "StartError",
                "failed to create containerd task: failed to get task pid: context canceled",
                true,
            ),
            (
                "StartError",
                "failed to start containerd task \"1\": context canceled",
                false,
            ),
            (
                "StartError",
                "failed to create containerd task: exec: no such file",
                false,
            ),
            ("Error", "context canceled", false),
        ];
        for (reason, message, expected) in cases {
            let status = cri::ContainerStatus {
                reason: reason.into(),
                message: message.into(),
                ..Default::default()
            };
            assert_eq!(start_was_interrupted(&status), expected, "{message}");
        }
    }
}
