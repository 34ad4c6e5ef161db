//! Tracks which runtime operations are in progress, and when each may be retried.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::pod::action::RuntimeOperation;
use crate::runtime::{RuntimePodStatus, SandboxStatus};

const INITIAL_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(1);
const MAX_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
struct Attempts {
    in_progress: bool,
    last_succeeded: bool,
    /// Zero until the first attempt has ended.
    retry_delay: SignedDuration,
    retry_at: Timestamp,
}

#[derive(Debug, Default)]
pub(in crate::pod) struct OperationTracker(BTreeMap<RuntimeOperation, Attempts>);

impl OperationTracker {
    /// When the operation may next be tried, or `None` while it is in progress.
    pub(in crate::pod) fn next_attempt_at(
        &self,
        operation: &RuntimeOperation,
    ) -> Option<Timestamp> {
        match self.0.get(operation) {
            None => Some(Timestamp::MIN),
            Some(attempts) if attempts.in_progress => None,
            Some(attempts) => Some(attempts.retry_at),
        }
    }

    pub(super) fn is_creating_sandbox(&self) -> bool {
        self.next_attempt_at(&RuntimeOperation::CreateSandbox)
            .is_none()
    }

    /// Not being ready is not enough: a sandbox that died by itself keeps its IP until `StopPodSandbox` succeeds.
    pub(in crate::pod) fn has_stopped(&self, sandbox: &SandboxStatus) -> bool {
        let stop = RuntimeOperation::StopSandbox(sandbox.id.clone());
        !sandbox.is_ready
            && self
                .0
                .get(&stop)
                .is_some_and(|attempts| attempts.last_succeeded)
    }

    pub(super) fn has_failed_to_stop_a_sandbox(&self) -> bool {
        self.0.iter().any(|(operation, attempts)| {
            matches!(operation, RuntimeOperation::StopSandbox(_))
                && !attempts.last_succeeded
                && !attempts.retry_delay.is_zero()
        })
    }

    pub(super) fn begin(&mut self, operation: &RuntimeOperation) {
        self.0.entry(operation.clone()).or_default().in_progress = true;
    }

    /// A success is followed by a delay too, so that an operation that has no effect is not repeated in a busy loop.
    pub(super) fn end(&mut self, operation: &RuntimeOperation, succeeded: bool, now: Timestamp) {
        let attempts = self.0.entry(operation.clone()).or_default();
        let retry_delay = if succeeded {
            INITIAL_RETRY_DELAY
        } else {
            (attempts.retry_delay * 2).clamp(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
        };
        *attempts = Attempts {
            in_progress: false,
            last_succeeded: succeeded,
            retry_delay,
            retry_at: now + retry_delay,
        };
    }

    /// Forgets the finished operations on sandboxes and containers that the runtime no longer has.
    pub(super) fn forget_removed(&mut self, runtime_status: &RuntimePodStatus) {
        self.0.retain(|operation, attempts| {
            let target_exists = match operation {
                RuntimeOperation::CreateSandbox | RuntimeOperation::Resize => true,
                RuntimeOperation::StopSandbox(id) | RuntimeOperation::RemoveSandbox(id) => {
                    runtime_status
                        .sandboxes
                        .iter()
                        .any(|sandbox| sandbox.id == *id)
                }
                RuntimeOperation::RemoveContainer(id) => runtime_status
                    .containers
                    .iter()
                    .any(|instance| instance.id == *id),
            };
            attempts.in_progress || target_exists
        });
    }
}
