//! The events that the PLEG sends.

use std::collections::HashMap;

use crate::ids::PodUid;

pub(crate) enum PlegEvent {
    /// The UID of a pod whose sandboxes or containers have changed.
    PodChanged(PodUid),
    /// The result of a relist. It follows the `Changed` events of that relist.
    Relisted(RuntimePods),
}

/// The pods that have a sandbox in the runtime, by UID.
pub(crate) type RuntimePods = HashMap<PodUid, RuntimePod>;

/// What a relist shows of one pod.
#[derive(Clone, Debug, Default)]
pub(crate) struct RuntimePod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Whether it came from a static manifest rather than the API server.
    pub(crate) is_static: bool,
    /// Whether that manifest came from `staticPodURL`.
    pub(crate) is_from_url: bool,
    pub(crate) has_ready_sandbox: bool,
    /// When its newest sandbox was created, in nanoseconds since the epoch.
    pub(crate) created_at: i64,
    /// A hash of the IDs and states of all its sandboxes and containers.
    pub(super) state_hash: u64,
}
