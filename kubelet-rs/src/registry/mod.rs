//! What each pod's task has published, for those who only read: the server, statistics and eviction.

mod orders;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

pub(crate) use self::orders::{Failure, Orders};
use crate::runtime::{Instance, Observed};
use crate::spec::PodExt;

#[derive(Debug)]
pub(crate) struct Snapshot {
    /// The pod with the status that we hold to be true, which the API server may not have yet.
    pub(crate) pod: Arc<Pod>,
    /// Its sandboxes and containers, as last read from the runtime.
    pub(crate) observed: Arc<Observed>,
    /// The path of its cgroup below a hierarchy's mount point, such as `/kubepods.slice/kubepods-pod….slice`.
    pub(crate) cgroup: Option<String>,
    /// It holds no volumes and no cgroup: it has ended and given them back, or waits to be taken up.
    pub(crate) is_released: bool,
    /// Its source no longer has it.
    pub(crate) is_removed: bool,
    /// When a start or a sandbox that has failed is next tried.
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

    /// While an old pod of the same name is still being stopped, this is the new one.
    pub(crate) fn by_name(&self, namespace: &str, name: &str) -> Option<Arc<Snapshot>> {
        let pods = self.0.borrow();
        let named = pods
            .values()
            .filter(|entry| entry.pod.pod_name() == name && entry.pod.pod_namespace() == namespace);
        named.min_by_key(|entry| entry.is_removed).cloned()
    }

    pub(crate) fn running_containers(&self) -> Vec<Arc<Instance>> {
        let pods = self.0.borrow();
        pods.values()
            .flat_map(|pod| &pod.observed.instances)
            .filter(|run| run.is_running())
            .cloned()
            .collect()
    }

    /// Wakes whenever any pod publishes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<BTreeMap<String, Arc<Snapshot>>> {
        self.0.subscribe()
    }

    /// For the pod's owner alone, as is `withdraw`.
    pub(crate) fn publish(&self, snapshot: Snapshot) {
        self.0.send_modify(|pods| {
            drop(pods.insert(snapshot.pod.pod_uid().to_owned(), Arc::new(snapshot)))
        });
    }

    pub(crate) fn withdraw(&self, uid: &str) {
        self.0.send_modify(|pods| drop(pods.remove(uid)));
    }
}
