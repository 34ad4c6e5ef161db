//! Limits how many sandboxes are created at once. In a burst of new pods they would otherwise slow each other down,
//! and all become ready late.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// Work that takes longer is waiting for something, such as a network plugin, so it gives up its permit.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);
const PERMITS_PER_CORE: usize = 2;
const MIN_PERMITS: usize = 4;

pub(crate) struct SandboxLimiter(Semaphore);

impl SandboxLimiter {
    pub(crate) fn for_cores(cores: usize) -> Self {
        Self(Semaphore::new((cores * PERMITS_PER_CORE).max(MIN_PERMITS)))
    }

    /// Returns `None` if `cancel` fires while this waits for a permit. Work that has begun runs to its end.
    pub(super) async fn run<T>(
        &self,
        cancel: &CancellationToken,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let permit = cancel.run_until_cancelled(self.0.acquire()).await?;
        let mut work = pin!(work);
        if let Ok(outcome) = timeout(PERMIT_TIMEOUT, &mut work).await {
            return Some(outcome);
        }
        drop(permit);
        Some(work.await)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// For each of six jobs, the milliseconds until it began, if it did.
    async fn start_times(each_takes_ms: u64, cancel_at_ms: u64) -> Vec<Option<u128>> {
        let limiter = SandboxLimiter::for_cores(2);
        let cancel = CancellationToken::new();
        let start = Instant::now();
        let work = || async {
            let began = start.elapsed().as_millis();
            sleep(Duration::from_millis(each_takes_ms)).await;
            began
        };
        let cancel_later = async {
            sleep(Duration::from_millis(cancel_at_ms)).await;
            cancel.cancel();
        };
        tokio::join!(
            join_all((0..6).map(|_| limiter.run(&cancel, work()))),
            cancel_later
        )
        .0
    }

    #[tokio::test(start_paused = true)]
    async fn four_jobs_run_at_a_time_in_order() {
        assert_eq!(
            start_times(200, 9000).await,
            [0, 0, 0, 0, 200, 200].map(Some)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_job_gives_up_its_permit() {
        assert_eq!(
            start_times(60_000, 9000).await,
            [0, 0, 0, 0, 1000, 1000].map(Some)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_waiting_jobs_can_be_cancelled() {
        assert_eq!(
            start_times(200, 100).await,
            [Some(0), Some(0), Some(0), Some(0), None, None]
        );
    }
}
