//! How other parts of the node have a pod ended.

use std::time::Duration;

use tokio::sync::mpsc;

use super::Registry;

/// Why the node ends a pod that was running.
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
    /// The receiver is the supervisor's.
    pub(crate) fn channel(
        registry: Registry,
    ) -> (Self, mpsc::UnboundedReceiver<(String, Failure)>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, registry }, receiver)
    }

    /// Ends the pod, and waits at most `patience` for it to have given back its volumes and its cgroup.
    pub(crate) async fn end(&self, uid: &str, failure: Failure, patience: Duration) {
        self.sender.send((uid.to_owned(), failure)).ok();
        let mut pods = self.registry.subscribe();
        let released =
            pods.wait_for(|pods| pods.get(uid).is_none_or(|snapshot| snapshot.is_released));
        tokio::time::timeout(patience, released)
            .await
            .map(drop)
            .ok();
    }
}
