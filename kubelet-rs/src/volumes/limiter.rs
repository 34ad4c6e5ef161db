//! Limits concurrent operations for each key. Keys that are no longer in use are forgotten.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub(super) struct KeyedSemaphore<K, const PERMITS: usize>(Mutex<BTreeMap<K, Weak<Semaphore>>>);

impl<K: Ord, const PERMITS: usize> KeyedSemaphore<K, PERMITS> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Waits for one of the key's permits. Cancel-safe.
    pub(super) async fn acquire(&self, key: K) -> Option<OwnedSemaphorePermit> {
        self.semaphore(key).acquire_owned().await.ok()
    }

    fn semaphore(&self, key: K) -> Arc<Semaphore> {
        let mut by_key = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
        let entry = by_key.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(PERMITS));
            *entry = Arc::downgrade(&semaphore);
            semaphore
        })
    }
}
