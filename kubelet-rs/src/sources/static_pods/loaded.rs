//! A manifest's pod once it has its UID and annotations.

use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::uid;
use crate::runtime::RuntimePods;
use crate::sources::annotate_source;
use crate::spec::{CONFIG_HASH_ANNOTATION, PodExt};

#[derive(Clone)]
pub(super) struct LoadedPod {
    pub(super) digest: String,
    pub(super) pod: Arc<Pod>,
}

impl LoadedPod {
    /// Takes over the pod of the same name in `runtime_pods`, if there is one. Blocks.
    pub(super) fn new(
        mut pod: Pod,
        digest: String,
        source: &str,
        runtime_pods: &mut RuntimePods,
        root_dir: &Path,
    ) -> Self {
        let _span = pod.span().entered();
        let uid = uid::choose(&pod, &digest, runtime_pods, root_dir).to_string();
        annotate_source(&mut pod, source, None);
        let annotations = pod.metadata.annotations.get_or_insert_default();
        annotations.insert(CONFIG_HASH_ANNOTATION.to_owned(), uid.clone());
        pod.metadata.uid = Some(uid);
        Self {
            digest,
            pod: Arc::new(pod),
        }
    }
}
