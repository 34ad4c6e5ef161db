//! When a container that has exited may start again (`CrashLoopBackOff`).

use component::features::Gate;
use jiff::{SignedDuration, Timestamp};

use super::container::{ContainerRecord, was_oom_killed};
use super::kill::KillReason;
use crate::config::Config;
use crate::runtime::{SIGKILL_EXIT_CODE, SandboxStatus, labels};

const INITIAL_BACKOFF_DELAY: SignedDuration = SignedDuration::from_secs(10);
const REDUCED_INITIAL_BACKOFF_DELAY: SignedDuration = SignedDuration::from_secs(1);
/// Enough to exceed any maximum back-off, and too few to overflow.
const MAX_DOUBLINGS: u32 = 9;
/// An instance that has run for longer than this resets the back-off.
const BACKOFF_RESET_PERIOD: SignedDuration = SignedDuration::from_mins(10);
/// Upstream relists once a second, so it may take this long to see an exit too.
const SANDBOX_STOP_DELAY: SignedDuration = SignedDuration::from_secs(1);
/// `RestartAllContainers` has no back-off. This keeps a pod that always asks for it from spinning.
const MIN_RESTART_ALL_INTERVAL: SignedDuration = SignedDuration::from_secs(1);

/// The first back-off and the longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CrashBackoffLimits {
    initial: SignedDuration,
    max: SignedDuration,
}

impl CrashBackoffLimits {
    pub(crate) fn from_config(config: &Config) -> Self {
        let max = config.max_container_restart_period.try_into();
        Self {
            initial: if config
                .features
                .enabled(Gate::ReduceDefaultCrashLoopBackOffDecay)
            {
                REDUCED_INITIAL_BACKOFF_DELAY
            } else {
                INITIAL_BACKOFF_DELAY
            },
            max: max.unwrap_or_default(),
        }
    }
}

impl ContainerRecord {
    /// The earliest time for the next start, or `None` if no back-off applies.
    pub(in crate::pod) fn next_start_at(&self, limits: CrashBackoffLimits) -> Option<Timestamp> {
        let delay = self.restart_delay(limits);
        let after_crash = self
            .latest
            .as_ref()
            .filter(|_| !delay.is_zero())
            .map(|instance| instance.finished_at + delay);
        let after_failed_start = self.start_backoff.as_ref().map(|backoff| backoff.retry_at);
        let superseded = self.latest.as_ref().filter(|_| self.is_superseded);
        let after_restart_of_all =
            superseded.and_then(|last| last.created_at.checked_add(MIN_RESTART_ALL_INTERVAL).ok());
        after_crash
            .max(after_failed_start)
            .max(after_restart_of_all)
    }

    /// How long to wait after the exit of the latest instance.
    ///
    /// Upstream restarts a container in the same sync in which it kills it for a failed probe. Its `doBackOff` then
    /// counts from the exit of the previous instance, so the back-off may be over already.
    pub(in crate::pod) fn restart_delay(&self, limits: CrashBackoffLimits) -> SignedDuration {
        let backoff = self.crash_backoff(limits);
        let failed_probe = self
            .kill
            .as_ref()
            .is_some_and(|kill| matches!(kill.reason, KillReason::ProbeFailed { .. }));
        if let Some(latest) = &self.latest
            && let Some(previous) = &self.previous
            && failed_probe
            && latest.finished_at.duration_since(previous.finished_at) >= backoff
        {
            return SignedDuration::ZERO;
        }
        backoff
    }

    /// The back-off to store in an annotation of the next instance.
    pub(in crate::pod) fn next_crash_backoff(&self, limits: CrashBackoffLimits) -> SignedDuration {
        if self.latest.is_none() || self.is_superseded {
            return SignedDuration::ZERO;
        }
        let doubled = self.crash_backoff(limits) * 2;
        doubled.max(limits.initial).min(limits.max)
    }

    /// The back-off of the latest instance. It is stored in an annotation, so it survives a restart of the kubelet.
    fn crash_backoff(&self, limits: CrashBackoffLimits) -> SignedDuration {
        let Some(instance) = &self.latest else {
            return SignedDuration::ZERO;
        };
        // As upstream's `GetBackoffKey`: a new image or new resources may fix the crash, so they reset the back-off.
        let has_changed = instance.container_hash != self.hash
            || self.is_resizing()
            || self.backoff_exempt_id.as_ref() == Some(&instance.id);
        let began_at = instance.started_at.max(instance.created_at);
        if has_changed
            || self.is_superseded
            || instance.finished_at.duration_since(began_at) > BACKOFF_RESET_PERIOD
        {
            return SignedDuration::ZERO;
        }
        let annotation = instance.annotations.get(labels::BACK_OFF_SECONDS);
        let stored_seconds = annotation.and_then(|seconds| seconds.parse().ok());
        // An instance that upstream's kubelet created has no such annotation.
        let from_restart_count = || match instance.restart_count.checked_sub(1) {
            Some(doublings) => limits.initial.as_secs() << doublings.min(MAX_DOUBLINGS),
            None => 0,
        };
        SignedDuration::from_secs(stored_seconds.unwrap_or_else(from_restart_count))
            .clamp(SignedDuration::ZERO, limits.max)
    }

    /// Delays the restart of a container that someone else has killed, in case its sandbox is being stopped.
    ///
    /// A runtime that stops a sandbox kills the containers first, and still reports the sandbox as ready meanwhile.
    pub(in crate::pod) fn sandbox_may_be_stopping_until(
        &self,
        sandbox: &SandboxStatus,
    ) -> Option<Timestamp> {
        let instance = self.latest.as_ref()?;
        let was_killed = instance.has_exited()
            && instance.exit_code == SIGKILL_EXIT_CODE
            && !was_oom_killed(instance);
        if was_killed && self.ran_in(sandbox) && self.kill.is_none() {
            instance.finished_at.checked_add(SANDBOX_STOP_DELAY).ok()
        } else {
            None
        }
    }
}
