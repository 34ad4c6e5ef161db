//! The first and the latest events of each pod, kept on the node for `kubelet-rs explain`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

use crate::ids::PodUid;

const MAX_EVENTS_PER_POD: usize = 48;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct PodEvent {
    pub(crate) at: Timestamp,
    pub(crate) container: Option<String>,
    pub(crate) reason: String,
    pub(crate) message: String,
}

/// The events of each pod, keyed by UID. Events for a pod that is not open are ignored.
#[derive(Clone, Default)]
pub(crate) struct PodEventHistory(Arc<Mutex<HashMap<PodUid, Vec<PodEvent>>>>);

impl PodEventHistory {
    pub(crate) fn add_pod(&self, uid: &PodUid) {
        self.lock().insert(uid.clone(), Vec::new());
        self.add(uid, None, "Seen", "The kubelet took the pod up");
    }

    pub(crate) fn remove_pod(&self, uid: &PodUid) {
        self.lock().remove(uid);
    }

    pub(crate) fn add(&self, uid: &PodUid, container: Option<&str>, reason: &str, message: &str) {
        let mut pods = self.lock();
        let Some(events) = pods.get_mut(uid) else {
            return;
        };
        // Drop from the middle, because the oldest events show how the pod started.
        if events.len() == MAX_EVENTS_PER_POD {
            events.remove(MAX_EVENTS_PER_POD / 2);
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        events.push(PodEvent {
            at: Timestamp::now(),
            container: container.map(str::to_owned),
            reason: reason.to_owned(),
            message,
        });
    }

    pub(crate) fn events_of(&self, uid: &PodUid) -> Vec<PodEvent> {
        self.lock().get(uid).cloned().unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<PodUid, Vec<PodEvent>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
