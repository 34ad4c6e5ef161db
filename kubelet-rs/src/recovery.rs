//! Keeps a panic in one of a pod's tasks from costing more than that task.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use prometheus::IntCounter;

const PAUSE: Duration = Duration::from_secs(1);

pub(crate) static PANICS: LazyLock<IntCounter> = LazyLock::new(|| {
    component::metrics::register(IntCounter::new(
        "kubelet_rs_pod_task_panics_total",
        "Panics in pods' tasks, each recovered from.",
    ))
});

pub(crate) async fn until_done<F: Future<Output = ()>>(uid: &str, task: impl Fn() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        tracing::error!(uid, "a pod's task panicked, and starts again");
        PANICS.inc();
        tokio::time::sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_counted_and_run_again_after_a_pause() {
        let (runs, start) = (Cell::new(0), tokio::time::Instant::now());
        until_done("uid", || async {
            assert_eq!(runs.replace(runs.get() + 1), 2)
        })
        .await;
        assert_eq!(
            (runs.get(), PANICS.get(), start.elapsed()),
            (3, 2, 2 * PAUSE)
        );
    }
}
