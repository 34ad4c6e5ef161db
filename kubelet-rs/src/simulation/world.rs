//! The simulated state that survives a restart of the kubelet: the clock, the API server's objects, the runtime's
//! containers and the cgroups.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

use super::api_server::ApiServer;
use super::clock::WallClock;
use super::faults::Faults;
use super::runtime_state::RuntimeState;
use crate::machine::memory_qos::MemoryControls;

pub(super) struct World {
    pub(super) clock: WallClock,
    pub(super) api: ApiServer,
    pub(super) runtime: RuntimeState,
    pub(super) faults: Faults,
    /// Each cgroup's memory limits, oldest first, by its path.
    pub(super) cgroups: BTreeMap<String, Vec<i64>>,
    /// By path, the values of MemoryQoS in the cgroups that have any.
    pub(super) memory_controls: BTreeMap<String, MemoryControls>,
    /// By path. As on cgroup v1, a limit below this is refused.
    pub(super) memory_usage: BTreeMap<String, i64>,
    /// By UID, the earliest time at which a pod that was deleted or evicted may be killed.
    pub(super) kill_deadlines: HashMap<String, Timestamp>,
    /// The invariants that were violated. They are collected, since a panic in a fake would only end one of the
    /// kubelet's tasks.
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
            memory_controls: BTreeMap::new(),
            memory_usage: BTreeMap::new(),
            kill_deadlines: HashMap::new(),
            violations: Vec::new(),
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
