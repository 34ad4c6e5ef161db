//! Contains a panic in the work for one pod, so that it affects no other pod.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use prometheus::IntCounter;

const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(crate) static POD_TASK_PANICS: LazyLock<IntCounter> = LazyLock::new(|| {
    component::metrics::counter(
        "kubelet_rs_pod_task_panics_total",
        "Panics in pods' tasks, each recovered from.",
    )
});

/// Runs `task` again after each panic, until it returns. Call it in the pod's span.
pub(crate) async fn restart_on_panic<F: Future<Output = ()>>(task: impl Fn() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        tracing::error!("a pod's task panicked, and starts again");
        POD_TASK_PANICS.inc();
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the task panicked")]
pub(crate) struct Panicked;

/// Turns a panic into an error. For work on one pod or volume in a task whose panic would end the daemon.
pub(crate) async fn catch_panic<F: Future>(work: F) -> Result<F::Output, Panicked> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .map_err(|_| Panicked)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_counted_and_restarted_after_a_delay() {
        let runs = Cell::new(0);
        let start = tokio::time::Instant::now();
        restart_on_panic(|| async { assert_eq!(runs.replace(runs.get() + 1), 2) }).await;
        assert_eq!(runs.get(), 3);
        assert_eq!(POD_TASK_PANICS.get(), 2);
        assert_eq!(start.elapsed(), 2 * RESTART_DELAY);
    }
}
