//! What to do next for a pod, as values. This is the only place that decides to start, stop or remove anything.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::state::{Chore, PodState, Role, Slot, Starting, StopTerms, after_seconds};
use crate::runtime::cri::ContainerState;
use crate::runtime::{Instance, Sandbox};
use crate::spec::PodExt;

/// No back-off or retry is longer.
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    Chore(Chore),
    Start {
        name: String,
        restart_count: u32,
        back_off: SignedDuration,
    },
    CancelStart {
        name: String,
    },
    /// Begins a stop, or changes the terms of one that is under way.
    Stop {
        run: Arc<Instance>,
        terms: StopTerms,
        message: String,
    },
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) actions: Vec<Action>,
    /// When to plan again if nothing happens before.
    pub(super) wake: Option<Timestamp>,
}

pub(super) fn plan(state: &PodState, now: Timestamp) -> Plan {
    let mut planner = Planner {
        state,
        now,
        plan: Plan::default(),
    };
    if state.stale {
        return planner.plan;
    }
    match (&state.ending, state.sandbox()) {
        (Some(ending), _) => _ = planner.wind_down(ending.deadline),
        (None, Some(sandbox)) => planner.run_in(sandbox),
        (None, None) => planner.replace_sandbox(),
    }
    if let Some(deadline) = state.active_deadline().filter(|_| state.ending.is_none()) {
        planner.has_come(deadline);
    }
    planner.remove_leftovers();
    planner.plan
}

struct Planner<'a> {
    state: &'a PodState,
    now: Timestamp,
    plan: Plan,
}

impl Planner<'_> {
    fn run_in(&mut self, sandbox: &Sandbox) {
        let state = self.state;
        self.cancel_starts(|slot, starting| starting.hash != slot.hash);
        for run in state
            .observed
            .instances
            .iter()
            .filter(|run| run.may_be_running())
        {
            let slot = state.slots.iter().find(|slot| {
                slot.latest
                    .as_ref()
                    .is_some_and(|latest| latest.id == run.id)
            });
            match slot
                .filter(|_| run.sandbox_id == sandbox.id)
                .map(|slot| &slot.verdict)
            {
                Some(None) => {}
                Some(Some(verdict)) => {
                    let deadline = after_seconds(
                        self.now,
                        verdict.grace_seconds.unwrap_or(state.pod.grace_seconds()),
                    );
                    self.stop(run, deadline, true, verdict.message.clone());
                }
                None => self.stop_plainly(
                    run,
                    after_seconds(self.now, state.pod.grace_seconds()),
                    true,
                ),
            }
        }

        if !state.due_resizes().is_empty() {
            self.chore(Chore::Resize);
        }

        let progress = state.init_progress(sandbox);
        let initialized = progress == state.pod.init_containers().len();
        // First starts go in the spec's order, so that a `postStart` hook holds back the containers after it.
        let mut earlier_is_starting = false;
        for (index, slot) in state.slots.iter().enumerate() {
            let is_first_run_here = !slot.ran_in(sandbox);
            let restarts = slot.latest.is_none() || slot.restarts(state.policy());
            let wanted = match slot.role {
                Role::Init => index == progress && (is_first_run_here || restarts),
                Role::Sidecar => index <= progress,
                Role::Regular => {
                    initialized && restarts && !(is_first_run_here && earlier_is_starting)
                }
                Role::Ephemeral => restarts,
            };
            let starts = (wanted && self.start(slot, sandbox)) || slot.starting.is_some();
            earlier_is_starting |= starts && slot.role == Role::Regular;
        }
    }

    fn start(&mut self, slot: &Slot, sandbox: &Sandbox) -> bool {
        let state = self.state;
        if let Some(moment) = slot
            .blocked
            .as_ref()
            .and_then(|blocked| blocked.shows_back_off_from())
        {
            self.has_come(moment);
        }
        let in_the_way = state
            .observed
            .runs(&slot.spec.name)
            .any(|run| !run.has_exited() || state.stops.contains_key(&run.id));
        if !state.prepared || in_the_way || slot.starting.is_some() || slot.is_resizing() {
            return false;
        }
        let starts = slot
            .start_due(state.longest_back_off)
            .max(slot.sandbox_in_doubt_until(sandbox))
            .is_none_or(|due| self.pause_is_over(due));
        if starts {
            let (restart_count, back_off) = (
                slot.next_restart_count(),
                slot.next_back_off(state.longest_back_off),
            );
            self.plan.actions.push(Action::Start {
                name: slot.spec.name.clone(),
                restart_count,
                back_off,
            });
        }
        starts
    }

    fn replace_sandbox(&mut self) {
        let state = self.state;
        if !self.wind_down(after_seconds(self.now, state.pod.grace_seconds())) {
            return;
        }
        let network_allows = state.network_ready || state.pod.uses_host_network();
        // A pod may wait long for its volumes or its network, and a resize needs neither.
        if !state.due_resizes().is_empty() && self.is_due(&Chore::Resize) {
            self.plan.actions.push(Action::Chore(Chore::Resize));
        } else if state.prepared && network_allows {
            self.chore(Chore::CreateSandbox);
        }
    }

    /// Stops all containers, sidecars last and in reverse, and then all sandboxes. True once that is done.
    fn wind_down(&mut self, deadline: Timestamp) -> bool {
        let state = self.state;
        self.cancel_starts(|_, _| true);
        let is_alive = |slot: &Slot| {
            slot.starting.is_some() || slot.latest.as_ref().is_some_and(|run| run.may_be_running())
        };
        for run in state
            .observed
            .instances
            .iter()
            .filter(|run| run.may_be_running())
        {
            let sidecar = state
                .slots
                .iter()
                .position(|slot| slot.role == Role::Sidecar && slot.spec.name == run.name);
            let dependants = sidecar.map_or(&[][..], |index| &state.slots[index + 1..]);
            let may_signal = !dependants
                .iter()
                .any(|slot| slot.role != Role::Ephemeral && is_alive(slot));
            self.stop_plainly(run, deadline, may_signal);
        }
        // A sidecar that has exited by itself need not wait for its turn.
        for run in state
            .observed
            .instances
            .iter()
            .filter(|run| run.has_exited() && state.stops.contains_key(&run.id))
        {
            self.stop_plainly(run, deadline, true);
        }
        state.is_quiet() && self.stop_sandboxes(&state.observed.sandboxes)
    }

    fn stop_sandboxes(&mut self, sandboxes: &[Sandbox]) -> bool {
        let state = self.state;
        let unstopped: Vec<_> = sandboxes
            .iter()
            .filter(|sandbox| !state.chores.has_stopped(sandbox))
            .collect();
        for sandbox in &unstopped {
            if !state
                .observed
                .instances
                .iter()
                .any(|run| run.sandbox_id == sandbox.id && run.may_be_running())
            {
                self.chore(Chore::StopSandbox(sandbox.id.clone()));
            }
        }
        unstopped.is_empty()
    }

    /// Keeps the last two runs of each container for their logs, and the sandboxes that hold them.
    fn remove_leftovers(&mut self) {
        let state = self.state;
        for run in &state.observed.instances {
            let slot = state.slots.iter().find(|slot| slot.spec.name == run.name);
            let is_leftover = match run.state {
                ContainerState::ContainerCreated => slot.is_none_or(|slot| slot.starting.is_none()),
                ContainerState::ContainerExited => slot.is_none_or(|slot| {
                    ![&slot.latest, &slot.previous]
                        .into_iter()
                        .flatten()
                        .any(|kept| kept.id == run.id)
                }),
                ContainerState::ContainerRunning | ContainerState::ContainerUnknown => false,
            };
            if is_leftover {
                self.chore(Chore::RemoveContainer(run.id.clone()));
            }
        }
        let older = state.observed.sandboxes.get(1..).unwrap_or_default();
        if state.ending.is_none() && state.sandbox().is_some() {
            self.stop_sandboxes(older);
        }
        for sandbox in older
            .iter()
            .filter(|sandbox| state.chores.has_stopped(sandbox))
        {
            if !state
                .observed
                .instances
                .iter()
                .any(|run| run.sandbox_id == sandbox.id)
            {
                self.chore(Chore::RemoveSandbox(sandbox.id.clone()));
            }
        }
    }

    fn cancel_starts(&mut self, is_unwanted: impl Fn(&Slot, &Starting) -> bool) {
        for slot in &self.state.slots {
            if slot
                .starting
                .as_ref()
                .is_some_and(|starting| !starting.cancelled && is_unwanted(slot, starting))
            {
                self.plan.actions.push(Action::CancelStart {
                    name: slot.spec.name.clone(),
                });
            }
        }
    }

    fn stop_plainly(&mut self, run: &Arc<Instance>, deadline: Timestamp, may_signal: bool) {
        self.stop(
            run,
            deadline,
            may_signal,
            format!("Stopping container {}", run.name),
        );
    }

    fn stop(
        &mut self,
        run: &Arc<Instance>,
        deadline: Timestamp,
        may_signal: bool,
        message: String,
    ) {
        let mut terms = StopTerms {
            deadline,
            may_signal,
            is_urgent: self.state.is_urgent(),
        };
        if let Some(stop) = self.state.stops.get(&run.id) {
            terms.deadline = deadline.min(stop.terms.deadline);
            terms.may_signal |= stop.terms.may_signal;
            if !stop
                .retry_at
                .map_or(terms != stop.terms, |retry_at| self.pause_is_over(retry_at))
            {
                return;
            }
        }
        self.plan.actions.push(Action::Stop {
            run: run.clone(),
            terms,
            message,
        });
    }

    fn chore(&mut self, chore: Chore) {
        if self.is_due(&chore) {
            self.plan.actions.push(Action::Chore(chore));
        }
    }

    fn is_due(&mut self, chore: &Chore) -> bool {
        let due = self.state.chores.due(chore);
        due.is_some_and(|due| self.pause_is_over(due))
    }

    /// One that ends later than any could was begun before the clock was set back.
    fn pause_is_over(&mut self, end: Timestamp) -> bool {
        end.duration_since(self.now) > LONGEST_PAUSE || self.has_come(end)
    }

    /// Asks to be woken at a time that has not come yet.
    fn has_come(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.plan.wake = Some(self.plan.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }
}
