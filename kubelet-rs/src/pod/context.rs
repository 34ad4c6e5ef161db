//! Handles to the parts of the node that all pods' tasks share. Each part has an owner of its own.

use std::path::PathBuf;
use std::sync::Arc;

use component::{ClientHandle, Tasks};
use tokio::sync::watch;

use super::resize_events::ResizeEvents;
use super::sandbox_limiter::SandboxLimiter;
use crate::allocation::Allocator;
use crate::clock::Clock;
use crate::config::Config;
use crate::devices::DeviceManager;
use crate::dra::DraManager;
use crate::events::EventRecorder;
use crate::machine::Machine;
use crate::node::NodeState;
use crate::pod_store::PodStore;
use crate::resources::cgroups::CgroupManager;
use crate::resources::kernel_log::KernelLog;
use crate::runtime::translate::NodeContext;
use crate::runtime::{ImageManager, Runtime};
use crate::sources::objects::ObjectCache;
use crate::sources::offline::OfflineStore;
use crate::sources::services::ServiceCache;
use crate::volumes::VolumeManager;

pub(crate) struct PodContext {
    pub(crate) tasks: Tasks,
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) clock: Clock,
    /// The directory of the links to container logs, normally `/var/log/containers`.
    pub(crate) log_links_dir: PathBuf,
    pub(crate) node_state: watch::Receiver<Arc<NodeState>>,
    pub(crate) connection: ClientHandle,
    pub(crate) objects: ObjectCache,
    pub(crate) offline: OfflineStore,
    pub(crate) services: ServiceCache,
    pub(crate) recorder: EventRecorder,
    pub(crate) pod_store: PodStore,
    pub(crate) runtime: Runtime,
    pub(crate) images: ImageManager,
    pub(crate) volumes: VolumeManager,
    pub(crate) cgroups: CgroupManager,
    pub(crate) kernel_log: KernelLog,
    pub(crate) devices: DeviceManager,
    pub(crate) allocator: Allocator,
    pub(crate) dra: DraManager,
    pub(crate) sandbox_limiter: SandboxLimiter,
}

impl PodContext {
    pub(super) fn resize_events(&self) -> ResizeEvents<'_> {
        ResizeEvents {
            recorder: &self.recorder,
            release: self.config.features.release,
        }
    }

    pub(super) fn node_state(&self) -> Arc<NodeState> {
        self.node_state.borrow().clone()
    }

    pub(super) fn host<'a>(&'a self, node_state: &'a NodeState) -> NodeContext<'a> {
        NodeContext {
            config: &self.config,
            machine: &self.machine,
            node_ips: &node_state.ips,
        }
    }
}
