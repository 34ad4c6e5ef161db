//! The names of objects that a pod refers to.

use k8s_openapi::api::core::v1::{Pod, Volume};

use super::pod::PodExt;

pub(crate) fn pull_secret_names(pod: &Pod) -> impl Iterator<Item = &str> {
    let secrets = pod.pod_spec().image_pull_secrets.iter().flatten();
    secrets
        .map(|secret| secret.name.as_str())
        .filter(|name| !name.is_empty())
}

/// The name of the claim that a pod's volume refers to. `None` for other volume types.
pub(crate) fn claim_name(pod_name: &str, volume: &Volume) -> Option<String> {
    let named = volume
        .persistent_volume_claim
        .as_ref()
        .map(|source| source.claim_name.clone());
    named.or_else(|| {
        volume
            .ephemeral
            .as_ref()
            .map(|_| ephemeral_claim_name(pod_name, &volume.name))
    })
}

pub(crate) fn ephemeral_claim_name(pod_name: &str, volume: &str) -> String {
    format!("{pod_name}-{volume}")
}
