//! Has a crowd of new pods make their sandboxes a few at a time. Side by side they would only slow each other, and
//! all be ready last.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// Work that takes longer is waiting for something, such as a network plugin, and must not hold others up.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub(crate) struct Turns(Semaphore);

impl Turns {
    pub(crate) fn for_cores(cores: usize) -> Self {
        Self(Semaphore::new(cores.max(2) * 2))
    }

    /// None if it was called off before its turn came. Work that has begun runs to its end.
    pub(super) async fn run<T>(
        &self,
        called_off: &CancellationToken,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let turn = called_off.run_until_cancelled(self.0.acquire()).await?;
        let mut work = pin!(work);
        if let Ok(outcome) = timeout(LONGEST_TURN, &mut work).await {
            return Some(outcome);
        }
        drop(turn);
        Some(work.await)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// The milliseconds until each of six began, if it did.
    async fn beginnings(each_takes_ms: u64, called_off_at_ms: u64) -> Vec<Option<u128>> {
        let (turns, called_off, start) = (
            Turns::for_cores(2),
            CancellationToken::new(),
            Instant::now(),
        );
        let work = || async {
            let began = start.elapsed().as_millis();
            sleep(Duration::from_millis(each_takes_ms)).await;
            began
        };
        let call_off = async {
            sleep(Duration::from_millis(called_off_at_ms)).await;
            called_off.cancel();
        };
        tokio::join!(
            join_all((0..6).map(|_| turns.run(&called_off, work()))),
            call_off
        )
        .0
    }

    #[tokio::test(start_paused = true)]
    async fn a_few_go_at_a_time_in_order() {
        assert_eq!(
            beginnings(200, 9000).await,
            [0, 0, 0, 0, 200, 200].map(Some)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn stuck_work_gives_up_its_turn() {
        assert_eq!(
            beginnings(60_000, 9000).await,
            [0, 0, 0, 0, 1000, 1000].map(Some)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_those_that_wait_can_be_called_off() {
        assert_eq!(
            beginnings(200, 100).await,
            [Some(0), Some(0), Some(0), Some(0), None, None]
        );
    }
}
