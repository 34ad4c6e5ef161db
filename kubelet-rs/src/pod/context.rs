//! Handles to the parts of the node that all pods' tasks share. Each part has an owner of its own.

use std::path::PathBuf;
use std::sync::Arc;

use component::{Connection, Tasks};
use tokio::sync::watch;

use super::sandbox_limiter::SandboxLimiter;
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::Devices;
use crate::events::Recorder;
use crate::machine::Machine;
use crate::node::Facts;
use crate::registry::Registry;
use crate::resources::cgroups::Cgroups;
use crate::runtime::translate::Host;
use crate::runtime::{Images, Runtime};
use crate::sources::objects::Objects;
use crate::sources::services::Services;
use crate::volumes::Volumes;

pub(crate) struct Context {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) clock: Clock,
    /// The directory of the links to container logs, normally `/var/log/containers`.
    pub(crate) log_links_dir: PathBuf,
    pub(crate) facts: watch::Receiver<Arc<Facts>>,
    pub(crate) connection: Connection,
    pub(crate) objects: Objects,
    pub(crate) services: Services,
    pub(crate) recorder: Recorder,
    pub(crate) registry: Registry,
    pub(crate) runtime: Runtime,
    pub(crate) images: Images,
    pub(crate) volumes: Volumes,
    pub(crate) cgroups: Cgroups,
    pub(crate) devices: Devices,
    pub(crate) sandbox_limiter: SandboxLimiter,
}

impl Context {
    pub(super) fn facts(&self) -> Arc<Facts> {
        self.facts.borrow().clone()
    }

    pub(super) fn host<'a>(&'a self, facts: &'a Facts) -> Host<'a> {
        Host {
            config: &self.config,
            machine: &self.machine,
            ips: &facts.ips,
        }
    }
}
