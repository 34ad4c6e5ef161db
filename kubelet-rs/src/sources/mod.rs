//! Which pods should run, and the API objects that they name.

pub(crate) mod api;
pub(crate) mod inputs;
pub(crate) mod mirror;
pub(crate) mod objects;
pub(crate) mod services;
pub(crate) mod static_pods;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::spec::{CONFIG_SEEN, CONFIG_SOURCE};

/// The pods of one source.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PodSet {
    /// By UID.
    pub(crate) pods: BTreeMap<String, Arc<Pod>>,
    /// The UIDs of pods that exist or may, but of which no version could be decoded.
    pub(crate) unreadable: BTreeSet<String>,
    /// The UIDs of pods that the last listing lacked, and whose deletion was never seen.
    pub(crate) vanished: BTreeSet<String>,
    /// A pod that is not in the set is known to be gone only then.
    pub(crate) is_complete: bool,
}

impl PodSet {
    pub(crate) fn has(&self, uid: &str) -> bool {
        self.pods.contains_key(uid) || self.unreadable.contains(uid)
    }
}

/// The annotations that upstream puts on its own copy of a pod, and so on its sandbox.
fn mark_source(pod: &mut Pod, source: &str, first_seen: Option<&str>) {
    let seen = first_seen.map_or_else(|| format!("{:.9}", jiff::Timestamp::now()), str::to_owned);
    let annotations = pod.metadata.annotations.get_or_insert_default();
    annotations.extend([
        (CONFIG_SOURCE.to_owned(), source.to_owned()),
        (CONFIG_SEEN.to_owned(), seen),
    ]);
}
