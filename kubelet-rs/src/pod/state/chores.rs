//! The runtime calls that only need retrying until they work.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::runtime::{Observed, Sandbox};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(1);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::pod) enum Chore {
    CreateSandbox,
    Resize,
    StopSandbox(String),
    RemoveSandbox(String),
    RemoveContainer(String),
}

#[derive(Debug)]
pub(in crate::pod) struct ChoreFailure {
    pub(in crate::pod) message: String,
    /// The containers that a resize has changed all the same.
    pub(in crate::pod) resized: Vec<String>,
}

impl<E: std::fmt::Display> From<E> for ChoreFailure {
    fn from(cause: E) -> Self {
        Self {
            message: cause.to_string(),
            resized: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    busy: bool,
    succeeded: bool,
    pause: SignedDuration,
    retry_at: Timestamp,
}

#[derive(Debug, Default)]
pub(in crate::pod) struct Chores(BTreeMap<Chore, Progress>);

impl Chores {
    /// When the chore may next be tried, or None while it is under way.
    pub(in crate::pod) fn due(&self, chore: &Chore) -> Option<Timestamp> {
        self.0.get(chore).map_or(Some(Timestamp::MIN), |progress| {
            (!progress.busy).then_some(progress.retry_at)
        })
    }

    pub(in crate::pod) fn is_creating_sandbox(&self) -> bool {
        self.due(&Chore::CreateSandbox).is_none()
    }

    /// A sandbox that died by itself keeps its address until it is stopped.
    pub(in crate::pod) fn has_stopped(&self, sandbox: &Sandbox) -> bool {
        !sandbox.ready
            && self
                .0
                .get(&Chore::StopSandbox(sandbox.id.clone()))
                .is_some_and(|progress| progress.succeeded)
    }

    pub(super) fn has_failed_to_stop_a_sandbox(&self) -> bool {
        self.0.iter().any(|(chore, progress)| {
            matches!(chore, Chore::StopSandbox(_))
                && !progress.succeeded
                && !progress.pause.is_zero()
        })
    }

    pub(super) fn begin(&mut self, chore: &Chore) {
        self.0.entry(chore.clone()).or_default().busy = true;
    }

    /// There is a pause after a success too, in case the runtime goes on asking for the same chore.
    pub(super) fn end(&mut self, chore: &Chore, succeeded: bool, now: Timestamp) {
        let progress = self.0.entry(chore.clone()).or_default();
        let pause = if succeeded {
            FIRST_PAUSE
        } else {
            (progress.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)
        };
        *progress = Progress {
            busy: false,
            succeeded,
            pause,
            retry_at: now + pause,
        };
    }

    pub(super) fn forget_absent(&mut self, observed: &Observed) {
        self.0.retain(|chore, progress| {
            progress.busy
                || match chore {
                    Chore::CreateSandbox | Chore::Resize => true,
                    Chore::StopSandbox(id) | Chore::RemoveSandbox(id) => {
                        observed.sandboxes.iter().any(|s| s.id == *id)
                    }
                    Chore::RemoveContainer(id) => {
                        observed.instances.iter().any(|run| run.id == *id)
                    }
                }
        });
    }
}
