//! The first and the latest events of each pod, kept on the node for `kubelet-rs explain`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

const MAX_EVENTS_PER_POD: usize = 48;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) at: Timestamp,
    pub(crate) container: Option<String>,
    pub(crate) reason: String,
    pub(crate) message: String,
}

/// The events of each pod, keyed by UID. Events for a pod that is not open are ignored.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<HashMap<String, Vec<Entry>>>>);

impl Journal {
    pub(crate) fn open(&self, uid: &str) {
        self.lock().insert(uid.to_owned(), Vec::new());
        self.add(uid, None, "Seen", "The kubelet took the pod up");
    }

    pub(crate) fn close(&self, uid: &str) {
        self.lock().remove(uid);
    }

    pub(crate) fn add(&self, uid: &str, container: Option<&str>, reason: &str, message: &str) {
        let mut pods = self.lock();
        let Some(events) = pods.get_mut(uid) else {
            return;
        };
        // Drop from the middle, because the oldest events show how the pod started.
        if events.len() == MAX_EVENTS_PER_POD {
            events.remove(MAX_EVENTS_PER_POD / 2);
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        events.push(Entry {
            at: Timestamp::now(),
            container: container.map(str::to_owned),
            reason: reason.to_owned(),
            message,
        });
    }

    pub(crate) fn of(&self, uid: &str) -> Vec<Entry> {
        self.lock().get(uid).cloned().unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Vec<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
