//! The sources of pods (the API server and static manifests), and the API objects that pods refer to.

pub(crate) mod api;
mod api_pod;
pub(crate) mod inputs;
pub(crate) mod mirror;
pub(crate) mod objects;
pub(crate) mod offline;
pub(crate) mod services;
pub(crate) mod static_pods;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::ids::PodUid;
use crate::spec::{CONFIG_SEEN_ANNOTATION, CONFIG_SOURCE_ANNOTATION, UNKNOWN_FIELDS_ANNOTATION};

/// An event's message is short.
const MAX_UNKNOWN_FIELDS: usize = 10;

/// The pods of one source.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PodSet {
    /// By UID.
    pub(crate) pods: BTreeMap<PodUid, Arc<Pod>>,
    /// The UIDs of pods that may exist but have never been decoded. They must not be treated as deleted.
    pub(crate) unreadable: BTreeSet<PodUid>,
    /// The UIDs of pods that were missing from the last relist, although no delete event was seen for them.
    pub(crate) missing_from_relist: BTreeSet<PodUid>,
    /// How often each static pod's manifest was removed and back again before a scan could miss it.
    pub(crate) times_put_back: BTreeMap<PodUid, u32>,
    /// Whether the source has been listed in full. Until then, a pod that is not in the set may still exist, and
    /// one that is may be known only from disk.
    pub(crate) is_synced: bool,
}

impl PodSet {
    pub(crate) fn contains(&self, uid: &PodUid) -> bool {
        self.pods.contains_key(uid) || self.unreadable.contains(uid)
    }
}

/// Adds the `config.source` and `config.seen` annotations, which upstream sets on its copy of a pod and on the sandbox.
fn annotate_source(pod: &mut Pod, source: &str, first_seen: Option<&str>) {
    let seen = first_seen.map_or_else(|| format!("{:.9}", jiff::Timestamp::now()), str::to_owned);
    let annotations = pod.metadata.annotations.get_or_insert_default();
    annotations.extend([
        (CONFIG_SOURCE_ANNOTATION.to_owned(), source.to_owned()),
        (CONFIG_SEEN_ANNOTATION.to_owned(), seen),
    ]);
}

/// The pod's task names them in an event.
fn annotate_unknown_fields(pod: &mut Pod, paths: &[String]) {
    let mut listed: Vec<_> = paths.iter().map(String::as_str).collect();
    listed.retain(|path| path.starts_with("spec."));
    // A volume is refused by this list, so its fields must not be cut off.
    listed.sort_by_key(|path| !path.starts_with("spec.volumes."));
    listed.truncate(MAX_UNKNOWN_FIELDS);
    if !listed.is_empty() {
        let annotations = pod.metadata.annotations.get_or_insert_default();
        annotations.insert(UNKNOWN_FIELDS_ANNOTATION.to_owned(), listed.join(", "));
    }
}
