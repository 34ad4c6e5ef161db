//! Tells a task that waits from one that is stuck in its work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::provoked::{self, Fault};

pub(super) const CHECK_PERIOD: Duration = Duration::from_secs(5);
const WAITING: u64 = u64::MAX;

/// A task says by this when it waits: for input, for a timer, or for something that has a time limit of its own.
/// All else that it does is work.
pub struct Heartbeat(pub(super) Arc<Pulse>);

/// It counts checks and not time, so that a machine that was suspended does not find every task stalled.
pub(super) struct Pulse {
    pub(super) name: &'static str,
    most_checks: u64,
    /// Since the task last waited, or else [`WAITING`].
    checks: AtomicU64,
}

impl Heartbeat {
    pub async fn wait<F: Future>(&self, wait: F) -> F::Output {
        let _waiting = self.waiting();
        wait.await
    }

    /// As [`Self::wait`], for a thread.
    pub fn block<T>(&self, wait: impl FnOnce() -> T) -> T {
        let _waiting = self.waiting();
        wait()
    }

    /// The task waits until this is dropped.
    pub fn waiting(&self) -> impl Drop + '_ {
        struct Waiting<'a>(&'a Pulse);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.checks.store(0, Relaxed);
            }
        }

        self.0.checks.store(WAITING, Relaxed);
        Waiting(&self.0)
    }
}

impl Pulse {
    pub(super) fn new(name: &'static str, limit: Duration) -> Self {
        let most_checks = limit.as_secs() / CHECK_PERIOD.as_secs();
        let is_provoked = provoked::fault(name) == Some(Fault::Stall);
        Self {
            name,
            most_checks,
            checks: AtomicU64::new(if is_provoked { most_checks } else { 0 }),
        }
    }

    /// Whether the task has stalled. Call it once in each [`CHECK_PERIOD`].
    pub(super) fn check(&self) -> bool {
        let count = |checks: u64| (checks != WAITING).then(|| checks + 1);
        self.checks
            .try_update(Relaxed, Relaxed, count)
            .is_ok_and(|before| before >= self.most_checks)
    }
}
