//! The pods that the API server has bound to this node, mirror pods included.

use std::collections::BTreeMap;
use std::sync::Arc;

use component::Connection;
use component::connection::{bounded, status_code};
use component::watch::{Config, Event};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, Preconditions};
use tokio::sync::watch;

use super::{PodSet, mark_source, mirror};
use crate::spec::{CONFIG_SEEN, PodExt};

pub(crate) fn watch_pods(connection: Connection, node_name: &str) -> watch::Receiver<PodSet> {
    let (sender, receiver) = watch::channel(PodSet {
        pods: BTreeMap::new(),
        is_complete: connection.is_standalone(),
    });
    let mut events = component::watch::all::<Pod>(
        connection,
        Config::default().fields(&format!("spec.nodeName={node_name}")),
    );
    tokio::spawn(async move {
        let mut listing = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listing.clear(),
                Event::InitApply(pod) => listing.extend([entry(pod, &sender.borrow())]),
                Event::InitDone => drop(sender.send_replace(PodSet {
                    pods: std::mem::take(&mut listing),
                    is_complete: true,
                })),
                Event::Apply(pod) => sender.send_modify(|set| set.pods.extend([entry(pod, set)])),
                Event::Delete(pod) => {
                    sender.send_modify(|set| drop(set.pods.remove(pod.pod_uid())))
                }
            }
        }
    });
    receiver
}

fn entry(mut pod: Pod, known: &PodSet) -> (String, Arc<Pod>) {
    pod.metadata.managed_fields = None;
    if !mirror::is_mirror(&pod) {
        let first_seen = known
            .pods
            .get(pod.pod_uid())
            .and_then(|known| known.annotation(CONFIG_SEEN));
        mark_source(&mut pod, "api", first_seen);
    }
    // A clone has no spare room, where the parser leaves room for four in each list: tens of kilobytes a pod.
    (pod.pod_uid().to_owned(), Arc::new(pod.clone()))
}

/// Deletes this very object, and not a later one of its name.
pub(crate) async fn delete_now(api: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    let only_this = Preconditions {
        uid: pod.metadata.uid.clone(),
        resource_version: None,
    };
    match bounded(
        api.delete(
            pod.pod_name(),
            &DeleteParams::default()
                .grace_period(0)
                .preconditions(only_this),
        ),
    )
    .await
    {
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(()),
        outcome => outcome.map(drop),
    }
}
