//! Tells a restart of the runtime, which leaves the node Ready, from an outage.

use std::time::Duration;

use tokio::time::Instant;

const GRACE_PERIOD: Duration = Duration::from_secs(30);

/// A run of failures of one kind of call.
#[derive(Default)]
pub(crate) struct Outage {
    began_at: Option<Instant>,
}

impl Outage {
    /// Records a failed call. One alone is no outage, however long it took: we may have been paused ourselves.
    pub(crate) fn has_lasted(&mut self, called_at: Instant) -> bool {
        let before = self.began_at;
        self.began_at = before.or(Some(called_at));
        before.is_some_and(|began_at| began_at.elapsed() >= GRACE_PERIOD)
    }

    pub(crate) fn end(&mut self) {
        self.began_at = None;
    }
}
