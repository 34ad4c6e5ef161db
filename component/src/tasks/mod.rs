//! Spawns and supervises a daemon's tasks. Each has a name, and the daemon notices when one exits or stalls.

mod fault_injection;
mod heartbeat;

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

use self::fault_injection::Fault;
pub use self::heartbeat::Heartbeat;
use self::heartbeat::{HeartbeatState, STALL_CHECK_INTERVAL};
use crate::Causes;
use crate::metrics::register;
use crate::systemd::Watchdog;

/// The usual timeout of a [`Heartbeat`], for tasks whose steps take a few requests at most.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// After a task returns, how long to wait for another task's panic, which may be the real cause.
const PANIC_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

static RUNNING_TASKS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let options = opts!("daemon_tasks", "The daemon's running tasks, by name.");
    register(IntGaugeVec::new(options, &["task"]))
});

/// Why the daemon cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TaskExit {
    #[error("the task {0} has panicked")]
    Panicked(&'static str),
    #[error("the task {0} has ended")]
    Returned(&'static str),
    #[error("the task {0} has failed: {1}")]
    Failed(&'static str, String),
}

/// A handle to the supervisor of a daemon's tasks.
#[derive(Clone)]
pub struct Tasks(Arc<Shared>);

struct Shared {
    runtime: Handle,
    /// The task exit that ends the daemon, once there is one.
    exit: watch::Sender<Option<TaskExit>>,
    heartbeats: Mutex<Vec<Arc<HeartbeatState>>>,
    stalled: watch::Sender<Vec<&'static str>>,
}

impl Tasks {
    /// Tasks run on the caller's runtime, whichever thread spawns them.
    pub fn on_this_runtime() -> Self {
        Self(Arc::new(Shared {
            runtime: Handle::current(),
            exit: watch::Sender::default(),
            heartbeats: Mutex::default(),
            stalled: watch::Sender::default(),
        }))
    }

    /// Spawns a task that must run as long as the daemon does. If it returns or panics, the daemon exits.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = self.clone();
        self.spawn_finite(
            name,
            task.map(move |()| tasks.record_exit(TaskExit::Returned(name))),
        );
    }

    /// Spawns a task that may return or be aborted. Only its panic ends the daemon.
    ///
    /// The task does not inherit the caller's span, because it may serve many pods. To log with a pod's fields,
    /// pass `task.instrument(span)` or `task.in_current_span()`.
    pub fn spawn_finite(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let tasks = self.clone();
        let running = RunningGuard::new(name);
        // Without the box, the wrapping future would be twice the task's size.
        let task = Box::pin(task);
        let run = async move {
            let _running = running;
            if fault_injection::inject(name) == Some(Fault::Stall) {
                std::future::pending::<()>().await;
            }
            task.await;
        };
        self.0.runtime.spawn(async move {
            if AssertUnwindSafe(run).catch_unwind().await.is_err() {
                tasks.record_exit(TaskExit::Panicked(name));
            }
        })
    }

    /// As [`Self::spawn`], for work that blocks.
    pub fn spawn_thread(
        &self,
        name: &'static str,
        task: impl FnOnce() -> Result<(), BoxError> + Send + 'static,
    ) -> std::io::Result<()> {
        let tasks = self.clone();
        let running = RunningGuard::new(name);
        let run = move || {
            let _running = running;
            while fault_injection::inject(name) == Some(Fault::Stall) {
                std::thread::park();
            }
            task()
        };
        let thread = std::thread::Builder::new().name(name.to_owned());
        let run_and_report = move || {
            tasks.record_exit(match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Ok(())) => TaskExit::Returned(name),
                Ok(Err(error)) => TaskExit::Failed(name, Causes(&*error).to_string()),
                Err(_) => TaskExit::Panicked(name),
            });
        };
        thread.spawn(run_and_report)?;
        Ok(())
    }

    /// A heartbeat for the named task, which counts as stalled once it has been busy for `timeout` without waiting.
    pub fn heartbeat(&self, name: &'static str, timeout: Duration) -> Heartbeat {
        let state = Arc::new(HeartbeatState::new(name, timeout));
        self.heartbeats().push(state.clone());
        Heartbeat(state)
    }

    /// The names of the tasks that have a heartbeat.
    pub fn names_with_heartbeat(&self) -> Vec<&'static str> {
        self.heartbeats().iter().map(|state| state.name).collect()
    }

    /// The names of the tasks that have stalled, as [`Self::supervise`] finds them.
    pub fn stalled(&self) -> watch::Receiver<Vec<&'static str>> {
        self.0.stalled.subscribe()
    }

    /// Feeds the watchdog for as long as no task has stalled. Returns when one has ended, and the daemon must exit.
    pub async fn supervise(&self, mut watchdog: Watchdog) -> TaskExit {
        let mut cause = self.0.exit.subscribe();
        let mut checks = tokio::time::interval(STALL_CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let exit = cause.borrow_and_update().clone();
            if let Some(exit) = exit {
                return self.root_cause(exit).await;
            }
            let is_healthy = self.0.stalled.borrow().is_empty();
            tokio::select! {
                _ = cause.changed() => {}
                _ = checks.tick() => self.check_heartbeats(),
                () = watchdog.feed(), if is_healthy => {}
            }
        }
    }

    async fn root_cause(&self, first: TaskExit) -> TaskExit {
        let mut cause = self.0.exit.subscribe();
        let failure = cause.wait_for(|cause| !matches!(cause, Some(TaskExit::Returned(_))));
        match tokio::time::timeout(PANIC_REPORT_TIMEOUT, failure).await {
            Ok(Ok(failure)) => failure.clone().unwrap_or(first),
            _ => first,
        }
    }

    fn check_heartbeats(&self) {
        let stalled: Vec<_> = self
            .heartbeats()
            .iter()
            .filter_map(|state| state.check().then_some(state.name))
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

    /// Keeps the first exit, except that a panic or failure replaces a plain return. A panicking task closes its
    /// channels as it unwinds, so other tasks can return before the panic is recorded.
    fn record_exit(&self, exit: TaskExit) {
        self.0.exit.send_modify(|cause| match (&cause, &exit) {
            (Some(TaskExit::Returned(_)), TaskExit::Returned(_)) => {}
            (None | Some(TaskExit::Returned(_)), _) => *cause = Some(exit),
            _ => {}
        });
    }

    fn heartbeats(&self) -> std::sync::MutexGuard<'_, Vec<Arc<HeartbeatState>>> {
        self.0
            .heartbeats
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts a task in the metric for as long as it lives.
struct RunningGuard(IntGauge);

impl RunningGuard {
    fn new(name: &str) -> Self {
        let gauge = RUNNING_TASKS.with_label_values(&[name]);
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for RunningGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    async fn exit_within(tasks: &Tasks, limit: Duration) -> Option<TaskExit> {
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
        assert_eq!(exit_within(&tasks, MINUTE).await, None);
        assert_eq!(
            exit_within(&tasks, 2 * MINUTE).await,
            Some(TaskExit::Returned("lease"))
        );
    }

    #[tokio::test]
    async fn a_panic_is_reported_instead_of_the_returns_that_it_causes() {
        let tasks = Tasks::on_this_runtime();
        let (sender, receiver) = tokio::sync::oneshot::channel::<()>();
        tasks.spawn("reader", async { assert!(receiver.await.is_err()) });
        let writer = move || {
            let _sender = sender;
            panic!("on purpose")
        };
        tasks.spawn_thread("writer", writer).unwrap();
        assert_eq!(
            exit_within(&tasks, MINUTE).await,
            Some(TaskExit::Panicked("writer"))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_task_stalls_and_a_waiting_one_does_not() {
        let tasks = Tasks::on_this_runtime();
        let heartbeat = tasks.heartbeat("syncloop", MINUTE);
        tasks.spawn("syncloop", async move {
            heartbeat.wait(sleep(10 * MINUTE)).await;
            sleep(2 * MINUTE).await;
            heartbeat.wait(std::future::pending()).await
        });
        let mut stalled = Vec::new();
        for seconds in [650, 20, 60] {
            exit_within(&tasks, Duration::from_secs(seconds)).await;
            stalled.push(tasks.stalled().borrow().clone());
        }
        assert_eq!(stalled, [vec![], vec!["syncloop"], vec![]]);
    }
}
