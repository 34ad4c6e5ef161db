//! A cache for the results of TokenReviews and SubjectAccessReviews.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

const MAX_ENTRIES: usize = 4096;

/// Keys are stored as SHA-256 digests, because they may be secret tokens and may be of any size.
pub(super) struct TtlCache<T>(Mutex<Entries<T>>);

/// Each value with its expiry time.
type Entries<T> = HashMap<[u8; 32], (T, Instant)>;

impl<T: Clone> TtlCache<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// On a miss, awaits `fetch`, which gives a value and its TTL. A failure (`None`) is not cached.
    pub(super) async fn get_or_fetch(
        &self,
        key: &impl Serialize,
        fetch: impl Future<Output = Option<(T, Duration)>>,
    ) -> Option<T> {
        let digest = Sha256::digest(serde_json::to_vec(key).ok()?).into();
        if let Some((value, _)) = self
            .entries()
            .get(&digest)
            .filter(|(_, expiry)| *expiry > Instant::now())
        {
            return Some(value.clone());
        }
        let (value, ttl) = fetch.await?;
        let mut entries = self.entries();
        let now = Instant::now();
        entries.retain(|_, (_, expiry)| *expiry > now);
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(digest, (value.clone(), now + ttl));
        Some(value)
    }

    fn entries(&self) -> MutexGuard<'_, Entries<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn values_expire_and_failures_are_not_cached() {
        let cache = TtlCache::new();
        let minute = Duration::from_secs(60);
        assert_eq!(cache.get_or_fetch(&"a", ready(None)).await, None);
        assert_eq!(
            cache.get_or_fetch(&"a", ready(Some((1, minute)))).await,
            Some(1)
        );
        assert_eq!(
            cache.get_or_fetch(&"a", ready(Some((2, minute)))).await,
            Some(1)
        );
        assert_eq!(cache.get_or_fetch(&"b", ready(None)).await, None);
        tokio::time::advance(minute).await;
        assert_eq!(cache.get_or_fetch(&"a", ready(None)).await, None);
    }
}
