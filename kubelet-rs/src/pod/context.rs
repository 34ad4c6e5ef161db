//! The node's shared parts that a pod's task calls on. Each has an owner of its own; these are only handles.

use std::path::PathBuf;
use std::sync::Arc;

use component::{Connection, Tasks};
use tokio::sync::watch;

use super::Turns;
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
    /// The folder of the links that log shippers follow.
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
    pub(crate) sandbox_turns: Turns,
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
