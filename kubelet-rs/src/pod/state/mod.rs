//! All that a pod's task knows, and how each piece of news changes it. No I/O and no clock.

mod adopt;
mod chores;
mod obstacle;
mod resize;
mod slot;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, PodStatus};

pub(super) use self::chores::{Chore, ChoreFailure, Chores};
pub(super) use self::obstacle::Obstacle;
pub(super) use self::resize::Resize;
pub(super) use self::slot::{Policy, Role, Slot, Starting, Verdict};
use super::plan::Action;
use crate::admission::Rejection;
use crate::probes::{self, Health};
use crate::registry::Failure;
use crate::runtime::{Observed, Sandbox};
use crate::spec::PodExt;

pub(super) const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
const STOP_RETRY: SignedDuration = SignedDuration::from_secs(1);

pub(super) struct PodState {
    pub(super) pod: Arc<Pod>,
    pub(super) observed: Arc<Observed>,
    /// The runtime may have changed since it was read, so nothing can be decided.
    pub(super) stale: bool,
    /// Init containers, regular ones, then ephemeral ones.
    pub(super) slots: Vec<Slot>,
    pub(super) chores: Chores,
    /// By container ID.
    pub(super) stops: BTreeMap<String, Stop>,
    /// Folders and volumes are in place.
    pub(super) prepared: bool,
    pub(super) network_ready: bool,
    pub(super) pending_resize: Option<Rejection>,
    pub(super) resize_problem: Option<String>,
    resizing: Vec<Resize>,
    pub(super) ending: Option<Ending>,
    /// The pod has ended, and nothing of it runs.
    pub(super) stopped: bool,
    pub(super) accepted_at: Timestamp,
    pub(super) longest_back_off: SignedDuration,
    /// The last status that was worked out, or else the API server's.
    pub(super) status: PodStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Ending {
    pub(super) cause: Cause,
    pub(super) deadline: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cause {
    /// It was deleted, or its containers are done: their exit codes decide its phase.
    Over,
    Rejected(Rejection),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct StopTerms {
    /// When the container is killed.
    pub(super) deadline: Timestamp,
    /// False while a sidecar waits for the containers that depend on it. Its hook runs meanwhile.
    pub(super) may_signal: bool,
    /// The node cannot wait: no hook, and no moment between the signal and the kill.
    pub(super) is_urgent: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Stop {
    pub(super) terms: StopTerms,
    /// None while the stop is under way.
    pub(super) retry_at: Option<Timestamp>,
}

pub(super) fn after_seconds(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(SignedDuration::from_secs(seconds.max(0)))
        .unwrap_or(Timestamp::MAX)
}

impl PodState {
    /// The state of a pod that is new, or that was here before the daemon started.
    pub(super) fn new(
        pod: Arc<Pod>,
        observed: Arc<Observed>,
        longest_back_off: SignedDuration,
        now: Timestamp,
    ) -> Self {
        let mut state = Self {
            pod: pod.clone(),
            observed: observed.clone(),
            stale: false,
            slots: Vec::new(),
            chores: Chores::default(),
            stops: BTreeMap::new(),
            prepared: false,
            network_ready: false,
            pending_resize: None,
            resize_problem: None,
            resizing: Vec::new(),
            ending: None,
            stopped: false,
            accepted_at: now,
            longest_back_off,
            status: PodStatus::default(),
        };
        state.update_pod(pod.clone(), now);
        state.observe(observed, now);
        state.adopt(pod.pod_status(), now);
        state
    }

    pub(super) fn update_pod(&mut self, pod: Arc<Pod>, now: Timestamp) {
        self.slots = Slot::for_pod(&pod, std::mem::take(&mut self.slots));
        let deletion = pod
            .metadata
            .deletion_timestamp
            .is_some()
            .then_some(pod.metadata.deletion_grace_period_seconds);
        self.pod = pod;
        if let Some(grace) = deletion {
            self.end(Cause::Over, grace.unwrap_or(self.pod.grace_seconds()), now);
        }
    }

    pub(super) fn observe(&mut self, observed: Arc<Observed>, now: Timestamp) {
        for slot in &mut self.slots {
            slot.observe(&observed, now);
        }
        self.stops.retain(|id, stop| {
            stop.retry_at.is_none()
                || observed
                    .instances
                    .iter()
                    .any(|run| run.id == *id && run.may_be_running())
        });
        self.chores.forget_absent(&observed);
        self.observed = observed;
        self.stale = false;
    }

    /// The first cause stands. A later call can only bring the deadline forward.
    pub(super) fn end(&mut self, cause: Cause, grace_seconds: i64, now: Timestamp) {
        let deadline = after_seconds(now, grace_seconds);
        let ending = self.ending.get_or_insert(Ending { cause, deadline });
        ending.deadline = ending.deadline.min(deadline);
    }

    pub(super) fn fail(&mut self, failure: Failure, now: Timestamp) {
        let grace = self
            .pod
            .grace_seconds()
            .min(failure.grace_seconds.unwrap_or(i64::MAX));
        self.end(Cause::Failed(failure), grace, now);
    }

    /// Draws the conclusions that cannot be undone. Call it before planning.
    pub(super) fn advance(&mut self, now: Timestamp) {
        if self.stale {
            return;
        }
        if self.ending.is_none() {
            self.slots.iter_mut().for_each(Slot::condemn_if_outdated);
            if self.sandbox().is_none() && self.policy() == Policy::OnFailure {
                self.slots.iter_mut().for_each(Slot::interrupt);
            }
            if self.pod.has_finished() || self.is_done() {
                self.end(Cause::Over, self.pod.grace_seconds(), now);
            } else if self
                .active_deadline()
                .is_some_and(|deadline| deadline <= now)
            {
                let message =
                    "Pod was active on the node longer than the specified deadline".to_owned();
                self.fail(
                    Failure {
                        reason: DEADLINE_EXCEEDED,
                        message,
                        grace_seconds: None,
                        is_disruption: false,
                    },
                    now,
                );
            }
        }
        let sandboxes_stopped = self
            .observed
            .sandboxes
            .iter()
            .all(|sandbox| self.chores.has_stopped(sandbox));
        self.stopped |= self.ending.is_some() && self.is_quiet() && sandboxes_stopped;
    }

    pub(super) fn begin(&mut self, action: &Action) {
        match action {
            Action::Chore(chore) => {
                if *chore == Chore::Resize {
                    self.resizing = self.due_resizes();
                }
                self.chores.begin(chore);
            }
            Action::Start { name, .. } => {
                if let Some(slot) = self.slot_mut(name) {
                    slot.begin_start();
                }
            }
            Action::CancelStart { name } => {
                if let Some(starting) = self.slot_mut(name).and_then(|slot| slot.starting.as_mut())
                {
                    starting.cancelled = true;
                }
            }
            Action::Stop { run, terms, .. } => {
                self.stops.insert(
                    run.id.clone(),
                    Stop {
                        terms: *terms,
                        retry_at: None,
                    },
                );
            }
        }
    }

    pub(super) fn chore_ended(
        &mut self,
        chore: &Chore,
        outcome: Result<(), ChoreFailure>,
        now: Timestamp,
    ) {
        self.chores.end(chore, outcome.is_ok(), now);
        if *chore == Chore::Resize {
            self.resize_ended(outcome.err());
        } else if *chore == Chore::CreateSandbox {
            // A start that failed in the sandbox before says nothing of this one. A pull still backs off.
            for slot in &mut self.slots {
                slot.blocked
                    .take_if(|blocked| blocked.shows_back_off_from().is_none());
            }
        }
        self.stale = true;
    }

    pub(super) fn start_ended(&mut self, name: &str, obstacle: Option<Obstacle>, now: Timestamp) {
        if let Some(slot) = self.slot_mut(name) {
            slot.end_start(obstacle, now);
        }
        self.stale = true;
    }

    /// Whether the stop worked shows in the next reading.
    pub(super) fn stop_ended(&mut self, id: &str, now: Timestamp) {
        if let Some(stop) = self.stops.get_mut(id) {
            stop.retry_at = Some(now + STOP_RETRY);
        }
        self.stale = true;
    }

    pub(super) fn retry_starts(&mut self, now: Timestamp) {
        for blocked in self
            .slots
            .iter_mut()
            .filter_map(|slot| slot.blocked.as_mut())
        {
            blocked.retry_at = now;
        }
    }

    pub(super) fn hook_failed(&mut self, name: &str, id: String) {
        if let Some(slot) = self.slot_mut(name) {
            slot.verdict = Some(Verdict {
                id,
                message: slot::HOOK_FAILED.to_owned(),
                grace_seconds: None,
                restart: false,
                is_from_probe: false,
            });
        }
    }

    pub(super) fn probed(&mut self, id: &str, health: Health) {
        if let Some(slot) = self.slot_running(id) {
            slot.health = Some(health);
        }
    }

    pub(super) fn probe_failed(
        &mut self,
        id: &str,
        kind: probes::Kind,
        grace_seconds: Option<i64>,
    ) {
        let restart = self.policy() != Policy::Never;
        if let Some(slot) = self.slot_running(id) {
            let (kind, sequel) = (
                format!("{kind:?}").to_lowercase(),
                if restart { ", will be restarted" } else { "" },
            );
            let message = match slot.role {
                Role::Sidecar => format!("Init container {} failed {kind} probe", slot.spec.name),
                _ => format!("Container {} failed {kind} probe{sequel}", slot.spec.name),
            };
            slot.verdict.get_or_insert(Verdict {
                id: id.to_owned(),
                message,
                grace_seconds,
                restart,
                is_from_probe: true,
            });
        }
    }

    fn slot_mut(&mut self, name: &str) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.spec.name == name)
    }

    fn slot_running(&mut self, id: &str) -> Option<&mut Slot> {
        self.slots
            .iter_mut()
            .find(|slot| slot.running().is_some_and(|run| run.id == id))
    }

    pub(super) fn in_role(&self, role: Role) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(move |slot| slot.role == role)
    }

    pub(super) fn policy(&self) -> Policy {
        match self.pod.pod_spec().restart_policy.as_deref() {
            Some("Never") => Policy::Never,
            Some("OnFailure") => Policy::OnFailure,
            _ => Policy::Always,
        }
    }

    pub(super) fn is_urgent(&self) -> bool {
        matches!(
            &self.ending,
            Some(Ending {
                cause: Cause::Failed(Failure {
                    grace_seconds: Some(0),
                    ..
                }),
                ..
            })
        )
    }

    pub(super) fn active_deadline(&self) -> Option<Timestamp> {
        Some(after_seconds(
            self.accepted_at,
            self.pod.pod_spec().active_deadline_seconds?,
        ))
    }

    /// When a start or a sandbox that has failed is next due, which may have passed.
    pub(super) fn next_try(&self) -> Option<Timestamp> {
        let waiting = self.slots.iter().filter(|slot| {
            slot.running().is_none() && (slot.latest.is_none() || slot.restarts(self.policy()))
        });
        let sandbox = self
            .chores
            .due(&Chore::CreateSandbox)
            .filter(|_| self.sandbox().is_none());
        waiting
            .filter_map(|slot| slot.start_due(self.longest_back_off))
            .chain(sandbox)
            .max()
            .filter(|_| self.ending.is_none())
    }

    /// The sandbox that containers can be started in.
    pub(super) fn sandbox(&self) -> Option<&Sandbox> {
        self.observed
            .ready_sandbox()
            .filter(|sandbox| self.pod.uses_host_network() || !sandbox.ips.is_empty())
    }

    /// How many init containers have done their part in this sandbox. It goes by the furthest container that has run,
    /// so an init container that was removed from the runtime is not run again.
    pub(super) fn init_progress(&self, sandbox: &Sandbox) -> usize {
        let inits = self.pod.init_containers().len();
        let reached = |slot: &Slot| {
            slot.role != Role::Ephemeral && (slot.starting.is_some() || slot.ran_in(sandbox))
        };
        match self.slots.iter().rposition(reached) {
            None => 0,
            Some(index) if index >= inits => inits,
            Some(index) => {
                index
                    + usize::from(
                        self.slots[index].ran_in(sandbox) && self.slots[index].lets_next_start(),
                    )
            }
        }
    }

    /// No container runs, and no call is under way that could leave one running.
    pub(super) fn is_quiet(&self) -> bool {
        !self
            .observed
            .instances
            .iter()
            .any(|run| run.may_be_running())
            && self.slots.iter().all(|slot| slot.starting.is_none())
            && self.stops.is_empty()
            && !self.chores.is_creating_sandbox()
            && self.resizing.is_empty()
    }

    /// The pod has ended, and all that is left to stop is a sandbox that has failed to, as when CNI DEL fails.
    pub(super) fn is_stuck_on_its_sandbox(&self) -> bool {
        self.ending.is_some()
            && !self.stale
            && self.is_quiet()
            && self.chores.has_failed_to_stop_a_sandbox()
    }

    fn is_done(&self) -> bool {
        let policy = self.policy();
        let is_over = |slot: &Slot| slot.has_ended() && !slot.restarts(policy);
        let init_failed = self
            .in_role(Role::Init)
            .any(|slot| is_over(slot) && !slot.has_succeeded());
        // A new sandbox would run the init containers a second time.
        let cannot_go_on = policy == Policy::Never
            && self.sandbox().is_none()
            && self.is_quiet()
            && self.slots.iter().any(|slot| slot.latest.is_some());
        init_failed || cannot_go_on || self.in_role(Role::Regular).all(is_over)
    }
}
