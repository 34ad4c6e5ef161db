//! All that outlives a daemon: the time, the API server's objects, the runtime's containers and the cgroups.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::api_server::ApiServer;
use super::faults::Faults;
use super::runtime_state::RuntimeState;

const START: Timestamp = Timestamp::constant(1_700_000_000, 0);

pub(super) struct World {
    pub(super) clock: WallClock,
    pub(super) api: ApiServer,
    pub(super) runtime: RuntimeState,
    pub(super) faults: Faults,
    /// Each cgroup's memory limits, oldest first, by its path.
    pub(super) cgroups: BTreeMap<String, Vec<i64>>,
    /// By UID, the earliest time at which a pod that was deleted or evicted may be killed.
    pub(super) kill_deadlines: HashMap<String, Timestamp>,
    /// A panic in a fake would only end one of the daemon's tasks, so broken rules are collected.
    pub(super) violations: Vec<String>,
}

#[derive(Clone)]
pub(super) struct SharedWorld(Arc<Mutex<World>>);

impl SharedWorld {
    pub(super) fn new(clock: WallClock) -> Self {
        Self(Arc::new(Mutex::new(World {
            api: ApiServer::new(clock.clone()),
            runtime: RuntimeState::new(clock.clone()),
            clock,
            faults: Faults::default(),
            cgroups: BTreeMap::new(),
            kill_deadlines: HashMap::new(),
            violations: Vec::new(),
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A time of day that goes on with a tokio runtime's paused clock, and from one such runtime to the next.
#[derive(Clone)]
pub(super) struct WallClock(Arc<Mutex<Setting>>);

struct Setting {
    time: Timestamp,
    /// The runtime that it follows, and that one's instant at `time`. None while it stands still.
    follows: Option<(Handle, Instant)>,
}

impl WallClock {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Setting {
            time: START,
            follows: None,
        })))
    }

    pub(super) fn now(&self) -> Timestamp {
        let setting = self.0.lock().unwrap();
        let Some((runtime, since)) = &setting.follows else {
            return setting.time;
        };
        let _entered = runtime.enter();
        setting.time + since.elapsed()
    }

    pub(super) fn follow(&self, runtime: &Handle) {
        let time = self.now();
        let _entered = runtime.enter();
        let follows = Some((runtime.clone(), Instant::now()));
        *self.0.lock().unwrap() = Setting { time, follows };
    }

    pub(super) fn stand_still(&self) {
        let time = self.now();
        *self.0.lock().unwrap() = Setting {
            time,
            follows: None,
        };
    }

    pub(super) fn set_back(&self, by: Duration) {
        self.0.lock().unwrap().time -= by;
    }
}

/// How tests write a time: the seconds since the world began.
pub(super) fn age(time: Timestamp) -> f64 {
    time.duration_since(START).as_millis() as f64 / 1000.0
}
