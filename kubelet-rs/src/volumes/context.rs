//! What the volume manager needs from the rest of the kubelet.

use std::path::PathBuf;

use component::{Connection, Tasks};

use crate::devices::Devices;
use crate::events::Recorder;
use crate::file_watch::FileWatcher;
use crate::quantity::ResourceList;
use crate::sources::objects::Objects;

pub(crate) struct Context {
    pub(crate) tasks: Tasks,
    pub(crate) root_dir: PathBuf,
    pub(crate) node_name: String,
    pub(crate) connection: Connection,
    pub(crate) objects: Objects,
    pub(crate) files: FileWatcher,
    pub(crate) recorder: Recorder,
    /// The handler for device plugins, which register through the same directory as CSI drivers.
    pub(crate) devices: Devices,
    pub(crate) allocatable: ResourceList,
}
