//! A pod's sandboxes and containers, as the runtime reports them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;

use super::cri::{self, ContainerState};
use crate::ids::{ContainerId, SandboxId};

pub(crate) const SIGKILL_EXIT_CODE: i32 = 137;

/// All sandboxes and container instances of one pod. Upstream's `kubecontainer.PodStatus`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RuntimePodStatus {
    /// Newest first.
    pub(crate) sandboxes: Vec<SandboxStatus>,
    /// Newest first.
    pub(crate) containers: Vec<Arc<ContainerInstance>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SandboxStatus {
    pub(crate) id: SandboxId,
    pub(crate) attempt: u32,
    pub(crate) is_ready: bool,
    pub(crate) created_at: Timestamp,
    pub(crate) ips: Vec<IpAddr>,
    /// The runtime handler of its RuntimeClass.
    pub(crate) runtime_handler: String,
}

/// One CRI container. Each restart of a container in the Pod spec creates a new instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ContainerInstance {
    pub(crate) id: ContainerId,
    pub(crate) sandbox_id: SandboxId,
    pub(crate) name: String,
    pub(crate) state: ContainerState,
    pub(crate) restart_count: u32,
    /// See [`super::labels::container_hash`].
    pub(crate) container_hash: String,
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
    /// The file on the host that is mounted at `terminationMessagePath`.
    pub(crate) termination_log_path: Option<PathBuf>,
    pub(crate) user: Option<cri::LinuxContainerUser>,
    pub(crate) annotations: HashMap<String, String>,
}

impl RuntimePodStatus {
    /// The instances of one container, newest first.
    pub(crate) fn instances_of<'a>(
        &'a self,
        name: &str,
    ) -> impl Iterator<Item = &'a Arc<ContainerInstance>> {
        self.containers
            .iter()
            .filter(move |instance| instance.name == name)
    }

    /// The newest sandbox, if it is ready.
    pub(crate) fn ready_sandbox(&self) -> Option<&SandboxStatus> {
        self.sandboxes.first().filter(|sandbox| sandbox.is_ready)
    }
}

impl ContainerInstance {
    pub(crate) fn is_running(&self) -> bool {
        self.state == ContainerState::ContainerRunning
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.state == ContainerState::ContainerExited
    }

    /// Includes the unknown state, since the runtime may lose track of a container that is still running.
    pub(crate) fn may_be_running(&self) -> bool {
        self.is_running() || self.state == ContainerState::ContainerUnknown
    }
}
