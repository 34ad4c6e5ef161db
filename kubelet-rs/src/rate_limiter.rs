//! A rate limiter that behaves as a token bucket, for settings such as `eventRecordQPS` and `eventBurst`.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) struct RateLimiter {
    /// The time to refill one token.
    refill_interval: Duration,
    burst: u32,
    /// When the bucket is full again, if no more requests come.
    full_at: Mutex<Instant>,
}

impl RateLimiter {
    /// A `qps` of zero means no limit.
    pub(crate) fn new(qps: u32, burst: u32) -> Self {
        let refill_interval = Duration::from_secs(1).checked_div(qps).unwrap_or_default();
        Self {
            refill_interval,
            burst: burst.max(1),
            full_at: Mutex::new(Instant::now()),
        }
    }

    /// Takes a token, and waits if there is none.
    pub(crate) async fn acquire(&self) {
        let time_until_full = {
            let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
            let now = Instant::now();
            *full_at = now.max(*full_at) + self.refill_interval;
            *full_at - now
        };
        if let Some(delay) = time_until_full.checked_sub(self.refill_interval * self.burst) {
            tokio::time::sleep(delay).await;
        }
    }

    /// Takes a token once there is one that nobody waits for in [`Self::acquire`].
    pub(crate) async fn acquire_spare(&self) {
        loop {
            let delay = {
                let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
                let now = Instant::now();
                let taken = now.max(*full_at) + self.refill_interval;
                let delay = (taken - now).saturating_sub(self.refill_interval * self.burst);
                if delay.is_zero() {
                    *full_at = taken;
                    return;
                }
                delay
            };
            tokio::time::sleep(delay).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let rate = RateLimiter::new(5, 10);
        let start = Instant::now();
        for _ in 0..20 {
            rate.acquire().await;
        }
        assert_eq!(start.elapsed(), Duration::from_secs(2));
    }
}
