//! Lets eviction and node shutdown ask the supervisor to kill a pod.

use std::time::Duration;

use tokio::sync::mpsc;

use super::Registry;

/// Why the node kills a running pod. The reason and the message go into the pod's status.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failure {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
    /// Caps the pod's own grace period. Zero kills at once.
    pub(crate) grace_seconds: Option<i64>,
    /// The pod was not at fault, and gets the `DisruptionTarget` condition.
    pub(crate) is_disruption: bool,
}

#[derive(Clone)]
pub(crate) struct Orders {
    sender: mpsc::UnboundedSender<(String, Failure)>,
    registry: Registry,
}

impl Orders {
    /// The receiver goes to the supervisor, and yields each request with its pod's UID.
    pub(crate) fn channel(
        registry: Registry,
    ) -> (Self, mpsc::UnboundedReceiver<(String, Failure)>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, registry }, receiver)
    }

    /// Kills the pod, and waits up to `timeout` for it to release its volumes and its cgroup.
    pub(crate) async fn end(&self, uid: &str, failure: Failure, timeout: Duration) {
        self.sender.send((uid.to_owned(), failure)).ok();
        let mut pods = self.registry.subscribe();
        let released =
            pods.wait_for(|pods| pods.get(uid).is_none_or(|snapshot| snapshot.is_released));
        tokio::time::timeout(timeout, released).await.ok();
    }
}
