//! Keeps a mirror pod in the API for each static pod, and for no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, Connection};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Resource;
use tokio::sync::watch;

use super::PodSet;
use super::api::delete_now;
use crate::spec::{CONFIG_MIRROR, PodExt};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Originals {
    /// By `NAMESPACE/NAME`.
    pub(crate) by_name: BTreeMap<String, Original>,
    /// The UIDs of static pods whose manifests may be broken.
    pub(crate) unreadable: BTreeSet<String>,
    /// A mirror with no original is known to be stale only then.
    pub(crate) is_complete: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Original {
    pub(crate) pod: Arc<Pod>,
    pub(crate) has_stopped: bool,
}

enum Change {
    Create(Arc<Pod>),
    Delete(Arc<Pod>),
}

pub(crate) fn is_mirror(pod: &Pod) -> bool {
    pod.annotation(CONFIG_MIRROR).is_some()
}

pub(crate) fn mirrors(candidate: &Pod, original: &Pod) -> bool {
    candidate.annotation(CONFIG_MIRROR) == Some(original.pod_uid())
        && candidate.metadata.deletion_timestamp.is_none()
}

pub(crate) async fn keep(
    connection: Connection,
    mut originals: watch::Receiver<Originals>,
    mut api_pods: watch::Receiver<PodSet>,
    mut node: watch::Receiver<Option<Arc<Node>>>,
) {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    loop {
        let owner = node.borrow_and_update().clone();
        let changes = changes(
            &originals.borrow_and_update(),
            &api_pods.borrow_and_update(),
        );
        let mut has_failed = false;
        for change in changes {
            let Some(owner) = &owner else { break };
            let (Change::Create(pod) | Change::Delete(pod)) = &change;
            if let Err(error) = apply(
                &change,
                &Api::namespaced(connection.client().await, pod.pod_namespace()),
                owner,
            )
            .await
            {
                tracing::warn!(pod = pod.full_name(), error = %Causes(&error), "cannot update a mirror pod");
                has_failed = true;
            }
        }
        if has_failed {
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        tokio::select! {
            Ok(()) = originals.changed() => {}
            Ok(()) = api_pods.changed() => {}
            Ok(()) = node.changed() => {}
            else => return,
        }
    }
}

fn changes(originals: &Originals, api: &PodSet) -> Vec<Change> {
    let is_stale = |mirror: &Pod| match originals.by_name.get(&mirror.full_name()) {
        Some(original) => {
            !mirrors(mirror, &original.pod) || (mirror.has_finished() && !original.has_stopped)
        }
        None => {
            originals.is_complete
                && !mirror
                    .annotation(CONFIG_MIRROR)
                    .is_some_and(|uid| originals.unreadable.contains(uid))
        }
    };
    let existing: Vec<_> = api.pods.values().filter(|pod| is_mirror(pod)).collect();
    let stale = existing
        .iter()
        .filter(|mirror| is_stale(mirror))
        .map(|mirror| Change::Delete(Arc::clone(mirror)));
    let missing = originals.by_name.iter().filter(|(name, _)| {
        api.is_complete && !existing.iter().any(|mirror| mirror.full_name() == **name)
    });
    stale
        .chain(missing.map(|(_, original)| Change::Create(original.pod.clone())))
        .collect()
}

async fn apply(change: &Change, api: &Api<Pod>, node: &Node) -> kube::Result<()> {
    let original = match change {
        Change::Delete(mirror) => return delete_now(api, mirror).await,
        Change::Create(original) => original,
    };
    let mut mirror = Pod::clone(original);
    let hash = mirror.metadata.uid.take().unwrap_or_default();
    mirror
        .metadata
        .annotations
        .get_or_insert_default()
        .insert(CONFIG_MIRROR.to_owned(), hash);
    let owner = node.owner_ref(&()).map(|owner| {
        k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference {
            controller: Some(true),
            ..owner
        }
    });
    mirror.metadata.owner_references = Some(owner.into_iter().collect());
    match api.create(&mirror).await {
        // Our own, which the watch has yet to show.
        Err(error) if status_code(&error) == Some(409) => Ok(()),
        outcome => outcome.map(drop),
    }
}
