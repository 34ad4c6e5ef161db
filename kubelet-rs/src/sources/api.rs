//! The pods that the API server has bound to this node, mirror pods included.

use std::sync::Arc;

use component::api::status_code;
use component::watch::{Event, Selection};
use component::{Api, Connection, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Preconditions};
use tokio::sync::watch;

use super::{PodSet, mark_source, mirror};
use crate::spec::{CONFIG_SEEN, PodExt};

pub(crate) fn watch_pods(
    tasks: &Tasks,
    connection: Connection,
    node_name: &str,
) -> watch::Receiver<PodSet> {
    let (sender, receiver) = watch::channel(PodSet {
        is_complete: connection.is_standalone(),
        ..PodSet::default()
    });
    let bound_here = Selection::by_fields(&format!("spec.nodeName={node_name}"));
    let mut events = component::watch::all::<Pod>(connection, bound_here);
    tasks.spawn("pod-watch", async move {
        let mut listing = None;
        while let Some(event) = events.next().await {
            apply(event, &mut listing, &sender);
        }
    });
    receiver
}

/// A listing is published only when it is whole.
fn apply(event: Event<Pod>, listing: &mut Option<PodSet>, current: &watch::Sender<PodSet>) {
    let (uid, pod) = match event {
        Event::Init => return *listing = Some(PodSet::default()),
        Event::InitDone => {
            let mut listed = listing.take().unwrap_or_default();
            listed.is_complete = true;
            let known: Vec<_> = current.borrow().pods.keys().cloned().collect();
            listed.vanished = known.into_iter().filter(|uid| !listed.has(uid)).collect();
            return drop(current.send_replace(listed));
        }
        Event::Delete(pod) => {
            let uid = pod.uid.unwrap_or_default();
            return current.send_modify(|set| {
                set.pods.remove(&uid);
                set.unreadable.remove(&uid);
            });
        }
        Event::InitApply(pod) | Event::Apply(pod) => (
            pod.pod_uid().to_owned(),
            Some(reduce(pod, &current.borrow())),
        ),
        Event::Unreadable(pod) => {
            let uid = pod.uid.unwrap_or_default();
            let last_version = current.borrow().pods.get(&uid).cloned();
            (uid, last_version)
        }
    };
    let insert = |set: &mut PodSet| match pod {
        Some(pod) => {
            set.unreadable.remove(&uid);
            set.pods.insert(uid, pod);
        }
        None => _ = set.unreadable.insert(uid),
    };
    match listing {
        Some(listing) => insert(listing),
        None => current.send_modify(insert),
    }
}

fn reduce(mut pod: Pod, known: &PodSet) -> Arc<Pod> {
    pod.metadata.managed_fields = None;
    if !mirror::is_mirror(&pod) {
        let first_seen = known
            .pods
            .get(pod.pod_uid())
            .and_then(|known| known.annotation(CONFIG_SEEN));
        mark_source(&mut pod, "api", first_seen);
    }
    // A clone has no spare room, where the parser leaves room for four in each list: tens of kilobytes a pod.
    Arc::new(pod.clone())
}

/// Deletes this very object, and not a later one of its name.
pub(crate) async fn delete_now(api: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    let only_this = Preconditions {
        uid: pod.metadata.uid.clone(),
        resource_version: None,
    };
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(only_this);
    match api.delete(pod.pod_name(), &params).await {
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(()),
        outcome => outcome,
    }
}
