//! The read-only methods of [`PodState`].

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};

use super::CrashBackoffLimits;
use super::container::{ContainerKind, ContainerRecord};
use super::operations::OperationTracker;
use super::stage::{Stage, TerminationCause};
use super::{ContainerStop, PodState, after_seconds};
use crate::admission::Rejection;
use crate::ids::ContainerId;
use crate::pod::action::RuntimeOperation;
use crate::runtime::{ContainerInstance, RuntimePodStatus, SandboxStatus};
use crate::spec::PodExt;
use crate::spec::pod_fields::RestartPolicy;

impl PodState {
    pub(in crate::pod) fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    pub(in crate::pod) fn stage(&self) -> &Stage {
        &self.stage
    }

    pub(in crate::pod) fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Active(_))
    }

    pub(in crate::pod) fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Terminated { .. })
    }

    pub(in crate::pod) fn termination_cause(&self) -> Option<&TerminationCause> {
        match &self.stage {
            Stage::Active(_) => None,
            Stage::Terminating { cause, .. } | Stage::Terminated { cause } => Some(cause),
        }
    }

    pub(in crate::pod) fn runtime_status(&self) -> &Arc<RuntimePodStatus> {
        &self.runtime_status
    }

    pub(in crate::pod) fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The container instances that are running, or whose state the runtime does not know.
    pub(in crate::pod) fn live_instances(&self) -> impl Iterator<Item = &Arc<ContainerInstance>> {
        self.runtime_status
            .containers
            .iter()
            .filter(|instance| instance.may_be_running())
    }

    pub(in crate::pod) fn containers(&self) -> &[ContainerRecord] {
        &self.containers
    }

    pub(in crate::pod) fn container(&self, name: &str) -> Option<&ContainerRecord> {
        self.containers
            .iter()
            .find(|container| container.spec.name == name)
    }

    pub(in crate::pod) fn containers_of_kind(
        &self,
        kind: ContainerKind,
    ) -> impl Iterator<Item = &ContainerRecord> {
        self.containers
            .iter()
            .filter(move |container| container.kind == kind)
    }

    /// What `RestartAllContainers` has superseded does not count.
    pub(in crate::pod) fn any_container_has_run(&self) -> bool {
        self.containers
            .iter()
            .any(|container| container.latest.is_some() && !container.is_superseded)
    }

    pub(in crate::pod) fn operations(&self) -> &OperationTracker {
        &self.operations
    }

    pub(in crate::pod) fn stop_of(&self, container_id: &ContainerId) -> Option<&ContainerStop> {
        self.stops.get(container_id)
    }

    pub(in crate::pod) fn pending_resize(&self) -> Option<&Rejection> {
        self.pending_resize.as_ref()
    }

    pub(in crate::pod) fn resize_error(&self) -> Option<&str> {
        self.resize_error.as_deref()
    }

    pub(in crate::pod) fn start_time(&self) -> Timestamp {
        self.start_time
    }

    pub(in crate::pod) fn crash_backoff_limits(&self) -> CrashBackoffLimits {
        self.crash_backoff_limits
    }

    pub(in crate::pod) fn last_status(&self) -> &PodStatus {
        &self.last_status
    }

    pub(in crate::pod) fn restart_policy(&self) -> RestartPolicy {
        RestartPolicy::of_pod(self.pod.pod_spec())
    }

    /// Whether the node kills the pod with no grace period, as in a hard eviction.
    pub(in crate::pod) fn must_kill_immediately(&self) -> bool {
        match self.termination_cause() {
            Some(TerminationCause::Killed(request)) => request.max_grace_seconds == Some(0),
            _ => false,
        }
    }

    pub(in crate::pod) fn active_deadline(&self) -> Option<Timestamp> {
        let seconds = self.pod.pod_spec().active_deadline_seconds?;
        Some(after_seconds(self.start_time, seconds))
    }

    /// When a failed container start or sandbox creation is next retried. The time may be in the past.
    pub(in crate::pod) fn next_retry_at(&self) -> Option<Timestamp> {
        if !self.is_active() {
            return None;
        }
        let waiting = self.containers.iter().filter(|container| {
            container.running().is_none()
                && (container.latest.is_none() || container.should_restart())
        });
        let sandbox_retry = self
            .operations
            .next_attempt_at(&RuntimeOperation::CreateSandbox)
            .filter(|_| self.ready_sandbox().is_none());
        waiting
            .filter_map(|container| container.next_start_at(self.crash_backoff_limits))
            .chain(sandbox_retry)
            .max()
    }

    /// The sandbox that containers can be started in: it is ready, and has an IP if the pod needs one.
    pub(in crate::pod) fn ready_sandbox(&self) -> Option<&SandboxStatus> {
        self.runtime_status
            .ready_sandbox()
            .filter(|sandbox| self.pod.uses_host_network() || !sandbox.ips.is_empty())
    }

    /// Counts the init containers that have succeeded, or started if they are sidecars, in this sandbox.
    ///
    /// The count follows from the last container in the spec that has run, so an init container that was removed from
    /// the runtime does not run again.
    pub(in crate::pod) fn init_progress(&self, sandbox: &SandboxStatus) -> usize {
        let init_count = self.pod.init_containers().len();
        let was_reached = |container: &ContainerRecord| {
            container.kind != ContainerKind::Ephemeral
                && (container.starting.is_some() || container.ran_in(sandbox))
        };
        match self.containers.iter().rposition(was_reached) {
            None => 0,
            Some(index) if index >= init_count => init_count,
            Some(index) => {
                let last = &self.containers[index];
                index + usize::from(last.ran_in(sandbox) && last.is_initialized())
            }
        }
    }

    /// Whether no container runs, and no call is in progress that could leave one running.
    pub(in crate::pod) fn is_idle(&self) -> bool {
        self.live_instances().next().is_none()
            && self
                .containers
                .iter()
                .all(|container| container.starting.is_none())
            && self.stops.is_empty()
            && !self.operations.is_creating_sandbox()
            && self.resize_in_progress.is_none()
    }

    /// Whether termination waits only for a sandbox that has failed to stop, as it does when CNI DEL fails.
    pub(in crate::pod) fn is_stuck_stopping_sandbox(&self) -> bool {
        !self.is_active()
            && !self.is_stale
            && self.is_idle()
            && self.operations.has_failed_to_stop_a_sandbox()
    }

    /// Whether each regular container has finished, or is being killed and will not restart whatever its exit code.
    pub(in crate::pod) fn is_completing(&self) -> bool {
        let is_ending = |container: &ContainerRecord| {
            let has_no_rules = container
                .spec
                .restart_policy_rules
                .iter()
                .flatten()
                .next()
                .is_none();
            let is_killed = container.kill.is_some() && has_no_rules;
            (container.has_exited() || is_killed) && !container.should_restart()
        };
        self.containers_of_kind(ContainerKind::Regular)
            .all(is_ending)
    }

    /// Whether the restart policies and rules leave no container to run.
    pub(super) fn has_completed(&self) -> bool {
        let is_finished =
            |container: &ContainerRecord| container.has_exited() && !container.should_restart();
        let init_failed = self
            .containers_of_kind(ContainerKind::Init)
            .any(|container| is_finished(container) && !container.has_succeeded());
        // A new sandbox would run the init containers a second time, which `Never` forbids.
        let lost_only_sandbox = self.restart_policy() == RestartPolicy::Never
            && self.ready_sandbox().is_none()
            && self.is_idle()
            && self.any_container_has_run();
        init_failed
            || lost_only_sandbox
            || self
                .containers_of_kind(ContainerKind::Regular)
                .all(is_finished)
    }
}
