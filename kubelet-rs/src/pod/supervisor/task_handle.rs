//! The supervisor's record of a pod that has a task.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::pod::task::{PodUpdate, SourceState};
use crate::pod_store::KillRequest;
use crate::spec::PodExt;

/// How long after the end of its grace period new pods still wait for a terminating pod.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct TaskHandle {
    pub(super) updates: watch::Sender<PodUpdate>,
    /// Makes the task read the pod from the runtime again.
    pub(super) resync: Arc<Notify>,
    pub(super) stage: TaskStage,
    /// We have recorded an Event to say that the re-created pod waits for its old task.
    pub(super) recorded_recreation: bool,
}

/// How a pod with a task affects the admission of new pods.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TaskStage {
    Active,
    /// The pod was removed or killed. New pods wait for its resources and its name, and are not rejected.
    Terminating {
        overdue_at: Instant,
    },
    /// The pod should have terminated long ago, so new pods no longer wait for it.
    Overdue,
    Terminated,
}

impl TaskHandle {
    pub(super) fn new(update: PodUpdate) -> Self {
        let is_gone = update.source_state.is_gone();
        let mut handle = Self {
            updates: watch::Sender::new(update),
            resync: Arc::default(),
            stage: TaskStage::Active,
            recorded_recreation: false,
        };
        if is_gone {
            handle.begin_termination(None);
        }
        handle
    }

    /// Tells the task that its source no longer lists the pod.
    ///
    /// If the watch shows an API pod go before the kubelet has deleted it, it was deleted by force. If it `vanished`
    /// while the watch was down, it keeps its grace period, as it does upstream.
    pub(super) fn remove(&mut self, vanished: bool) {
        self.updates.send_if_modified(|update| {
            if update.source_state.is_gone() {
                return false;
            }
            update.source_state = if vanished || update.pod.is_static() {
                SourceState::Removed
            } else {
                SourceState::ForceDeleted
            };
            true
        });
        let is_forced = self.updates.borrow().source_state == SourceState::ForceDeleted;
        self.begin_termination(is_forced.then_some(0));
    }

    pub(super) fn kill(&mut self, request: KillRequest) {
        self.begin_termination(request.max_grace_seconds);
        self.updates
            .send_modify(|update| update.kill_request = Some(request));
    }

    fn begin_termination(&mut self, max_grace_seconds: Option<i64>) {
        let pod_grace_seconds = self.updates.borrow().pod.termination_grace_period_seconds();
        let seconds = pod_grace_seconds.min(max_grace_seconds.unwrap_or(i64::MAX));
        let grace = Duration::from_secs(seconds.clamp(0, i32::MAX.into()).unsigned_abs());
        let deadline = Instant::now() + grace + TERMINATION_TIMEOUT;
        match &mut self.stage {
            TaskStage::Active => {
                self.stage = TaskStage::Terminating {
                    overdue_at: deadline,
                }
            }
            TaskStage::Terminating { overdue_at } => *overdue_at = deadline.min(*overdue_at),
            TaskStage::Overdue | TaskStage::Terminated => {}
        }
    }

    /// Returns `None` unless the pod is terminating.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        match self.stage {
            TaskStage::Terminating { overdue_at } => Some(overdue_at),
            _ => None,
        }
    }

    pub(super) fn full_name(&self) -> String {
        self.updates.borrow().pod.full_name()
    }
}
