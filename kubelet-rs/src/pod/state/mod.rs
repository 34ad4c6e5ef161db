//! Everything that a pod's task knows, and how each event changes it. This module does no I/O and reads no clock.

mod adopt;
mod container;
mod crash_backoff;
mod inherited_limits;
mod kill;
mod operations;
mod queries;
mod resize;
mod restart_all;
mod stage;
mod start_failure;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, PodStatus, ResourceRequirements};

pub(super) use self::container::{ContainerKind, ContainerRecord, StartInProgress};
pub(super) use self::crash_backoff::CrashBackoffLimits;
use self::operations::OperationTracker;
pub(super) use self::resize::{ContainerResize, PodResize};
pub(super) use self::stage::{Prerequisites, Stage, TerminationCause};
pub(super) use self::start_failure::{StartBackoff, StartFailure};
use super::action::{Action, OperationOutcome, RuntimeOperation, StopOptions};
use crate::admission::Rejection;
use crate::ids::ContainerId;
use crate::pod_store::KillRequest;
use crate::probes::{self, ProbeStatus};
use crate::runtime::RuntimePodStatus;
use crate::spec::PodExt;
use crate::spec::pod_fields::RestartPolicy;

const STOP_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(1);

/// All that a pod's task knows of its pod. The plan and the status are computed from it.
///
/// Only the methods in this module change it. Those in `queries` only read it.
pub(super) struct PodState {
    pod: Arc<Pod>,
    stage: Stage,
    /// The pod's sandboxes and containers, as last read from the runtime.
    runtime_status: Arc<RuntimePodStatus>,
    /// The runtime may have changed since `runtime_status` was read, so nothing is decided until it is read again.
    is_stale: bool,
    /// Init containers, then regular ones, then ephemeral ones.
    containers: Vec<ContainerRecord>,
    operations: OperationTracker,
    /// By container ID.
    stops: BTreeMap<ContainerId, ContainerStop>,
    /// Why admission has deferred or refused the resize that the spec asks for.
    pending_resize: Option<Rejection>,
    /// Why the last attempt to resize failed.
    resize_error: Option<String>,
    resize_in_progress: Option<PodResize>,
    /// The pod-level resources that the pod's cgroup really has. They lag behind the spec during a resize.
    actuated_pod_resources: Option<ResourceRequirements>,
    /// See [`Self::all_restarted_at`].
    all_restarted_at: Timestamp,
    /// The pod's `status.startTime`.
    start_time: Timestamp,
    crash_backoff_limits: CrashBackoffLimits,
    /// The status that was computed last. Until there is one, this is the API server's.
    last_status: PodStatus,
}

/// A stop of a container that is in progress, or waits to be retried.
#[derive(Clone, Copy, Debug)]
pub(super) struct ContainerStop {
    pub(super) options: StopOptions,
    /// `None` while the stop is in progress.
    pub(super) retry_at: Option<Timestamp>,
}

/// Adds a number of seconds from a pod's spec, which may be negative or huge, without overflow.
pub(super) fn after_seconds(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(SignedDuration::from_secs(seconds.max(0)))
        .unwrap_or(Timestamp::MAX)
}

impl PodState {
    /// Builds the state of a new pod, or of one that ran before the kubelet started.
    pub(super) fn new(
        pod: Arc<Pod>,
        runtime_status: Arc<RuntimePodStatus>,
        crash_backoff_limits: CrashBackoffLimits,
        now: Timestamp,
    ) -> Self {
        let mut state = Self {
            pod: pod.clone(),
            stage: Stage::Active(Prerequisites::default()),
            runtime_status: runtime_status.clone(),
            is_stale: false,
            containers: Vec::new(),
            operations: OperationTracker::default(),
            stops: BTreeMap::new(),
            pending_resize: None,
            resize_error: None,
            resize_in_progress: None,
            actuated_pod_resources: pod.pod_spec().resources.clone(),
            all_restarted_at: Timestamp::UNIX_EPOCH,
            start_time: now,
            crash_backoff_limits,
            last_status: PodStatus::default(),
        };
        state.update_pod(pod.clone(), now);
        state.observe(runtime_status, now);
        state.adopt(pod.pod_status(), now);
        state
    }

    pub(super) fn update_pod(&mut self, pod: Arc<Pod>, now: Timestamp) {
        self.containers = ContainerRecord::for_pod(&pod, std::mem::take(&mut self.containers));
        self.pod = pod;
        let metadata = &self.pod.metadata;
        if metadata.deletion_timestamp.is_some() {
            let grace = metadata
                .deletion_grace_period_seconds
                .unwrap_or(self.pod.termination_grace_period_seconds());
            self.terminate(TerminationCause::DeletedOrCompleted, grace, now);
        }
    }

    pub(super) fn observe(&mut self, runtime_status: Arc<RuntimePodStatus>, now: Timestamp) {
        self.runtime_status = runtime_status;
        self.is_stale = false;
        for container in &mut self.containers {
            container.observe(&self.runtime_status, now);
        }
        self.observe_restart_of_all();
        self.stops.retain(|id, stop| {
            let mut instances = self.runtime_status.containers.iter();
            stop.retry_at.is_none()
                || instances.any(|instance| instance.id == *id && instance.may_be_running())
        });
        self.operations.forget_removed(&self.runtime_status);
    }

    pub(super) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub(super) fn mark_volumes_ready(&mut self) {
        if let Stage::Active(prerequisites) = &mut self.stage {
            prerequisites.volumes_ready = true;
        }
    }

    pub(super) fn set_network_ready(&mut self, is_ready: bool) {
        if let Stage::Active(prerequisites) = &mut self.stage {
            prerequisites.network_ready = is_ready;
        }
    }

    pub(super) fn set_pending_resize(&mut self, pending_resize: Option<Rejection>) {
        self.pending_resize = pending_resize;
    }

    pub(super) fn set_last_status(&mut self, status: PodStatus) {
        self.last_status = status;
    }

    /// Begins to terminate the pod. A later call keeps the first cause, and can only shorten the grace period.
    pub(super) fn terminate(
        &mut self,
        cause: TerminationCause,
        grace_seconds: i64,
        now: Timestamp,
    ) {
        let deadline = after_seconds(now, grace_seconds);
        match &mut self.stage {
            Stage::Active(_) => self.stage = Stage::Terminating { cause, deadline },
            Stage::Terminating {
                deadline: known, ..
            } => *known = deadline.min(*known),
            Stage::Terminated { .. } => {}
        }
    }

    pub(super) fn kill(&mut self, request: KillRequest, now: Timestamp) {
        let max_grace = request.max_grace_seconds.unwrap_or(i64::MAX);
        let grace = self.pod.termination_grace_period_seconds().min(max_grace);
        self.terminate(TerminationCause::Killed(request), grace, now);
    }

    /// Marks the containers that must be killed, and moves to the next stage when it is due. Call it before planning.
    pub(super) fn advance(&mut self, now: Timestamp) {
        if self.is_stale {
            return;
        }
        if self.is_active() {
            self.restart_all_if_a_rule_says_so(now);
            self.mark_containers_to_kill();
            let grace = self.pod.termination_grace_period_seconds();
            if self.pod.is_terminal() || self.has_completed() {
                self.terminate(TerminationCause::DeletedOrCompleted, grace, now);
            } else if self
                .active_deadline()
                .is_some_and(|deadline| deadline <= now)
            {
                self.terminate(TerminationCause::DeadlineExceeded, grace, now);
            }
        }
        let mut sandboxes = self.runtime_status.sandboxes.iter();
        if let Stage::Terminating { cause, .. } = &self.stage
            && self.is_idle()
            && sandboxes.all(|sandbox| self.operations.has_stopped(sandbox))
        {
            self.stage = Stage::Terminated {
                cause: cause.clone(),
            };
        }
    }

    fn mark_containers_to_kill(&mut self) {
        let restarts_in_new_sandbox =
            self.ready_sandbox().is_none() && self.restart_policy() != RestartPolicy::Never;
        for container in &mut self.containers {
            container.kill_if_outdated();
            if restarts_in_new_sandbox {
                container.kill_for_lost_sandbox();
            }
        }
    }

    pub(super) fn action_began(&mut self, action: &Action) {
        match action {
            Action::Operation(operation) => {
                if *operation == RuntimeOperation::Resize {
                    self.resize_in_progress = Some(self.resize());
                }
                self.operations.begin(operation);
            }
            Action::StartContainer { name, .. } => {
                if let Some(container) = self.container_mut(name) {
                    container.begin_start();
                }
            }
            Action::CancelStart { name } => {
                if let Some(container) = self.container_mut(name) {
                    container.cancel_start();
                }
            }
            Action::StopContainer {
                instance, options, ..
            } => {
                let stop = ContainerStop {
                    options: *options,
                    retry_at: None,
                };
                self.stops.insert(instance.id.clone(), stop);
            }
        }
    }

    pub(super) fn operation_ended(
        &mut self,
        operation: &RuntimeOperation,
        outcome: OperationOutcome,
        now: Timestamp,
    ) {
        let succeeded = matches!(outcome, OperationOutcome::Succeeded);
        self.operations.end(operation, succeeded, now);
        match (operation, outcome) {
            (RuntimeOperation::Resize, OperationOutcome::ResizeFailed(failure)) => {
                self.resize_ended(Some(failure))
            }
            (RuntimeOperation::Resize, OperationOutcome::Succeeded) => self.resize_ended(None),
            // A start that failed in the old sandbox may work in the new one. A failed pull keeps its back-off.
            (RuntimeOperation::CreateSandbox, _) => {
                for container in &mut self.containers {
                    container.clear_start_backoff_unless_pulling();
                }
            }
            _ => {}
        }
        self.is_stale = true;
    }

    pub(super) fn start_ended(
        &mut self,
        name: &str,
        failure: Option<StartFailure>,
        now: Timestamp,
    ) {
        if let Some(container) = self.container_mut(name) {
            container.end_start(failure, now);
        }
        self.is_stale = true;
    }

    /// Schedules a retry. The next observation drops it if the container has exited.
    pub(super) fn stop_ended(&mut self, container_id: &ContainerId, now: Timestamp) {
        if let Some(stop) = self.stops.get_mut(container_id) {
            stop.retry_at = Some(now + STOP_RETRY_DELAY);
        }
        self.is_stale = true;
    }

    pub(super) fn retry_failed_starts(&mut self, now: Timestamp) {
        for container in &mut self.containers {
            container.end_start_backoff(now);
        }
    }

    pub(super) fn post_start_hook_failed(&mut self, name: &str, container_id: ContainerId) {
        if let Some(container) = self.container_mut(name) {
            container.kill_for_failed_hook(container_id);
        }
    }

    pub(super) fn set_health(&mut self, container_id: &ContainerId, health: ProbeStatus) {
        if let Some(container) = self.running_container_mut(container_id) {
            container.health = Some(health);
        }
    }

    pub(super) fn probe_failed(
        &mut self,
        container_id: &ContainerId,
        probe: probes::ProbeType,
        grace_seconds: Option<i64>,
    ) {
        if let Some(container) = self.running_container_mut(container_id) {
            container.kill_for_failed_probe(container_id, probe, grace_seconds);
        }
    }

    fn container_mut(&mut self, name: &str) -> Option<&mut ContainerRecord> {
        self.containers
            .iter_mut()
            .find(|container| container.spec.name == name)
    }

    fn running_container_mut(
        &mut self,
        container_id: &ContainerId,
    ) -> Option<&mut ContainerRecord> {
        let mut containers = self.containers.iter_mut();
        containers.find(|container| {
            container
                .running()
                .is_some_and(|instance| instance.id == *container_id)
        })
    }
}
