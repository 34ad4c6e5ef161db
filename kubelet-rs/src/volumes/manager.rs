//! The node's volume state: CSI drivers, shared volumes, and the volumes of each pod.

use std::collections::BTreeSet;
use std::sync::Arc;

use component::features::Gate;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::context::Context;
use super::csi::driver::Drivers;
use super::csi::{node_info, volume_limit};
use super::persistent::shared::SharedVolumes;
use super::pod_volumes::{PodVolumes, PodVolumesByUid};
use super::reconstruction;
use super::trust_bundle_watch::TrustBundleCache;
use crate::ids::PodUid;
use crate::plugins::PluginHandler;
use crate::spec::PodExt;

#[derive(Clone)]
pub(crate) struct VolumeManager {
    pub(super) context: Arc<Context>,
    pub(super) drivers: Drivers,
    pub(super) shared: SharedVolumes,
    trust_bundles: TrustBundleCache,
    pub(super) pods: PodVolumesByUid,
}

impl VolumeManager {
    /// Reads the disk before it returns, so that the first `volumes_in_use` is already complete.
    pub(crate) async fn new(context: Context) -> Self {
        let context = Arc::new(context);
        let drivers = Drivers::default();
        let root_dir = context.root_dir.clone();
        let reconstructed =
            component::blocking(move || reconstruction::shared_volumes(&root_dir)).await;
        // Its grace period must not begin before drivers can register, and they wait for that scan.
        context.tasks.spawn(
            "csi-node",
            node_info::keep_updated(context.clone(), drivers.clone()),
        );
        if context
            .features
            .enabled(Gate::MutableCSINodeAllocatableCount)
        {
            let refresh = volume_limit::refresh_periodically(context.clone(), drivers.clone());
            context.tasks.spawn("csi-volume-limits", refresh);
        }
        let shared = SharedVolumes::new(context.tasks.clone(), drivers.clone(), reconstructed);
        Self {
            context,
            drivers,
            shared,
            trust_bundles: TrustBundleCache::default(),
            pods: PodVolumesByUid::default(),
        }
    }

    /// Registers CSI drivers.
    pub(crate) fn plugin_handler(&self) -> Box<dyn PluginHandler> {
        Box::new(self.drivers.clone())
    }

    /// Mounts the pod's volumes, or adopts existing mounts, and keeps them up to date.
    /// A pod in a user namespace needs nothing extra, because the runtime maps the IDs of its mounts.
    pub(crate) fn mount_pod_volumes(&self, pod: watch::Receiver<Arc<Pod>>) -> PodVolumes {
        let uid = pod.borrow().pod_uid();
        let volumes = PodVolumes::start(
            &self.context,
            &self.drivers,
            &self.shared,
            &self.trust_bundles,
            pod,
        );
        self.pods.insert(uid, &volumes);
        volumes
    }

    /// Which volume keeps the pod from starting, and why.
    pub(crate) fn pending_mount_message(&self, pod_uid: &PodUid) -> Option<String> {
        self.pods.get(pod_uid)?.pending_mount_message()
    }

    /// The Node's `volumesInUse`. A volume that needs attaching is not staged until the Node lists it there.
    pub(crate) fn volumes_in_use(&self) -> watch::Receiver<BTreeSet<String>> {
        self.shared.in_use.subscribe()
    }
}
