//! Bounds how much is under way for each of many keys, and remembers only the keys that are in use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub(super) struct Limiter<K, const AT_ONCE: usize>(Mutex<BTreeMap<K, Weak<Semaphore>>>);

impl<K: Ord, const AT_ONCE: usize> Limiter<K, AT_ONCE> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The key's place is taken until the result is dropped. Cancel-safe.
    pub(super) async fn acquire(&self, key: K) -> Option<OwnedSemaphorePermit> {
        self.semaphore(key).acquire_owned().await.ok()
    }

    fn semaphore(&self, key: K) -> Arc<Semaphore> {
        let mut by_key = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
        let entry = by_key.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(AT_ONCE));
            *entry = Arc::downgrade(&semaphore);
            semaphore
        })
    }
}
