//! What the volume manager needs from the rest of the kubelet.

use std::path::PathBuf;

use component::features::Features;
use component::{ClientHandle, Tasks};

use crate::events::EventRecorder;
use crate::pod_store::KillRequests;
use crate::quantity::ResourceList;
use crate::sources::objects::ObjectCache;
use crate::sources::offline::OfflineStore;

pub(crate) struct Context {
    pub(crate) tasks: Tasks,
    pub(crate) root_dir: PathBuf,
    pub(crate) mounter_path: Option<PathBuf>,
    pub(crate) node_name: String,
    pub(crate) connection: ClientHandle,
    pub(crate) objects: ObjectCache,
    pub(crate) offline: OfflineStore,
    pub(crate) recorder: EventRecorder,
    pub(crate) allocatable: ResourceList,
    pub(crate) features: Features,
    pub(crate) enable_controller_attach_detach: bool,
    pub(crate) kill_requests: KillRequests,
}
