//! Computes the next actions for a pod, like upstream's `computePodActions`. Only this module decides to start, stop
//! or remove a container or a sandbox.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::action::{Action, RuntimeOperation, StopOptions};
use super::state::{
    ContainerKind, ContainerRecord, PodState, Prerequisites, Stage, StartBackoff, StartInProgress,
    after_seconds,
};
use crate::runtime::cri::ContainerState;
use crate::runtime::{ContainerInstance, SandboxStatus};
use crate::spec::PodExt;

/// The upper bound of every back-off and retry delay.
const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(5);

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) actions: Vec<Action>,
    /// When to plan again if nothing else happens first.
    pub(super) replan_at: Option<Timestamp>,
}

pub(super) fn plan(state: &PodState, now: Timestamp) -> Plan {
    let mut planner = Planner {
        state,
        now,
        plan: Plan::default(),
    };
    if state.is_stale() {
        return planner.plan;
    }
    match state.stage() {
        Stage::Active(prerequisites) => {
            match state.ready_sandbox() {
                Some(sandbox) => planner.sync_containers(sandbox, *prerequisites),
                None => planner.replace_sandbox(*prerequisites),
            }
            if let Some(deadline) = state.active_deadline() {
                planner.replan_at(deadline);
            }
        }
        Stage::Terminating { deadline, .. } => {
            planner.stop_pod(*deadline);
        }
        Stage::Terminated { .. } => return planner.plan,
    }
    planner.remove_dead_containers();
    planner.remove_old_sandboxes();
    planner.plan
}

struct Planner<'a> {
    state: &'a PodState,
    now: Timestamp,
    plan: Plan,
}

impl Planner<'_> {
    fn sync_containers(&mut self, sandbox: &SandboxStatus, prerequisites: Prerequisites) {
        self.cancel_starts(|container, starting| {
            starting.hash != container.hash || starting.is_superseded
        });
        self.stop_unwanted_instances(sandbox);
        if self.state.resize().is_due() {
            self.add_if_due(RuntimeOperation::Resize);
        }
        if !self.state.is_restarting_all() {
            self.start_containers(sandbox, prerequisites);
        }
    }

    /// Stops the instances that are marked to be killed, are superseded, or are in an old sandbox.
    fn stop_unwanted_instances(&mut self, sandbox: &SandboxStatus) {
        let state = self.state;
        let pod_grace = state.pod().termination_grace_period_seconds();
        for instance in state.live_instances() {
            let mut containers = state.containers().iter();
            let owner = containers
                .find(|container| container.is_latest(&instance.id))
                .filter(|_| instance.sandbox_id == sandbox.id);
            let Some(container) = owner else {
                self.stop_with_default_message(instance, after_seconds(self.now, pod_grace), true);
                continue;
            };
            if let Some(kill) = &container.kill {
                let deadline = after_seconds(self.now, kill.grace_seconds().unwrap_or(pod_grace));
                self.stop(instance, deadline, true, kill.message.clone());
            }
        }
    }

    fn start_containers(&mut self, sandbox: &SandboxStatus, prerequisites: Prerequisites) {
        let state = self.state;
        let init_progress = state.init_progress(sandbox);
        let is_initialized = init_progress == state.pod().init_containers().len();
        // First starts follow the spec's order, so that a `postStart` hook delays the containers after it.
        let mut earlier_is_starting = false;
        for (index, container) in state.containers().iter().enumerate() {
            let is_new_in_sandbox = !container.ran_in(sandbox);
            let should_run = container.latest.is_none() || container.should_restart();
            let is_wanted = match container.kind {
                ContainerKind::Init => index == init_progress && (is_new_in_sandbox || should_run),
                ContainerKind::Sidecar => index <= init_progress && !state.is_completing(),
                ContainerKind::Regular => {
                    is_initialized && should_run && !(is_new_in_sandbox && earlier_is_starting)
                }
                ContainerKind::Ephemeral => should_run,
            };
            let starts_now = is_wanted && self.start_if_due(container, sandbox, prerequisites);
            let is_starting = starts_now || container.starting.is_some();
            earlier_is_starting |= is_starting && container.kind == ContainerKind::Regular;
        }
    }

    /// Returns whether a start was planned.
    fn start_if_due(
        &mut self,
        container: &ContainerRecord,
        sandbox: &SandboxStatus,
        prerequisites: Prerequisites,
    ) -> bool {
        let state = self.state;
        let start_backoff = container.start_backoff.as_ref();
        // The status changes at that time, with no event to wake the task.
        if let Some(time) = start_backoff.and_then(StartBackoff::pull_backoff_shown_at) {
            self.replan_at(time);
        }
        let old_instance_remains = state
            .runtime_status()
            .instances_of(&container.spec.name)
            .any(|instance| !instance.has_exited() || state.stop_of(&instance.id).is_some());
        if !prerequisites.volumes_ready
            || old_instance_remains
            || container.starting.is_some()
            || container.is_resizing()
        {
            return false;
        }
        let is_due = container
            .next_start_at(state.crash_backoff_limits())
            .max(container.sandbox_may_be_stopping_until(sandbox))
            .is_none_or(|due| self.backoff_is_over(due));
        if is_due {
            self.plan.actions.push(Action::StartContainer {
                name: container.spec.name.clone(),
                restart_count: container.next_restart_count(),
                next_crash_backoff: container.next_crash_backoff(state.crash_backoff_limits()),
            });
        }
        is_due
    }

    fn replace_sandbox(&mut self, prerequisites: Prerequisites) {
        let state = self.state;
        if !self.stop_pod(after_seconds(
            self.now,
            state.pod().termination_grace_period_seconds(),
        )) {
            return;
        }
        let network_allows = prerequisites.network_ready || state.pod().uses_host_network();
        // A pod may wait a long time for its volumes or its network, and a resize needs neither.
        if state.resize().is_due() && self.is_due(&RuntimeOperation::Resize) {
            self.plan
                .actions
                .push(Action::Operation(RuntimeOperation::Resize));
        } else if prerequisites.volumes_ready && network_allows {
            self.add_if_due(RuntimeOperation::CreateSandbox);
        }
    }

    /// Stops all containers, sidecars last and in reverse order, and then all sandboxes. Returns true once all of
    /// them have stopped.
    fn stop_pod(&mut self, deadline: Timestamp) -> bool {
        let state = self.state;
        self.cancel_starts(|_, _| true);
        for instance in state.live_instances() {
            let dependents_have_exited = !self.is_needed_sidecar(&instance.name);
            self.stop_with_default_message(instance, deadline, dependents_have_exited);
        }
        // A sidecar that has exited by itself no longer has to wait for the containers after it.
        for instance in &state.runtime_status().containers {
            if instance.has_exited() && state.stop_of(&instance.id).is_some() {
                self.stop_with_default_message(instance, deadline, true);
            }
        }
        state.is_idle() && self.stop_sandboxes(&state.runtime_status().sandboxes)
    }

    /// Whether `name` is a sidecar, and a container after it in the spec is still starting or running.
    fn is_needed_sidecar(&self, name: &str) -> bool {
        let is_this_sidecar = |container: &ContainerRecord| {
            container.kind == ContainerKind::Sidecar && container.spec.name == name
        };
        let is_alive = |container: &ContainerRecord| {
            container.starting.is_some()
                || container
                    .latest
                    .as_deref()
                    .is_some_and(ContainerInstance::may_be_running)
        };
        let containers = self.state.containers().iter();
        let mut later = containers
            .skip_while(|container| !is_this_sidecar(container))
            .skip(1);
        later.any(|container| container.kind != ContainerKind::Ephemeral && is_alive(container))
    }

    /// Stops each sandbox in which nothing runs. Returns true if all were stopped already.
    fn stop_sandboxes(&mut self, sandboxes: &[SandboxStatus]) -> bool {
        let state = self.state;
        let mut all_stopped = true;
        for sandbox in sandboxes {
            if state.operations().has_stopped(sandbox) {
                continue;
            }
            all_stopped = false;
            if !state
                .live_instances()
                .any(|instance| instance.sandbox_id == sandbox.id)
            {
                self.add_if_due(RuntimeOperation::StopSandbox(sandbox.id.clone()));
            }
        }
        all_stopped
    }

    /// Keeps the last two instances of each container, for `kubectl logs` and `kubectl logs --previous`.
    fn remove_dead_containers(&mut self) {
        let state = self.state;
        for instance in &state.runtime_status().containers {
            let container = state.container(&instance.name);
            let is_garbage = match instance.state {
                ContainerState::ContainerCreated => {
                    container.is_none_or(|container| container.starting.is_none())
                }
                ContainerState::ContainerExited => container.is_none_or(|container| {
                    let mut kept = container.latest.iter().chain(&container.previous);
                    !kept.any(|kept| kept.id == instance.id)
                }),
                ContainerState::ContainerRunning | ContainerState::ContainerUnknown => false,
            };
            if is_garbage {
                self.add_if_due(RuntimeOperation::RemoveContainer(instance.id.clone()));
            }
        }
    }

    /// Stops all sandboxes but the newest, and removes those that hold no container.
    fn remove_old_sandboxes(&mut self) {
        let state = self.state;
        let runtime_status = state.runtime_status();
        let older = runtime_status.sandboxes.get(1..).unwrap_or_default();
        if state.is_active() && state.ready_sandbox().is_some() {
            self.stop_sandboxes(older);
        }
        for sandbox in older {
            let is_empty = runtime_status
                .containers
                .iter()
                .all(|instance| instance.sandbox_id != sandbox.id);
            if is_empty && state.operations().has_stopped(sandbox) {
                self.add_if_due(RuntimeOperation::RemoveSandbox(sandbox.id.clone()));
            }
        }
    }

    fn cancel_starts(&mut self, is_unwanted: impl Fn(&ContainerRecord, &StartInProgress) -> bool) {
        for container in self.state.containers() {
            if let Some(starting) = &container.starting
                && !starting.is_cancelled
                && is_unwanted(container, starting)
            {
                self.plan.actions.push(Action::CancelStart {
                    name: container.spec.name.clone(),
                });
            }
        }
    }

    fn stop_with_default_message(
        &mut self,
        instance: &Arc<ContainerInstance>,
        deadline: Timestamp,
        dependents_have_exited: bool,
    ) {
        let message = format!("Stopping container {}", instance.name);
        self.stop(instance, deadline, dependents_have_exited, message);
    }

    fn stop(
        &mut self,
        instance: &Arc<ContainerInstance>,
        deadline: Timestamp,
        dependents_have_exited: bool,
        message: String,
    ) {
        let mut options = StopOptions {
            deadline,
            dependents_have_exited,
            kill_immediately: self.state.must_kill_immediately(),
        };
        if let Some(stop) = self.state.stop_of(&instance.id) {
            options.deadline = deadline.min(stop.options.deadline);
            options.dependents_have_exited |= stop.options.dependents_have_exited;
            let needs_action = match stop.retry_at {
                Some(retry_at) => self.backoff_is_over(retry_at),
                None => options != stop.options,
            };
            if !needs_action {
                return;
            }
        }
        self.plan.actions.push(Action::StopContainer {
            instance: instance.clone(),
            options,
            message,
        });
    }

    fn add_if_due(&mut self, operation: RuntimeOperation) {
        if self.is_due(&operation) {
            self.plan.actions.push(Action::Operation(operation));
        }
    }

    fn is_due(&mut self, operation: &RuntimeOperation) -> bool {
        let due = self.state.operations().next_attempt_at(operation);
        due.is_some_and(|due| self.backoff_is_over(due))
    }

    /// If the back-off is not over, this also schedules a new plan for its end.
    fn backoff_is_over(&mut self, end: Timestamp) -> bool {
        // A back-off never exceeds `MAX_BACKOFF`. If this one does, the clock was set back, so treat it as over.
        if end.duration_since(self.now) > MAX_BACKOFF {
            return true;
        }
        self.replan_at(end);
        end <= self.now
    }

    /// Schedules a new plan no later than `time`. A time in the past is ignored.
    fn replan_at(&mut self, time: Timestamp) {
        if time > self.now {
            let earliest = self.plan.replan_at.map_or(time, |known| known.min(time));
            self.plan.replan_at = Some(earliest);
        }
    }
}
