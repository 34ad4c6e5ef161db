//! A static pod's UID, which changes when its manifest does, unless the manifest names one.
//!
//! Upstream's UID is a hash of Go structures, which cannot be reproduced here. So a pod that upstream started keeps its
//! UID, and the manifest's digest is recorded in the pod's directory. A UID generated here is the digest followed by
//! check digits, which tell it from one of upstream's.

use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use sha2::{Digest, Sha256};

use crate::hash::fnv1a_32;
use crate::ids::PodUid;
use crate::runtime::RuntimePods;
use crate::spec::{PodDirectory, PodExt};

const DIGEST_LENGTH: usize = 24;

/// Hashes the manifest before defaulting. Defaults may change between releases, and that must not restart pods.
pub(super) fn digest(written: &serde_json::Value, node_name: &str) -> String {
    let mut written = written.clone();
    written.sort_all_objects();
    hex::encode(Sha256::digest(format!("{node_name}\n{written}")))[..DIGEST_LENGTH].to_owned()
}

/// Chooses the pod's UID, and removes the static pods of the same name from `runtime_pods`.
pub(super) fn choose(
    pod: &Pod,
    digest: &str,
    runtime_pods: &mut RuntimePods,
    root_dir: &Path,
) -> PodUid {
    let same_name = runtime_pods.extract_if(|_, runtime_pod| {
        runtime_pod.is_static
            && runtime_pod.name == pod.pod_name()
            && runtime_pod.namespace == pod.pod_namespace()
    });
    let newest = same_name
        .max_by_key(|(_, runtime_pod)| (runtime_pod.has_ready_sandbox, runtime_pod.created_at))
        .map(|(uid, _)| uid);
    // A pod that already runs under the generated UID keeps it, even if its manifest sets another.
    let running_generated = newest.clone().filter(|uid| generated_uid(digest) == *uid);
    running_generated
        .or(pod.metadata.uid.as_deref().map(PodUid::from))
        .or_else(|| {
            newest
                .filter(|uid| !is_generated(uid) && matches_recorded_digest(uid, digest, root_dir))
        })
        .unwrap_or_else(|| generated_uid(digest).into())
}

fn generated_uid(digest: &str) -> String {
    format!("{digest}{:08x}", fnv1a_32(digest.as_bytes()))
}

/// Whether it is one that only kubelet-rs computes.
pub(crate) fn is_generated(uid: &PodUid) -> bool {
    uid.get(..DIGEST_LENGTH)
        .is_some_and(|digest| generated_uid(digest) == *uid)
}

/// Whether the pod with this UID was started from the manifest with this digest. If no digest is recorded yet, assumes
/// that it was, and records this one.
fn matches_recorded_digest(uid: &PodUid, digest: &str, root_dir: &Path) -> bool {
    let record = PodDirectory::new(root_dir, uid).manifest_digest_file();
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
    use crate::runtime::RuntimePod;

    #[test]
    fn upstreams_uid_is_kept_until_the_manifest_changes() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(PodDirectory::new(root.path(), &"upstream".into()).path()).unwrap();
        let [first, second] = [1, 2].map(|version| digest(&json!({"version": version}), "node"));
        let chosen = |running: &str, digest| {
            let mut runtime_pod = RuntimePod::default();
            runtime_pod.is_static = true;
            choose(
                &Pod::default(),
                digest,
                &mut [(running.into(), runtime_pod)].into(),
                root.path(),
            )
            .to_string()
        };
        assert_eq!(chosen("upstream", &first), "upstream");
        assert_eq!(chosen("upstream", &first), "upstream");
        assert_eq!(chosen("upstream", &second), generated_uid(&second));
        assert_eq!(
            chosen(&generated_uid(&first), &second),
            generated_uid(&second)
        );
    }

    #[test]
    fn the_digest_of_a_manifest_is_the_same_in_every_release() {
        assert_eq!(
            generated_uid(&digest(&json!({"kind": "Pod", "apiVersion": "v1"}), "node")),
            "ca77727691a4a5ecbc0d64e9ab8b6a89"
        );
    }

    #[test]
    fn a_uid_in_the_manifest_is_used_unless_the_pod_already_runs() {
        let pod = serde_json::from_value(json!({"metadata": {"uid": "given"}})).unwrap();
        let digest = digest(&json!({}), "node");
        let mut runtime_pod = RuntimePod::default();
        runtime_pod.is_static = true;
        let chosen = |mut runtime_pods| {
            choose(&pod, &digest, &mut runtime_pods, Path::new("/absent")).to_string()
        };
        assert_eq!(chosen(RuntimePods::new()), "given");
        assert_eq!(
            chosen([(generated_uid(&digest).into(), runtime_pod)].into()),
            generated_uid(&digest)
        );
    }
}
