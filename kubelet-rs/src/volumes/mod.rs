//! Pods' volumes.
//!
//! Each volume of a pod has a task (`job`), which drives the `Mounter` of its kind. Taking volumes down uses none of
//! that: `tear_down` works from the disk alone, so a crash and a takeover from upstream need no code of their own.

mod container;
mod csi;
mod empty_dir;
mod error;
mod figures;
mod host;
mod host_path;
mod job;
mod kind;
mod layout;
mod limiter;
mod persistent;
mod pod_volumes;
mod projection;
mod recovery;
mod retry;
mod sub_path;
mod tear_down;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use component::{Connection, Tasks};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::container::ContainerMounts;
pub(crate) use self::error::Error;
pub(crate) use self::figures::{Amounts, Measure, VolumeFigures};
pub(crate) use self::host::may_hang;
pub(crate) use self::host::mounts::share_a_file_system;
pub(crate) use self::host::tree::disk_usage;
pub(crate) use self::kind::{refusal, unsupported};
use self::persistent::ledger::Ledger;
pub(crate) use self::pod_volumes::PodVolumes;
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
    /// Some device plugins announce themselves as CSI drivers do.
    pub(crate) devices: Devices,
    pub(crate) allocatable: ResourceList,
}

/// One per node.
#[derive(Clone)]
pub(crate) struct Volumes {
    context: Arc<Context>,
    drivers: csi::Drivers,
    ledger: Ledger,
    pods: pod_volumes::Index,
}

impl Volumes {
    /// Reads the disk before it returns, so that the first `in_use` is already complete.
    pub(crate) fn new(context: Context) -> Self {
        let context = Arc::new(context);
        let drivers = csi::spawn(&context);
        let ledger = Ledger::new(
            context.tasks.clone(),
            drivers.clone(),
            recovery::accounts(&context.root_dir),
        );
        Self {
            context,
            drivers,
            ledger,
            pods: pod_volumes::Index::default(),
        }
    }

    /// Mounts the pod's volumes or adopts them, and keeps them current.
    /// A pod in a user namespace needs nothing more, since the runtime maps the ids of its mounts.
    pub(crate) fn set_up(&self, pod: watch::Receiver<Arc<Pod>>) -> PodVolumes {
        PodVolumes::start(self, pod)
    }

    /// Which volume keeps the pod from starting, and why.
    pub(crate) fn waiting_for(&self, pod_uid: &str) -> Option<String> {
        self.pods.get(pod_uid)?.waiting_for()
    }

    /// The Node's `volumesInUse`. A volume that is attached is not staged until the Node lists it.
    pub(crate) fn in_use(&self) -> watch::Receiver<BTreeSet<String>> {
        self.ledger.in_use.subscribe()
    }
}
