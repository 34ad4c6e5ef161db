//! The latest snapshot of each pod. The pods' tasks write it, and the server, statistics and eviction read it.

mod kill_requests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::kill_requests::{KillRequest, KillRequests, PodKillReason};
use crate::ids::PodUid;
use crate::runtime::{ContainerInstance, RuntimePodStatus};
use crate::spec::PodExt;

#[derive(Debug)]
pub(crate) struct PodSnapshot {
    /// The pod with its current status, which the API server may not have yet.
    pub(crate) pod: Arc<Pod>,
    /// Its sandboxes and containers, as last read from the runtime.
    pub(crate) runtime_status: Arc<RuntimePodStatus>,
    /// The path of its cgroup below a hierarchy's mount point, such as `/kubepods.slice/kubepods-pod….slice`.
    /// It is empty if pods have no cgroups.
    pub(crate) cgroup_path: Option<String>,
    /// The pod has no volumes and no cgroup, because it has released them or has not been admitted yet.
    pub(crate) resources_released: bool,
    /// The pod is gone from its source.
    pub(crate) is_removed_from_source: bool,
    /// When a failed container start or sandbox creation is next retried.
    pub(crate) next_retry_at: Option<Timestamp>,
}

#[derive(Clone, Default)]
pub(crate) struct PodStore(watch::Sender<BTreeMap<PodUid, Arc<PodSnapshot>>>);

impl PodStore {
    pub(crate) fn all(&self) -> Vec<Arc<PodSnapshot>> {
        self.0.borrow().values().cloned().collect()
    }

    pub(crate) fn by_uid(&self, uid: &PodUid) -> Option<Arc<PodSnapshot>> {
        self.0.borrow().get(uid).cloned()
    }

    /// If an old pod of the same name is still terminating, this returns the new one.
    pub(crate) fn by_name(&self, namespace: &str, name: &str) -> Option<Arc<PodSnapshot>> {
        let pods = self.0.borrow();
        let named = pods.values().filter(|snapshot| {
            snapshot.pod.pod_name() == name && snapshot.pod.pod_namespace() == namespace
        });
        named
            .min_by_key(|snapshot| snapshot.is_removed_from_source)
            .cloned()
    }

    pub(crate) fn running_containers(&self) -> Vec<(Arc<Pod>, Arc<ContainerInstance>)> {
        let mut running = Vec::new();
        for snapshot in self.0.borrow().values() {
            let containers = snapshot
                .runtime_status
                .containers
                .iter()
                .filter(|instance| instance.is_running());
            running.extend(containers.map(|instance| (snapshot.pod.clone(), instance.clone())));
        }
        running
    }

    /// The receiver is notified whenever any pod's snapshot changes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<BTreeMap<PodUid, Arc<PodSnapshot>>> {
        self.0.subscribe()
    }

    /// Only the pod's own task, or its pending reporter, may call this and [`Self::remove`].
    pub(crate) fn publish(&self, snapshot: PodSnapshot) {
        self.0.send_modify(|pods| {
            pods.insert(snapshot.pod.pod_uid(), Arc::new(snapshot));
        });
    }

    pub(crate) fn remove(&self, uid: &PodUid) {
        self.0.send_modify(|pods| {
            pods.remove(uid);
        });
    }
}
