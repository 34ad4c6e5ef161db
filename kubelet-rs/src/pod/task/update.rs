//! What the supervisor and a pod's task tell each other.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Notify, mpsc, watch};

use crate::admission::Rejection;
use crate::ids::PodUid;
use crate::pod_store::KillRequest;

/// The supervisor's latest view of a pod, like upstream's `UpdatePodOptions`.
#[derive(Clone)]
pub(in crate::pod) struct PodUpdate {
    /// The pod with the resources that admission has allocated. An orphan has only metadata.
    pub(in crate::pod) pod: Arc<Pod>,
    /// The object that the status is written to: the pod itself, or a static pod's mirror pod.
    pub(in crate::pod) api_object: Option<Arc<Pod>>,
    pub(in crate::pod) source_state: SourceState,
    /// Set if admission has refused the pod.
    pub(in crate::pod) rejection: Option<Rejection>,
    /// Set if the node evicts, preempts or shuts down the pod.
    pub(in crate::pod) kill_request: Option<KillRequest>,
    /// Why `pod` has other resources than its source asks for.
    pub(in crate::pod) pending_resize: Option<Rejection>,
    /// Set if the pod has been removed, and its source lists it again.
    pub(in crate::pod) is_back: bool,
}

/// Whether the pod's source, the API server or the static pod directory, still lists it.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::pod) enum SourceState {
    Listed,
    /// The pod is gone from its source, and gets its grace period.
    Removed,
    /// The pod was deleted from the API with no grace period.
    ForceDeleted,
    /// This kubelet has never seen the pod in a source, and has only found its remains on the node.
    Orphaned,
}

impl SourceState {
    pub(in crate::pod) fn is_gone(self) -> bool {
        self != Self::Listed
    }
}

/// The task's ends of its channels to the supervisor.
#[derive(Clone)]
pub(in crate::pod) struct SupervisorChannels {
    pub(in crate::pod) updates: watch::Receiver<PodUpdate>,
    /// Notified when the pod has changed in the runtime.
    pub(in crate::pod) resync: Arc<Notify>,
    /// The task sends the pod's UID once the pod has terminated.
    pub(in crate::pod) terminated: mpsc::UnboundedSender<PodUid>,
}
