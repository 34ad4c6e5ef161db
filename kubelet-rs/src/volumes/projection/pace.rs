//! Coalesces quick edits of a volume's sources, since each update writes all of its files.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The first update comes at once. The pause after each doubles for as long as edits keep coming.
pub(super) struct Pace {
    pause: Duration,
    next_update_at: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            pause: Duration::ZERO,
            next_update_at: Instant::now(),
        }
    }

    pub(super) fn note_update(&mut self) {
        let was_quiet = self.next_update_at.elapsed() >= self.pause;
        self.pause = if was_quiet {
            FIRST_PAUSE
        } else {
            (self.pause * 2).min(LONGEST_PAUSE)
        };
        self.next_update_at = Instant::now() + self.pause;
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
    async fn constant_edits_are_written_ever_more_seldom_and_a_lone_one_at_once() {
        let (mut pace, start, mut times) = (Pace::new(), Instant::now(), Vec::new());
        for quiet_seconds in [0, 0, 0, 0, 0, 0, 0, 65, 0] {
            tokio::time::sleep(Duration::from_secs(quiet_seconds)).await;
            pace.until_next_update().await;
            pace.note_update();
            times.push(start.elapsed().as_secs());
        }
        assert_eq!(times, [0, 1, 3, 7, 15, 25, 35, 100, 101]);
    }
}
