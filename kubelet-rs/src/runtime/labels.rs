//! The labels and annotations by which either kubelet recognises sandboxes and containers.

pub(crate) const POD_NAME: &str = "io.kubernetes.pod.name";
pub(crate) const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
pub(crate) const POD_UID: &str = "io.kubernetes.pod.uid";
pub(crate) const CONTAINER_NAME: &str = "io.kubernetes.container.name";

pub(crate) const HASH: &str = "io.kubernetes.container.hash";
pub(crate) const RESTART_COUNT: &str = "io.kubernetes.container.restartCount";
pub(crate) const TERMINATION_MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
pub(crate) const TERMINATION_MESSAGE_POLICY: &str =
    "io.kubernetes.container.terminationMessagePolicy";
pub(crate) const PRE_STOP_HANDLER: &str = "io.kubernetes.container.preStopHandler";
pub(crate) const PORTS: &str = "io.kubernetes.container.ports";
pub(crate) const TERMINATION_GRACE_PERIOD: &str = "io.kubernetes.pod.terminationGracePeriod";
/// Ours alone: the pause that follows this run if it ends early.
pub(crate) const BACK_OFF_SECONDS: &str = "kubelet-rs.backOffSeconds";

/// Upstream's digest of what makes a container need a restart: its name and image, as Go prints their JSON.
pub(crate) fn container_hash(name: &str, image: &str) -> String {
    let json = serde_json::json!({"image": image, "name": name}).to_string();
    let bytes: Vec<_> = json.bytes().map(|byte| byte.to_string()).collect();
    format!(
        "{:x}",
        fnv32(format!("([]uint8)[{}]", bytes.join(" ")).as_bytes())
    )
}

pub(crate) fn fnv32(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, byte| {
        (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_container_hash_is_upstreams() {
        assert_eq!(super::container_hash("busybox", "busybox"), "8f4f3c6c");
    }
}
