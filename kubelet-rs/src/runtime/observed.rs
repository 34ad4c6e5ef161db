//! What the runtime holds of one pod, and how it is read.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::try_join_all;
use jiff::Timestamp;
use tonic::Code;

use super::cri::{self, ContainerState};
use super::{Error, Runtime, labels};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Observed {
    /// Newest first.
    pub(crate) sandboxes: Vec<Sandbox>,
    /// Newest first.
    pub(crate) instances: Vec<Arc<Instance>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sandbox {
    pub(crate) id: String,
    pub(crate) attempt: u32,
    pub(crate) ready: bool,
    pub(crate) created_at: Timestamp,
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) handler: String,
}

/// One run of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Instance {
    pub(crate) id: String,
    pub(crate) sandbox_id: String,
    pub(crate) name: String,
    pub(crate) state: ContainerState,
    pub(crate) restart_count: u32,
    pub(crate) hash: String,
    pub(crate) image: String,
    pub(crate) image_ref: String,
    pub(crate) created_at: Timestamp,
    pub(crate) started_at: Timestamp,
    pub(crate) finished_at: Timestamp,
    pub(crate) exit_code: i32,
    pub(crate) reason: String,
    /// The runtime's message, and the container's own termination message.
    pub(crate) message: String,
    pub(crate) log_path: String,
    pub(crate) termination_log: Option<PathBuf>,
    pub(crate) user: Option<cri::LinuxContainerUser>,
    pub(crate) annotations: HashMap<String, String>,
}

impl Observed {
    /// The runs of one container, newest first.
    pub(crate) fn runs<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Arc<Instance>> {
        self.instances
            .iter()
            .filter(move |instance| instance.name == name)
    }

    pub(crate) fn ready_sandbox(&self) -> Option<&Sandbox> {
        self.sandboxes.first().filter(|sandbox| sandbox.ready)
    }
}

impl Instance {
    pub(crate) fn is_running(&self) -> bool {
        self.state == ContainerState::ContainerRunning
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.state == ContainerState::ContainerExited
    }

    /// The runtime may lose track of a container that still runs.
    pub(crate) fn may_be_running(&self) -> bool {
        self.is_running() || self.state == ContainerState::ContainerUnknown
    }
}

impl Runtime {
    /// Reads a pod. What has not changed state since `before` is not asked for again.
    pub(crate) async fn observe(&self, uid: &str, before: &Observed) -> Result<Observed, Error> {
        let (sandboxes, containers) = self
            .list([(labels::POD_UID.to_owned(), uid.to_owned())].into())
            .await?;
        let sandboxes = try_join_all(
            sandboxes
                .iter()
                .map(|listed| self.read_sandbox(listed, before)),
        );
        let instances = try_join_all(
            containers
                .iter()
                .map(|listed| self.read_instance(listed, before)),
        );
        let (sandboxes, instances) = tokio::try_join!(sandboxes, instances)?;
        let mut observed = Observed {
            sandboxes: sandboxes.into_iter().flatten().collect(),
            instances: instances.into_iter().flatten().collect(),
        };
        // Counts order runs even where the clock has jumped.
        observed
            .sandboxes
            .sort_by_key(|sandbox| std::cmp::Reverse((sandbox.attempt, sandbox.created_at)));
        observed.instances.sort_by_key(|instance| {
            std::cmp::Reverse((instance.restart_count, instance.created_at))
        });
        Ok(observed)
    }

    pub(crate) async fn list(
        &self,
        label_selector: HashMap<String, String>,
    ) -> Result<(Vec<cri::PodSandbox>, Vec<cri::Container>), Error> {
        let filter = Some(cri::PodSandboxFilter {
            label_selector: label_selector.clone(),
            ..Default::default()
        });
        let sandboxes = cri::ListPodSandboxRequest { filter };
        let containers = cri::ListContainersRequest {
            filter: Some(cri::ContainerFilter {
                label_selector,
                ..Default::default()
            }),
        };
        let (sandboxes, containers) =
            tokio::try_join!(self.call(sandboxes), self.call(containers),)?;
        Ok((sandboxes.items, containers.containers))
    }

    async fn read_sandbox(
        &self,
        listed: &cri::PodSandbox,
        before: &Observed,
    ) -> Result<Option<Sandbox>, Error> {
        let ready = listed.state() == cri::PodSandboxState::SandboxReady;
        if let Some(known) = before
            .sandboxes
            .iter()
            .find(|known| known.id == listed.id && known.ready && ready)
        {
            return Ok(Some(known.clone()));
        }
        let request = cri::PodSandboxStatusRequest {
            pod_sandbox_id: listed.id.clone(),
            verbose: false,
        };
        let reply = unless_gone(self.call(request).await)?;
        Ok(reply.and_then(|reply| reply.status).map(|status| {
            let ready = status.state() == cri::PodSandboxState::SandboxReady;
            let network = status.network.unwrap_or_default();
            let ips = std::iter::once(network.ip)
                .chain(network.additional_ips.into_iter().map(|extra| extra.ip));
            Sandbox {
                id: status.id,
                attempt: status.metadata.map_or(0, |metadata| metadata.attempt),
                ready,
                created_at: timestamp(status.created_at),
                ips: ips.filter_map(|ip| ip.parse().ok()).collect(),
                handler: status.runtime_handler,
            }
        }))
    }

    async fn read_instance(
        &self,
        listed: &cri::Container,
        before: &Observed,
    ) -> Result<Option<Arc<Instance>>, Error> {
        if let Some(known) = before
            .instances
            .iter()
            .find(|known| known.id == listed.id && known.state == listed.state())
        {
            return Ok(Some(known.clone()));
        }
        let request = cri::ContainerStatusRequest {
            container_id: listed.id.clone(),
            verbose: false,
        };
        let reply = unless_gone(self.call(request).await)?;
        let Some(status) = reply.and_then(|reply| reply.status) else {
            return Ok(None);
        };
        let message = super::termination::message(&status).await;
        let annotation = |key| status.annotations.get(key).cloned().unwrap_or_default();
        Ok(Some(Arc::new(Instance {
            sandbox_id: listed.pod_sandbox_id.clone(),
            termination_log: super::termination::file(&status),
            name: status
                .labels
                .get(labels::CONTAINER_NAME)
                .cloned()
                .unwrap_or_default(),
            state: if was_cut_short(&status) {
                ContainerState::ContainerCreated
            } else {
                status.state()
            },
            restart_count: annotation(labels::RESTART_COUNT).parse().unwrap_or(0),
            hash: annotation(labels::HASH),
            id: status.id,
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

/// containerd fails a container whose starter died. If that was before its process could begin, it has not run at all.
fn was_cut_short(status: &cri::ContainerStatus) -> bool {
    let says = |words| status.message.contains(words);
    let lost_its_caller =
        says("context canceled") || (says("failed to start shim") && says("signal: killed"));
    status.reason == "StartError" && lost_its_caller && !says("failed to start containerd task")
}

/// Whatever is listed may be removed before the next call.
pub(crate) fn unless_gone<T>(reply: Result<T, Error>) -> Result<Option<T>, Error> {
    match reply {
        Err(error) if error.code == Code::NotFound => Ok(None),
        reply => reply.map(Some),
    }
}

fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.max(0).into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_start_that_never_reached_its_process_is_made_again() {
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
            assert_eq!(was_cut_short(&status), expected, "{message}");
        }
    }
}
