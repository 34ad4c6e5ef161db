//! The owner of a daemon's tasks. Each has a name, and none can end or stall unseen.

mod heartbeat;
mod provoked;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use prometheus::{IntGauge, IntGaugeVec, opts};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::MissedTickBehavior;
use tower::BoxError;

pub use self::heartbeat::Heartbeat;
use self::heartbeat::{CHECK_PERIOD, Pulse};
use self::provoked::Fault;
use crate::Causes;
use crate::metrics::register;
use crate::service::Watchdog;

/// The limit of a [`Heartbeat`] for work that takes a moment, or a few requests.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);
/// How long the end of a task waits for news of a panic that may have brought it on.
const UNWINDING_TIME: Duration = Duration::from_secs(1);

static RUNNING: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let options = opts!("daemon_tasks", "The daemon's running tasks, by name.");
    register(IntGaugeVec::new(options, &["task"]))
});

/// Why the daemon cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Ended {
    #[error("the task {0} has panicked")]
    Panicked(&'static str),
    #[error("the task {0} has ended")]
    Returned(&'static str),
    #[error("the task {0} has failed: {1}")]
    Failed(&'static str, String),
}

#[derive(Clone)]
pub struct Tasks(Arc<Shared>);

struct Shared {
    runtime: Handle,
    cause: watch::Sender<Option<Ended>>,
    pulses: Mutex<Vec<Arc<Pulse>>>,
    stalled: watch::Sender<Vec<&'static str>>,
}

impl Tasks {
    /// Tasks run on the caller's runtime, whichever thread spawns them.
    pub fn on_this_runtime() -> Self {
        Self(Arc::new(Shared {
            runtime: Handle::current(),
            cause: watch::Sender::default(),
            pulses: Mutex::default(),
            stalled: watch::Sender::default(),
        }))
    }

    /// Runs what the daemon needs for as long as it lives.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = self.clone();
        self.spawn_finite(name, task.map(move |()| tasks.end(Ended::Returned(name))));
    }

    /// Runs what may end, or be aborted. Only its panic ends the daemon.
    pub fn spawn_finite(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let (tasks, running) = (self.clone(), Running::count(name));
        // A box keeps the wrapper from holding room for the task twice.
        let task = Box::pin(task);
        let run = async move {
            let _running = running;
            if provoked::strike(name) == Some(Fault::Stall) {
                std::future::pending::<()>().await;
            }
            task.await;
        };
        self.0.runtime.spawn(async move {
            if AssertUnwindSafe(run).catch_unwind().await.is_err() {
                tasks.end(Ended::Panicked(name));
            }
        })
    }

    /// As [`Self::spawn`], for work that blocks.
    pub fn spawn_thread(
        &self,
        name: &'static str,
        task: impl FnOnce() -> Result<(), BoxError> + Send + 'static,
    ) -> std::io::Result<()> {
        let (tasks, running) = (self.clone(), Running::count(name));
        let run = move || {
            let _running = running;
            while provoked::strike(name) == Some(Fault::Stall) {
                std::thread::park();
            }
            task()
        };
        let thread = std::thread::Builder::new().name(name.to_owned());
        let report_end = move || {
            tasks.end(match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Ok(())) => Ended::Returned(name),
                Ok(Err(error)) => Ended::Failed(name, Causes(&*error).to_string()),
                Err(_) => Ended::Panicked(name),
            });
        };
        thread.spawn(report_end).map(drop)
    }

    /// For the task of this name, which counts as stalled once it has worked for `limit` without a wait.
    pub fn heartbeat(&self, name: &'static str, limit: Duration) -> Heartbeat {
        let pulse = Arc::new(Pulse::new(name, limit));
        self.pulses().push(pulse.clone());
        Heartbeat(pulse)
    }

    /// The names of the tasks that have a heartbeat.
    pub fn with_heartbeat(&self) -> Vec<&'static str> {
        self.pulses().iter().map(|pulse| pulse.name).collect()
    }

    /// The names of the tasks that have stalled, as [`Self::supervise`] finds them.
    pub fn stalled(&self) -> watch::Receiver<Vec<&'static str>> {
        self.0.stalled.subscribe()
    }

    /// Feeds the watchdog for as long as no task has stalled. Returns when one has ended, and the daemon must exit.
    pub async fn supervise(&self, mut watchdog: Watchdog) -> Ended {
        let mut cause = self.0.cause.subscribe();
        let mut checks = tokio::time::interval(CHECK_PERIOD);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let ended = cause.borrow_and_update().clone();
            if let Some(ended) = ended {
                return self.root_cause(ended).await;
            }
            let is_well = self.0.stalled.borrow().is_empty();
            tokio::select! {
                _ = cause.changed() => {}
                _ = checks.tick() => self.check_pulses(),
                () = watchdog.feed(), if is_well => {}
            }
        }
    }

    async fn root_cause(&self, first: Ended) -> Ended {
        let mut cause = self.0.cause.subscribe();
        let worse = cause.wait_for(|cause| !matches!(cause, Some(Ended::Returned(_))));
        match tokio::time::timeout(UNWINDING_TIME, worse).await {
            Ok(Ok(worse)) => worse.clone().unwrap_or(first),
            _ => first,
        }
    }

    fn check_pulses(&self) {
        let stalled: Vec<_> = self
            .pulses()
            .iter()
            .filter_map(|pulse| pulse.check().then_some(pulse.name))
            .collect();
        if stalled == *self.0.stalled.borrow() {
            return;
        } else if stalled.is_empty() {
            tracing::info!("all tasks make progress again");
        } else {
            tracing::error!(tasks = stalled.join(", "), "tasks have stalled");
        }
        self.0.stalled.send_replace(stalled);
    }

    /// The first end is the cause, unless a worse one follows: a task's channels close as it unwinds, so others can
    /// end before its panic is known.
    fn end(&self, ended: Ended) {
        self.0.cause.send_modify(|cause| match (&cause, &ended) {
            (Some(Ended::Returned(_)), Ended::Returned(_)) => {}
            (None | Some(Ended::Returned(_)), _) => *cause = Some(ended),
            _ => {}
        });
    }

    fn pulses(&self) -> std::sync::MutexGuard<'_, Vec<Arc<Pulse>>> {
        self.0.pulses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts a task in the metric for as long as it lives.
struct Running(IntGauge);

impl Running {
    fn count(name: &str) -> Self {
        let gauge = RUNNING.with_label_values(&[name]);
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    async fn end_within(tasks: &Tasks, limit: Duration) -> Option<Ended> {
        let supervision = tasks.supervise(Watchdog::from_environment());
        timeout(limit, supervision).await.ok()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_finite_task_may_end() {
        let tasks = Tasks::on_this_runtime();
        tasks.spawn_finite("done", async {});
        tasks
            .spawn_finite("aborted", std::future::pending())
            .abort();
        tasks.spawn("lease", sleep(2 * MINUTE));
        assert_eq!(end_within(&tasks, MINUTE).await, None);
        assert_eq!(
            end_within(&tasks, 2 * MINUTE).await,
            Some(Ended::Returned("lease"))
        );
    }

    #[tokio::test]
    async fn a_panic_is_named_and_not_the_ends_that_it_brings_on() {
        let tasks = Tasks::on_this_runtime();
        let (sender, receiver) = tokio::sync::oneshot::channel::<()>();
        tasks.spawn("reader", receiver.map(drop));
        let writer = move || {
            let _sender = sender;
            panic!("on purpose")
        };
        tasks.spawn_thread("writer", writer).unwrap();
        assert_eq!(
            end_within(&tasks, MINUTE).await,
            Some(Ended::Panicked("writer"))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_stalls_by_long_work_and_never_by_waiting() {
        let tasks = Tasks::on_this_runtime();
        let heartbeat = tasks.heartbeat("syncloop", MINUTE);
        tasks.spawn("syncloop", async move {
            heartbeat.wait(sleep(10 * MINUTE)).await;
            sleep(2 * MINUTE).await;
            heartbeat.wait(std::future::pending()).await
        });
        let mut stalled = Vec::new();
        for seconds in [650, 20, 60] {
            end_within(&tasks, Duration::from_secs(seconds)).await;
            stalled.push(tasks.stalled().borrow().clone());
        }
        assert_eq!(stalled, [vec![], vec!["syncloop"], vec![]]);
    }
}
