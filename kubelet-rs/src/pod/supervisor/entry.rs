//! What the supervisor keeps of a pod that has a task.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::pod::task::Assignment;
use crate::registry::Failure;
use crate::spec::PodExt;

/// New pods wait for one that is leaving until its grace period has been over for so long.
const STOP_MARGIN: Duration = Duration::from_secs(30);

pub(super) struct Entry {
    pub(super) assignment: watch::Sender<Assignment>,
    pub(super) nudge: Arc<Notify>,
    pub(super) stage: Stage,
    /// Its source has it again, and has been told that it must be taken down first.
    pub(super) is_wanted_back: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Active,
    /// The scheduler counts it as gone, and new pods wait for its room and its name.
    Leaving {
        overdue_at: Instant,
    },
    /// It should have stopped long ago, and nothing waits for it any more.
    Overdue,
    /// Nothing of it runs.
    Stopped,
}

impl Entry {
    pub(super) fn new(assignment: Assignment) -> Self {
        Self {
            assignment: watch::Sender::new(assignment),
            nudge: Arc::default(),
            stage: Stage::Active,
            is_wanted_back: false,
        }
    }

    /// Its source no longer has it. An object that we see leave the API before we are done with it was deleted by force.
    /// One that has `vanished` while we were cut off keeps its grace period, as upstream's does.
    pub(super) fn remove(&mut self, vanished: bool) {
        self.assignment.send_if_modified(|assignment| {
            if assignment.removed {
                return false;
            }
            let is_from_api = assignment.pod.spec.is_some() && !assignment.pod.is_static();
            assignment.is_forced = is_from_api && !vanished;
            assignment.removed = true;
            true
        });
        let is_forced = self.assignment.borrow().is_forced;
        self.leave(is_forced.then_some(0));
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        self.leave(failure.grace_seconds);
        self.assignment
            .send_modify(|assignment| assignment.failure = Some(failure));
    }

    fn leave(&mut self, most_seconds: Option<i64>) {
        let own_seconds = self.assignment.borrow().pod.grace_seconds();
        let seconds = own_seconds.min(most_seconds.unwrap_or(i64::MAX));
        let grace = Duration::from_secs(seconds.clamp(0, i32::MAX.into()).unsigned_abs());
        let deadline = Instant::now() + grace + STOP_MARGIN;
        match &mut self.stage {
            Stage::Active => {
                self.stage = Stage::Leaving {
                    overdue_at: deadline,
                }
            }
            Stage::Leaving { overdue_at } => *overdue_at = deadline.min(*overdue_at),
            Stage::Overdue | Stage::Stopped => {}
        }
    }

    /// None unless it is leaving.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        match self.stage {
            Stage::Leaving { overdue_at } => Some(overdue_at),
            _ => None,
        }
    }

    pub(super) fn full_name(&self) -> String {
        self.assignment.borrow().pod.full_name()
    }
}
