//! The wall clock, passed as a value so that tests can replace it. Timers use tokio's clock, which tests can pause.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct Clock {
    read: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    started: Instant,
}

impl Clock {
    pub(crate) fn new(read: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self {
            read: Arc::new(read),
            started: Instant::now(),
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        (self.read)()
    }

    /// Zero if `time` is in the past.
    pub(crate) fn until(&self, time: Timestamp) -> Duration {
        Duration::try_from(time.duration_since(self.now())).unwrap_or_default()
    }

    /// Zero if `time` is in the future.
    pub(crate) fn since(&self, time: Timestamp) -> Duration {
        Duration::try_from(self.now().duration_since(time)).unwrap_or_default()
    }

    /// When the daemon started. Timers that should fire together count from it.
    pub(crate) fn start_instant(&self) -> Instant {
        self.started
    }
}
