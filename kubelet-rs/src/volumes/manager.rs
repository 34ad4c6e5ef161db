//! The node's volume state: CSI drivers, shared volumes, and the volumes of each pod.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::context::Context;
use super::csi::driver::Drivers;
use super::csi::node_info;
use super::persistent::shared::SharedVolumes;
use super::pod_volumes::{PodVolumes, PodVolumesByUid};
use super::reconstruction;
use crate::plugins;
#[derive(Clone)]
pub(crate) struct Volumes {
    pub(super) context: Arc<Context>,
    pub(super) drivers: Drivers,
    pub(super) shared: SharedVolumes,
    pub(super) pods: PodVolumesByUid,
}

impl Volumes {
    /// Reads the disk before it returns, so that the first `in_use` is already complete.
    pub(crate) fn new(context: Context) -> Self {
        let context = Arc::new(context);
        let drivers = Drivers::default();
        plugins::spawn_watcher(
            &context.tasks,
            &context.root_dir,
            &context.files,
            vec![Box::new(drivers.clone()), Box::new(context.devices.clone())],
        );
        context.tasks.spawn(
            "csi-node",
            node_info::keep_updated(context.clone(), drivers.clone()),
        );
        let reconstructed = reconstruction::shared_volumes(&context.root_dir);
        let shared = SharedVolumes::new(context.tasks.clone(), drivers.clone(), reconstructed);
        Self {
            context,
            drivers,
            shared,
            pods: PodVolumesByUid::default(),
        }
    }

    /// Mounts the pod's volumes, or adopts existing mounts, and keeps them up to date.
    /// A pod in a user namespace needs nothing extra, because the runtime maps the IDs of its mounts.
    pub(crate) fn set_up(&self, pod: watch::Receiver<Arc<Pod>>) -> PodVolumes {
        let uid = pod.borrow().metadata.uid.clone().unwrap_or_default();
        let volumes = PodVolumes::start(&self.context, &self.drivers, &self.shared, pod);
        self.pods.insert(uid, &volumes);
        volumes
    }

    /// Which volume keeps the pod from starting, and why.
    pub(crate) fn waiting_for(&self, pod_uid: &str) -> Option<String> {
        self.pods.get(pod_uid)?.waiting_for()
    }

    /// The Node's `volumesInUse`. A volume that needs attaching is not staged until the Node lists it there.
    pub(crate) fn in_use(&self) -> watch::Receiver<BTreeSet<String>> {
        self.shared.in_use.subscribe()
    }
}
