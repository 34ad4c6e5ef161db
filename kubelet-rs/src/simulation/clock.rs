//! The simulated wall clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::time::Instant;

const START: Timestamp = Timestamp::constant(1_700_000_000, 0);

/// A wall clock that advances with a tokio runtime's paused clock. It carries over to the next runtime when the
/// kubelet restarts.
#[derive(Clone)]
pub(super) struct WallClock(Arc<Mutex<ClockState>>);

struct ClockState {
    time: Timestamp,
    /// The tokio runtime that the clock follows, and its instant at `time`. `None` while the clock is frozen.
    follows: Option<(Handle, Instant)>,
}

impl WallClock {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(ClockState {
            time: START,
            follows: None,
        })))
    }

    pub(super) fn now(&self) -> Timestamp {
        let state = self.0.lock().unwrap();
        let Some((runtime, since)) = &state.follows else {
            return state.time;
        };
        let _entered = runtime.enter();
        state.time + since.elapsed()
    }

    pub(super) fn follow(&self, runtime: &Handle) {
        let time = self.now();
        let _entered = runtime.enter();
        let follows = Some((runtime.clone(), Instant::now()));
        *self.0.lock().unwrap() = ClockState { time, follows };
    }

    pub(super) fn freeze(&self) {
        let time = self.now();
        *self.0.lock().unwrap() = ClockState {
            time,
            follows: None,
        };
    }

    pub(super) fn set_back(&self, by: Duration) {
        self.0.lock().unwrap().time -= by;
    }
}

/// Tests give times as the seconds since the simulation began.
pub(super) fn seconds_since_start(time: Timestamp) -> f64 {
    time.duration_since(START).as_millis() as f64 / 1000.0
}
