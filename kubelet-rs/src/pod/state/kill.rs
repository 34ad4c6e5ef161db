//! The decision to kill one container of a pod that keeps running.

use crate::ids::ContainerId;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::pod) struct ContainerKill {
    pub(super) container_id: ContainerId,
    pub(super) reason: KillReason,
    /// The message of the `Killing` event.
    pub(in crate::pod) message: String,
    /// Restart the container whatever its exit code.
    pub(super) restart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KillReason {
    /// The runtime does not know whether the container runs.
    UnknownState,
    SpecChanged,
    /// Its `resizePolicy` is `RestartContainer`.
    Resize,
    SandboxLost,
    RestartAllContainers,
    PostStartHookFailed,
    ProbeFailed {
        /// The probe's `terminationGracePeriodSeconds`.
        grace_seconds: Option<i64>,
    },
    /// The container has exited, and the status that the previous kubelet published shows that it is to restart.
    AdoptedAwaitingRestart,
}

impl ContainerKill {
    /// The grace period that replaces the pod's, if any.
    pub(in crate::pod) fn grace_seconds(&self) -> Option<i64> {
        match self.reason {
            KillReason::ProbeFailed { grace_seconds } => grace_seconds,
            KillReason::RestartAllContainers => Some(0),
            _ => None,
        }
    }
}
