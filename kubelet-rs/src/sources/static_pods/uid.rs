//! A static pod's UID, which changes when its manifest does, unless the manifest names one.
//!
//! Upstream's is a hash of Go's own structures, which cannot be reproduced. So a pod that it started keeps its UID, and
//! the manifest's digest is recorded beside it. Our own UIDs are the digest, with check digits that mark them as ours.

use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use sha2::{Digest, Sha256};

use crate::runtime::{Inventory, labels};
use crate::spec::{PodExt, PodFolder};

const DIGEST_DIGITS: usize = 24;

/// Of the manifest as written, before defaults: those may change with a release, and that must restart no pod.
pub(super) fn digest(written: &serde_json::Value, node_name: &str) -> String {
    let mut written = written.clone();
    written.sort_all_objects();
    hex::encode(Sha256::digest(format!("{node_name}\n{written}")))[..DIGEST_DIGITS].to_owned()
}

pub(super) fn choose(
    pod: &Pod,
    digest: &str,
    inventory: &mut Inventory,
    root_dir: &Path,
) -> String {
    let namesakes = inventory.extract_if(|_, resident| {
        resident.is_static
            && resident.name == pod.pod_name()
            && resident.namespace == pod.pod_namespace()
    });
    let newest = namesakes
        .max_by_key(|(_, resident)| (resident.has_ready_sandbox, resident.created_at))
        .map(|(uid, _)| uid);
    // A pod that runs under the digest's UID keeps that, although its manifest names another.
    let running_as_own = newest.clone().filter(|uid| *uid == own(digest));
    running_as_own
        .or(pod.metadata.uid.clone())
        .or_else(|| newest.filter(|uid| !is_own(uid) && is_for(uid, digest, root_dir)))
        .unwrap_or_else(|| own(digest))
}

fn own(digest: &str) -> String {
    format!("{digest}{:08x}", labels::fnv32(digest.as_bytes()))
}

fn is_own(uid: &str) -> bool {
    uid.get(..DIGEST_DIGITS)
        .is_some_and(|digest| own(digest) == uid)
}

/// A pod that has no record yet is taken to be the manifest's.
fn is_for(uid: &str, digest: &str, root_dir: &Path) -> bool {
    let record = PodFolder::new(root_dir, uid).manifest_digest_file();
    if let Some(recorded) = std::fs::read_to_string(&record)
        .ok()
        .filter(|recorded| recorded.len() == digest.len())
    {
        return recorded == digest;
    }
    if let Err(error) = std::fs::write(&record, digest) {
        tracing::warn!(file = %record.display(), %error, "cannot record a static pod's manifest");
    }
    true
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::runtime::Resident;

    #[test]
    fn upstreams_uid_is_kept_until_the_manifest_changes() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(PodFolder::new(root.path(), "upstream").path()).unwrap();
        let [first, second] = [1, 2].map(|version| digest(&json!({"version": version}), "node"));
        let chosen = |running: &str, digest| {
            let mut resident = Resident::default();
            resident.is_static = true;
            choose(
                &Pod::default(),
                digest,
                &mut [(running.to_owned(), resident)].into(),
                root.path(),
            )
        };
        assert_eq!(chosen("upstream", &first), "upstream");
        assert_eq!(chosen("upstream", &first), "upstream");
        assert_eq!(chosen("upstream", &second), own(&second));
        assert_eq!(chosen(&own(&first), &second), own(&second));
    }

    #[test]
    fn the_digest_of_a_manifest_is_the_same_in_every_release() {
        assert_eq!(
            own(&digest(&json!({"kind": "Pod", "apiVersion": "v1"}), "node")),
            "ca77727691a4a5ecbc0d64e9ab8b6a89"
        );
    }

    #[test]
    fn a_manifests_own_uid_is_used_but_restarts_no_pod() {
        let pod = serde_json::from_value(json!({"metadata": {"uid": "given"}})).unwrap();
        let digest = digest(&json!({}), "node");
        let mut resident = Resident::default();
        resident.is_static = true;
        let chosen = |mut inventory| choose(&pod, &digest, &mut inventory, Path::new("/absent"));
        assert_eq!(chosen(Inventory::new()), "given");
        assert_eq!(chosen([(own(&digest), resident)].into()), own(&digest));
    }
}
