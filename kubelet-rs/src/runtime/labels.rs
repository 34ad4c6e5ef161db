//! The labels and annotations on sandboxes and containers. They are upstream's, so that either kubelet can take over.

use crate::hash::fnv1a_32;

pub(crate) const POD_NAME: &str = "io.kubernetes.pod.name";
pub(crate) const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
pub(crate) const POD_UID: &str = "io.kubernetes.pod.uid";
pub(crate) const CONTAINER_NAME: &str = "io.kubernetes.container.name";

pub(crate) const CONTAINER_HASH: &str = "io.kubernetes.container.hash";
pub(crate) const RESTART_COUNT: &str = "io.kubernetes.container.restartCount";
pub(crate) const TERMINATION_MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
pub(crate) const TERMINATION_MESSAGE_POLICY: &str =
    "io.kubernetes.container.terminationMessagePolicy";
pub(crate) const PRE_STOP_HANDLER: &str = "io.kubernetes.container.preStopHandler";
pub(crate) const CONTAINER_PORTS: &str = "io.kubernetes.container.ports";
pub(crate) const TERMINATION_GRACE_PERIOD: &str = "io.kubernetes.pod.terminationGracePeriod";
/// The back-off that applies if this container instance crashes. Upstream has no such annotation.
pub(crate) const BACK_OFF_SECONDS: &str = "kubelet-rs.backOffSeconds";
/// In a pod with a `RestartAllContainers` rule: when all its containers last restarted before this instance was made.
/// Upstream has no such annotation.
pub(crate) const ALL_RESTARTED_AT: &str = "kubelet-rs.allRestartedAt";

/// As upstream's `HashContainer`. A container is restarted when this changes.
///
/// It hashes the JSON of the name and image, in the form in which Go prints a byte slice.
pub(crate) fn container_hash(name: &str, image: &str) -> String {
    let json = serde_json::json!({"image": image, "name": name}).to_string();
    let bytes: Vec<_> = json.bytes().map(|byte| byte.to_string()).collect();
    format!(
        "{:x}",
        fnv1a_32(format!("([]uint8)[{}]", bytes.join(" ")).as_bytes())
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_container_hash_matches_upstream() {
        assert_eq!(super::container_hash("busybox", "busybox"), "8f4f3c6c");
    }
}
