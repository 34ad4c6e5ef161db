//! Distinguishes a restart of the runtime, which leaves the node Ready, from an outage.

use std::time::Duration;

use tokio::time::Instant;

const GRACE_PERIOD: Duration = Duration::from_secs(30);

/// Tracks consecutive failures of one kind of call.
#[derive(Default)]
pub(crate) struct OutageDetector {
    first_failure_at: Option<Instant>,
}

impl OutageDetector {
    /// Records a failed call, and returns whether calls have been failing for [`GRACE_PERIOD`].
    ///
    /// A single failure never counts, however long the call took, because the kubelet itself may have been paused.
    pub(crate) fn record_failure(&mut self, called_at: Instant) -> bool {
        let Some(first_failure_at) = self.first_failure_at else {
            self.first_failure_at = Some(called_at);
            return false;
        };
        first_failure_at.elapsed() >= GRACE_PERIOD
    }

    /// Records a successful call.
    pub(crate) fn record_success(&mut self) {
        self.first_failure_at = None;
    }
}
