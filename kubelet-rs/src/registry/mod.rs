//! The latest snapshot of each pod. The pods' tasks write it, and the server, statistics and eviction read it.

mod kill_requests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::kill_requests::{Failure, Orders};
use crate::runtime::{Instance, Observed};
use crate::spec::PodExt;

#[derive(Debug)]
pub(crate) struct Snapshot {
    /// The pod with its current status, which the API server may not have yet.
    pub(crate) pod: Arc<Pod>,
    /// Its sandboxes and containers, as last read from the runtime.
    pub(crate) observed: Arc<Observed>,
    /// The path of its cgroup below a hierarchy's mount point, such as `/kubepods.slice/kubepods-pod….slice`.
    pub(crate) cgroup: Option<String>,
    /// The pod has no volumes and no cgroup, because it has released them or has not been admitted yet.
    pub(crate) is_released: bool,
    /// The pod is gone from its source.
    pub(crate) is_removed: bool,
    /// When a failed container start or sandbox creation is next retried.
    pub(crate) next_try: Option<Timestamp>,
}

#[derive(Clone, Default)]
pub(crate) struct Registry(watch::Sender<BTreeMap<String, Arc<Snapshot>>>);

impl Registry {
    pub(crate) fn all(&self) -> Vec<Arc<Snapshot>> {
        self.0.borrow().values().cloned().collect()
    }

    pub(crate) fn by_uid(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.0.borrow().get(uid).cloned()
    }

    /// If an old pod of the same name is still terminating, this returns the new one.
    pub(crate) fn by_name(&self, namespace: &str, name: &str) -> Option<Arc<Snapshot>> {
        let pods = self.0.borrow();
        let named = pods.values().filter(|snapshot| {
            snapshot.pod.pod_name() == name && snapshot.pod.pod_namespace() == namespace
        });
        named.min_by_key(|snapshot| snapshot.is_removed).cloned()
    }

    pub(crate) fn running_containers(&self) -> Vec<Arc<Instance>> {
        let pods = self.0.borrow();
        pods.values()
            .flat_map(|pod| &pod.observed.instances)
            .filter(|instance| instance.is_running())
            .cloned()
            .collect()
    }

    /// The receiver is notified whenever any pod's snapshot changes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<BTreeMap<String, Arc<Snapshot>>> {
        self.0.subscribe()
    }

    /// Only the pod's own task, or its pending reporter, may call this and [`Self::withdraw`].
    pub(crate) fn publish(&self, snapshot: Snapshot) {
        self.0.send_modify(|pods| {
            pods.insert(snapshot.pod.pod_uid().to_owned(), Arc::new(snapshot));
        });
    }

    pub(crate) fn withdraw(&self, uid: &str) {
        self.0.send_modify(|pods| {
            pods.remove(uid);
        });
    }
}
