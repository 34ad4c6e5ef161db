//! Restarts a pod's task after a panic, so that the panic affects no other pod.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use prometheus::IntCounter;

const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(crate) static PANICS: LazyLock<IntCounter> = LazyLock::new(|| {
    component::metrics::register(IntCounter::new(
        "kubelet_rs_pod_task_panics_total",
        "Panics in pods' tasks, each recovered from.",
    ))
});

/// Runs `task` again after each panic, until it returns.
pub(crate) async fn until_done<F: Future<Output = ()>>(uid: &str, task: impl Fn() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        tracing::error!(uid, "a pod's task panicked, and starts again");
        PANICS.inc();
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_counted_and_restarted_after_a_delay() {
        let runs = Cell::new(0);
        let start = tokio::time::Instant::now();
        until_done("uid", || async {
            assert_eq!(runs.replace(runs.get() + 1), 2)
        })
        .await;
        assert_eq!(runs.get(), 3);
        assert_eq!(PANICS.get(), 2);
        assert_eq!(start.elapsed(), 2 * RESTART_DELAY);
    }
}
