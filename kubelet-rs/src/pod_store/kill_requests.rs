//! Lets eviction, node shutdown and volumes ask the supervisor to kill a pod.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc;

use super::PodStore;
use crate::ids::PodUid;
use crate::spec::api_values::EventReason;

/// Why the node kills a running pod. The reason and the message go into the pod's status.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KillRequest {
    pub(crate) reason: PodKillReason,
    pub(crate) message: String,
    /// Those of the Event that reports the kill.
    pub(crate) annotations: Option<BTreeMap<String, String>>,
    /// Caps the pod's own grace period. Zero kills at once.
    pub(crate) max_grace_seconds: Option<i64>,
    /// The pod was not at fault, and gets the `DisruptionTarget` condition.
    pub(crate) is_disruption: bool,
}

/// The `status.reason` of a pod that the node kills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PodKillReason {
    Eviction,
    /// A critical pod needs its resources.
    Preemption,
    NodeShutdown,
    /// The node has no room to attach one of its volumes.
    VolumeAttachmentLimitExceeded,
}

impl PodKillReason {
    pub(crate) fn event_reason(self) -> EventReason {
        match self {
            Self::Eviction => EventReason::Evicted,
            Self::Preemption => EventReason::Preempting,
            Self::NodeShutdown => EventReason::Terminated,
            Self::VolumeAttachmentLimitExceeded => EventReason::VolumeAttachmentLimitExceeded,
        }
    }
}

#[derive(Clone)]
pub(crate) struct KillRequests {
    sender: mpsc::UnboundedSender<(PodUid, KillRequest)>,
    pod_store: PodStore,
}

impl KillRequests {
    /// The receiver goes to the supervisor, and yields each request with its pod's UID.
    pub(crate) fn channel(
        pod_store: PodStore,
    ) -> (Self, mpsc::UnboundedReceiver<(PodUid, KillRequest)>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, pod_store }, receiver)
    }

    pub(crate) fn kill(&self, uid: &PodUid, request: KillRequest) {
        self.sender.send((uid.clone(), request)).ok();
    }

    /// Kills the pod, and waits up to `timeout` for it to release its volumes and its cgroup.
    pub(crate) async fn kill_and_wait(
        &self,
        uid: &PodUid,
        request: KillRequest,
        timeout: Duration,
    ) {
        self.kill(uid, request);
        let mut pods = self.pod_store.subscribe();
        let released = pods.wait_for(|pods| {
            pods.get(uid)
                .is_none_or(|snapshot| snapshot.resources_released)
        });
        tokio::time::timeout(timeout, released).await.ok();
    }
}
