//! A pod's sandboxes and containers, as the runtime reports them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;

use super::cri::{self, ContainerState};

/// All sandboxes and container instances of one pod. Upstream's `kubecontainer.PodStatus`.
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
    /// The runtime handler of its RuntimeClass.
    pub(crate) handler: String,
}

/// One CRI container. Each restart of a container in the Pod spec creates a new instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Instance {
    pub(crate) id: String,
    pub(crate) sandbox_id: String,
    pub(crate) name: String,
    pub(crate) state: ContainerState,
    pub(crate) restart_count: u32,
    /// See [`super::labels::container_hash`].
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
    /// The file on the host that is mounted at `terminationMessagePath`.
    pub(crate) termination_log: Option<PathBuf>,
    pub(crate) user: Option<cri::LinuxContainerUser>,
    pub(crate) annotations: HashMap<String, String>,
}

impl Observed {
    /// The instances of one container, newest first.
    pub(crate) fn runs<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Arc<Instance>> {
        self.instances
            .iter()
            .filter(move |instance| instance.name == name)
    }

    /// The newest sandbox, if it is ready.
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

    /// Includes the unknown state, since the runtime may lose track of a container that is still running.
    pub(crate) fn may_be_running(&self) -> bool {
        self.is_running() || self.state == ContainerState::ContainerUnknown
    }
}
