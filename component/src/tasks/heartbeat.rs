//! Detects a task that is stuck in its work, as opposed to one that is waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::fault_injection::{self, Fault};

pub(super) const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const WAITING: u64 = u64::MAX;

/// A task uses this to mark when it is waiting: for input, for a timer, or for something with a timeout of its own.
/// All other time counts as busy.
pub struct Heartbeat(pub(super) Arc<HeartbeatState>);

/// Counts checks instead of measuring time, so that tasks do not appear stalled after the machine was suspended.
pub(super) struct HeartbeatState {
    pub(super) name: &'static str,
    max_busy_checks: u64,
    /// The number of checks since the task last waited, or [`WAITING`] while it waits.
    busy_checks: AtomicU64,
}

impl Heartbeat {
    pub async fn wait<F: Future>(&self, wait: F) -> F::Output {
        let _waiting = self.waiting();
        wait.await
    }

    /// As [`Self::wait`], for a thread.
    pub fn wait_blocking<T>(&self, wait: impl FnOnce() -> T) -> T {
        let _waiting = self.waiting();
        wait()
    }

    /// Marks the task as waiting until the guard is dropped.
    pub fn waiting(&self) -> impl Drop + '_ {
        struct Waiting<'a>(&'a HeartbeatState);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.busy_checks.store(0, Relaxed);
            }
        }

        self.0.busy_checks.store(WAITING, Relaxed);
        Waiting(&self.0)
    }
}

impl HeartbeatState {
    pub(super) fn new(name: &'static str, timeout: Duration) -> Self {
        let max_busy_checks = timeout.as_secs() / STALL_CHECK_INTERVAL.as_secs();
        let is_stall_injected = fault_injection::requested_fault(name) == Some(Fault::Stall);
        Self {
            name,
            max_busy_checks,
            busy_checks: AtomicU64::new(if is_stall_injected {
                max_busy_checks
            } else {
                0
            }),
        }
    }

    /// Whether the task has stalled. Call it once in each [`STALL_CHECK_INTERVAL`].
    pub(super) fn check(&self) -> bool {
        let increment = |checks: u64| (checks != WAITING).then(|| checks + 1);
        self.busy_checks
            .try_update(Relaxed, Relaxed, increment)
            .is_ok_and(|before| before >= self.max_busy_checks)
    }
}
