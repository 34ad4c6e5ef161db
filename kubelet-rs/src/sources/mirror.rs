//! Creates a mirror pod in the API for each static pod, and deletes mirror pods that are stale.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, ClientHandle};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use tokio::sync::watch;
use tracing::Instrument;

use super::PodSet;
use super::api::force_delete_pod;
use crate::ids::PodUid;
use crate::spec::{CONFIG_MIRROR_ANNOTATION, PodExt};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The static pods that should have a mirror pod.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct StaticPods {
    /// By `NAMESPACE/NAME`.
    pub(crate) by_name: BTreeMap<String, StaticPod>,
    /// The UIDs of static pods whose manifests may be broken.
    pub(crate) unreadable: BTreeSet<PodUid>,
    /// Whether all manifests have been listed. Until then, a mirror pod without a static pod is kept.
    pub(crate) is_synced: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct StaticPod {
    pub(crate) pod: Arc<Pod>,
    pub(crate) has_stopped: bool,
}

enum Change {
    Create(Arc<Pod>),
    Delete(Arc<Pod>),
}

/// Whether `candidate` mirrors this version of the static pod, and is not being deleted.
pub(crate) fn is_mirror_of(candidate: &Pod, static_pod: &Pod) -> bool {
    candidate.annotation(CONFIG_MIRROR_ANNOTATION) == Some(&static_pod.pod_uid())
        && candidate.metadata.deletion_timestamp.is_none()
}

/// Reconciles the mirror pods whenever an input changes. It waits for the Node, which is their owner.
pub(crate) async fn sync_mirror_pods(
    connection: ClientHandle,
    mut static_pods: watch::Receiver<StaticPods>,
    mut api_pods: watch::Receiver<PodSet>,
    mut node: watch::Receiver<Option<Arc<Node>>>,
) {
    let mut backoff = Backoff::new(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY);
    loop {
        let owner = node.borrow_and_update().clone();
        let changes = needed_changes(
            &static_pods.borrow_and_update(),
            &api_pods.borrow_and_update(),
        );
        let mut has_failed = false;
        for change in changes {
            let Some(owner) = &owner else { break };
            let (Change::Create(pod) | Change::Delete(pod)) = &change;
            let span = pod.span();
            let api = Api::namespaced(connection.client().await, pod.pod_namespace());
            let applied = apply(&change, &api, owner).instrument(span.clone()).await;
            if let Err(error) = applied {
                tracing::warn!(parent: &span, error = %Causes(&error), "cannot update a mirror pod");
                has_failed = true;
            }
        }
        if has_failed {
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        tokio::select! {
            Ok(()) = static_pods.changed() => {}
            Ok(()) = api_pods.changed() => {}
            Ok(()) = node.changed() => {}
            else => return,
        }
    }
}

fn needed_changes(static_pods: &StaticPods, api: &PodSet) -> Vec<Change> {
    let is_stale = |mirror: &Pod| match static_pods.by_name.get(&mirror.full_name()) {
        Some(static_pod) => {
            !is_mirror_of(mirror, &static_pod.pod)
                || (mirror.is_terminal() && !static_pod.has_stopped)
        }
        None => {
            static_pods.is_synced
                && !mirror
                    .annotation(CONFIG_MIRROR_ANNOTATION)
                    .is_some_and(|uid| static_pods.unreadable.contains(uid))
        }
    };
    let existing: Vec<_> = api.pods.values().filter(|pod| pod.is_mirror()).collect();
    let stale = existing
        .iter()
        .filter(|mirror| is_stale(mirror))
        .map(|mirror| Change::Delete(Arc::clone(mirror)));
    let missing = static_pods.by_name.iter().filter(|(name, _)| {
        api.is_synced && !existing.iter().any(|mirror| mirror.full_name() == **name)
    });
    stale
        .chain(missing.map(|(_, static_pod)| Change::Create(static_pod.pod.clone())))
        .collect()
}

async fn apply(change: &Change, api: &Api<Pod>, node: &Node) -> kube::Result<()> {
    match change {
        Change::Delete(mirror) => force_delete_pod(api, mirror).await,
        Change::Create(static_pod) => match api.create(&mirror_pod(static_pod, node)).await {
            Ok(_) => Ok(()),
            // It was created earlier, and the watch has not delivered it yet.
            Err(error) if status_code(&error) == Some(409) => Ok(()),
            Err(error) => Err(error),
        },
    }
}

fn mirror_pod(static_pod: &Pod, node: &Node) -> Pod {
    let mut mirror = static_pod.clone();
    let hash = mirror.metadata.uid.take().unwrap_or_default();
    let annotations = mirror.metadata.annotations.get_or_insert_default();
    annotations.insert(CONFIG_MIRROR_ANNOTATION.to_owned(), hash);
    let owner = node.owner_ref(&()).map(|owner| OwnerReference {
        controller: Some(true),
        ..owner
    });
    mirror.metadata.owner_references = Some(owner.into_iter().collect());
    mirror
}
