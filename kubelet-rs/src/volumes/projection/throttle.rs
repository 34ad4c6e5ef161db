//! Combines rapid changes to a volume's sources into fewer updates, because each update rewrites all of its files.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const INITIAL_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(10);

/// The first update is immediate. The delay after each update doubles for as long as changes keep coming.
pub(super) struct UpdateThrottle {
    delay: Duration,
    next_update_at: Instant,
}

impl UpdateThrottle {
    pub(super) fn new() -> Self {
        Self {
            delay: Duration::ZERO,
            next_update_at: Instant::now(),
        }
    }

    pub(super) fn record_update(&mut self) {
        let was_quiet = self.next_update_at.elapsed() >= self.delay;
        self.delay = if was_quiet {
            INITIAL_DELAY
        } else {
            (self.delay * 2).min(MAX_DELAY)
        };
        self.next_update_at = Instant::now() + self.delay;
    }

    pub(super) async fn until_next_update(&self) {
        if Instant::now() < self.next_update_at {
            sleep_until(self.next_update_at).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_delay_doubles_while_changes_continue_and_then_resets() {
        let mut throttle = UpdateThrottle::new();
        let start = Instant::now();
        let mut times = Vec::new();
        for quiet_seconds in [0, 0, 0, 0, 0, 0, 0, 65, 0] {
            tokio::time::sleep(Duration::from_secs(quiet_seconds)).await;
            throttle.until_next_update().await;
            throttle.record_update();
            times.push(start.elapsed().as_secs());
        }
        assert_eq!(times, [0, 1, 3, 7, 15, 25, 35, 100, 101]);
    }
}
