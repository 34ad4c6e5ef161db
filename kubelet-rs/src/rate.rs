//! Spaces requests out, after a first burst.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) struct Rate {
    spacing: Duration,
    burst: u32,
    /// When the requests so far would be done with, had they come evenly.
    paid_until: Mutex<Instant>,
}

impl Rate {
    /// Zero a second means no bound.
    pub(crate) fn new(per_second: u32, burst: u32) -> Self {
        let spacing = Duration::from_secs(1)
            .checked_div(per_second)
            .unwrap_or_default();
        Self {
            spacing,
            burst: burst.max(1),
            paid_until: Mutex::new(Instant::now()),
        }
    }

    pub(crate) async fn admit(&self) {
        let debt = {
            let (mut paid_until, now) = (
                self.paid_until
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner),
                Instant::now(),
            );
            *paid_until = now.max(*paid_until) + self.spacing;
            *paid_until - now
        };
        if let Some(pause) = debt.checked_sub(self.spacing * self.burst) {
            tokio::time::sleep(pause).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let (rate, start) = (Rate::new(5, 10), Instant::now());
        for _ in 0..20 {
            rate.admit().await;
        }
        assert_eq!(start.elapsed(), Duration::from_secs(2));
    }
}
