//! The pods that the API server has bound to this node, mirror pods included.

use std::pin::pin;
use std::sync::Arc;

use component::api::status_code;
use component::offline::API_SERVER_TIMEOUT;
use component::watch::{Event, Selector};
use component::{Api, ClientHandle, Tasks};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Preconditions};
use tokio::sync::watch;

use super::api_pod::ApiPod;
use super::offline::OfflineStore;
use super::{PodSet, annotate_source};
use crate::ids::PodUid;
use crate::spec::{API_SOURCE, CONFIG_SEEN_ANNOTATION, PodExt};

pub(crate) fn watch_pods(
    tasks: &Tasks,
    connection: ClientHandle,
    node_name: &str,
    offline: OfflineStore,
) -> watch::Receiver<PodSet> {
    let (sender, receiver) = watch::channel(PodSet {
        is_synced: connection.is_standalone(),
        ..PodSet::default()
    });
    let selector = Selector::by_fields(&format!("spec.nodeName={node_name}"));
    let mut events = component::watch::all::<ApiPod>(connection, selector);
    tasks.spawn("pod-watch", async move {
        let mut relist = None;
        let mut timeout = pin!(tokio::time::sleep(API_SERVER_TIMEOUT).fuse());
        loop {
            tokio::select! {
                event = events.next() => {
                    let Some(event) = event else { return };
                    if matches!(event, Event::InitDone) {
                        offline.go_online();
                    }
                    apply(event, &mut relist, &sender);
                }
                () = &mut timeout, if !sender.borrow().is_synced => start_from_disk(&offline, &sender),
            }
        }
    });
    receiver
}

/// The set stays unsynced, so these pods start and none is removed.
fn start_from_disk(offline: &OfflineStore, published: &watch::Sender<PodSet>) {
    let pods = offline.go_offline();
    if !pods.is_empty() {
        tracing::warn!(
            pods = pods.len(),
            "the API server is out of reach; going by the pods on disk"
        );
        let pods = pods.into_iter().map(|pod| (pod.pod_uid(), Arc::new(pod)));
        published.send_modify(|set| set.pods.extend(pods));
    }
}

/// Applies a watch event. A relist is collected in `relist`, and published only once it is complete.
fn apply(event: Event<ApiPod>, relist: &mut Option<PodSet>, published: &watch::Sender<PodSet>) {
    match event {
        Event::Init => *relist = Some(PodSet::default()),
        Event::InitDone => {
            let mut listed = relist.take().unwrap_or_default();
            listed.is_synced = true;
            let known: Vec<_> = published.borrow().pods.keys().cloned().collect();
            listed.missing_from_relist = known
                .into_iter()
                .filter(|uid| !listed.contains(uid))
                .collect();
            published.send_replace(listed);
        }
        Event::Delete(metadata) => {
            let uid = PodUid::from(metadata.uid.unwrap_or_default());
            published.send_modify(|set| {
                set.pods.remove(&uid);
                set.unreadable.remove(&uid);
            });
        }
        Event::InitApply(ApiPod(pod)) | Event::Apply(ApiPod(pod)) => {
            let uid = pod.pod_uid();
            let pod = normalize(pod, &published.borrow());
            insert(uid, Some(pod), relist, published);
        }
        Event::Undecodable(metadata) => {
            let uid = PodUid::from(metadata.uid.unwrap_or_default());
            let last_version = published.borrow().pods.get(&uid).cloned();
            insert(uid, last_version, relist, published);
        }
    }
}

/// Adds a pod to the relist in progress, or else to the published set. `None` marks the pod as unreadable.
fn insert(
    uid: PodUid,
    pod: Option<Arc<Pod>>,
    relist: &mut Option<PodSet>,
    published: &watch::Sender<PodSet>,
) {
    let update = |set: &mut PodSet| {
        if let Some(pod) = pod {
            set.unreadable.remove(&uid);
            set.pods.insert(uid, pod);
        } else {
            set.unreadable.insert(uid);
        }
    };
    match relist {
        Some(relist) => update(relist),
        None => published.send_modify(update),
    }
}

/// Drops the managed fields, and adds the kubelet's source annotations.
fn normalize(mut pod: Pod, known: &PodSet) -> Arc<Pod> {
    pod.metadata.managed_fields = None;
    if !pod.is_mirror() {
        let first_seen = known
            .pods
            .get(&pod.pod_uid())
            .and_then(|known| known.annotation(CONFIG_SEEN_ANNOTATION));
        annotate_source(&mut pod, API_SOURCE, first_seen);
    }
    // Cloning drops the spare capacity that the parser leaves in each list, which saves tens of kilobytes per pod.
    Arc::new(pod.clone())
}

/// Deletes the pod without a grace period. A UID precondition protects a newer pod with the same name.
/// It succeeds if the pod is already gone or has been replaced.
pub(crate) async fn force_delete_pod(api: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    let same_uid = Preconditions {
        uid: pod.metadata.uid.clone(),
        resource_version: None,
    };
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(same_uid);
    match api.delete(pod.pod_name(), &params).await {
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(()),
        outcome => outcome,
    }
}
