//! The API server's recent answers.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

const MOST_ENTRIES: usize = 4096;

/// Questions are kept as digests, since they may be tokens, and of any size.
pub(super) struct Cache<T>(Mutex<Entries<T>>);

type Entries<T> = HashMap<[u8; 32], (T, Instant)>;

impl<T: Clone> Cache<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// `ask` gives an answer and how long it holds. A failure to answer is not kept.
    pub(super) async fn get_or(
        &self,
        question: &impl Serialize,
        ask: impl Future<Output = Option<(T, Duration)>>,
    ) -> Option<T> {
        let key = Sha256::digest(serde_json::to_vec(question).ok()?).into();
        if let Some((answer, _)) = self
            .entries()
            .get(&key)
            .filter(|(_, expiry)| *expiry > Instant::now())
        {
            return Some(answer.clone());
        }
        let (answer, lifetime) = ask.await?;
        let (mut entries, now) = (self.entries(), Instant::now());
        entries.retain(|_, (_, expiry)| *expiry > now);
        if entries.len() >= MOST_ENTRIES {
            entries.clear();
        }
        entries.insert(key, (answer.clone(), now + lifetime));
        Some(answer)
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
    async fn an_answer_holds_for_its_lifetime_and_a_failure_not_at_all() {
        let (cache, minute) = (Cache::new(), Duration::from_secs(60));
        assert_eq!(cache.get_or(&"a", ready(None)).await, None);
        assert_eq!(cache.get_or(&"a", ready(Some((1, minute)))).await, Some(1));
        assert_eq!(cache.get_or(&"a", ready(Some((2, minute)))).await, Some(1));
        assert_eq!(cache.get_or(&"b", ready(None)).await, None);
        tokio::time::advance(minute).await;
        assert_eq!(cache.get_or(&"a", ready(None)).await, None);
    }
}
