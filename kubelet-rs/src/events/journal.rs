//! The first and the latest events of each pod, kept on the node for `kubelet-rs explain`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

const MOST_ENTRIES: usize = 48;
const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) at: Timestamp,
    pub(crate) container: Option<String>,
    pub(crate) reason: String,
    pub(crate) message: String,
}

/// By pod UID.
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
        let Some(entries) = pods.get_mut(uid) else {
            return;
        };
        // The first half tells where the pod's start went.
        if entries.len() == MOST_ENTRIES {
            entries.remove(MOST_ENTRIES / 2);
        }
        let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
        entries.push(Entry {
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
