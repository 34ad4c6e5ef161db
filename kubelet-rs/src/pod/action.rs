//! The actions that `plan` chooses, `executor` carries out and `state` keeps track of.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::ids::{ContainerId, SandboxId};
use crate::runtime::ContainerInstance;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Operation(RuntimeOperation),
    StartContainer {
        name: String,
        restart_count: u32,
        /// The crash back-off that applies when the new instance exits.
        next_crash_backoff: SignedDuration,
    },
    CancelStart {
        name: String,
    },
    /// Begins to stop a container, or updates the options of a stop that is in progress.
    StopContainer {
        instance: Arc<ContainerInstance>,
        options: StopOptions,
        /// The message of the `Killing` event.
        message: String,
    },
}

/// An operation on the runtime that is simply retried until it succeeds. The strings are sandbox or container IDs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RuntimeOperation {
    CreateSandbox,
    Resize,
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
    RemoveContainer(ContainerId),
}

#[derive(Debug)]
pub(super) enum OperationOutcome {
    Succeeded,
    Failed,
    ResizeFailed(ResizeFailure),
}

#[derive(Debug)]
pub(super) struct ResizeFailure {
    pub(super) message: String,
    /// The names of the containers that were resized despite the failure.
    pub(super) resized: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct StopOptions {
    /// The end of the grace period, when the container gets SIGKILL.
    pub(super) deadline: Timestamp,
    /// False while a sidecar waits for the containers that depend on it. Its `preStop` hook runs meanwhile.
    pub(super) dependents_have_exited: bool,
    /// Skips the `preStop` hook and the minimum grace period, as a hard eviction does.
    pub(super) kill_immediately: bool,
}
