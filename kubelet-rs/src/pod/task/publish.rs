//! Publishes a pod's status to the API server and to the node's other parts, and records events about its changes.

use std::sync::Arc;

use component::features::Gate;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus,
};
use tokio::time::Instant;

use super::update::SourceState;
use crate::events::EventType;
use crate::metrics;
use crate::node::NodeState;
use crate::pod::context::PodContext;
use crate::pod::counters;
use crate::pod::state::{PodState, TerminationCause};
use crate::pod::status::status;
use crate::pod::status_reporter::{StatusReporter, StatusUpdate};
use crate::pod_store::PodSnapshot;
use crate::probes;
use crate::resources::oom_watcher::{oom_victim, record_oom_kill};
use crate::spec::api_values::{ConditionStatus, EventReason, PodPhase, WaitingReason};
use crate::spec::{PodExt, UNKNOWN_FIELDS_ANNOTATION, container_statuses};

/// Publishes a pod's status, snapshot and events.
///
/// Dropping it removes the pod's snapshot, event history and probe metrics.
pub(super) struct StatusPublisher {
    context: Arc<PodContext>,
    api_object: Option<Arc<Pod>>,
    source_state: SourceState,
    /// The pod's volumes and cgroup have been released.
    resources_released: bool,
    recorded_network_not_ready: bool,
    recorded_failure: bool,
    /// The last phase that was not terminal.
    live_phase: Option<String>,
    first_seen: Instant,
    last_published: Option<PublishedPod>,
    reporter: StatusReporter,
}

struct PublishedPod {
    from_source: Arc<Pod>,
    with_status: Arc<Pod>,
}

impl StatusPublisher {
    pub(super) fn new(context: Arc<PodContext>, pod: &Pod) -> Self {
        context.recorder.history.add_pod(&pod.pod_uid());
        Self {
            reporter: StatusReporter::spawn(&context, pod),
            context,
            api_object: None,
            source_state: SourceState::Listed,
            resources_released: false,
            recorded_network_not_ready: false,
            recorded_failure: false,
            live_phase: pod.pod_status().phase.clone(),
            first_seen: Instant::now(),
            last_published: None,
        }
    }

    pub(super) fn set_source(&mut self, source_state: SourceState, api_object: Option<Arc<Pod>>) {
        self.source_state = source_state;
        // A removed static pod writes no status. If its manifest is put back it gets the same mirror pod, which could
        // never leave a terminal phase.
        self.api_object = api_object.filter(|_| !source_state.is_gone());
    }

    pub(super) fn source_is_gone(&self) -> bool {
        self.source_state.is_gone()
    }

    pub(super) fn mark_released(&mut self) {
        self.resources_released = true;
    }

    /// Computes and publishes the status, and returns the pod with that status.
    pub(super) fn publish(&mut self, state: &mut PodState, now: Timestamp) -> Arc<Pod> {
        let node_state = self.context.node_state();
        let features = self.context.config.features;
        let mut status = status(state, &node_state, features, now);
        if features.enabled(Gate::ResourceHealthStatus) {
            let uid = state.pod().pod_uid();
            self.context
                .devices
                .add_health(&uid, &mut status, state.last_status());
            self.context.dra.add_health(state.pod(), &mut status);
        }
        self.record_network_not_ready(state, &node_state);
        self.record_failure(state);
        self.record_unknown_fields(state.pod());
        let unchanged = self.last_published.as_ref().filter(|last| {
            Arc::ptr_eq(&last.from_source, state.pod()) && *last.with_status.pod_status() == status
        });
        let pod = match unchanged {
            Some(last) => last.with_status.clone(),
            None => {
                self.record_changes(state, &status);
                state.set_last_status(status.clone());
                with_status(state.pod(), status)
            }
        };
        self.last_published = Some(PublishedPod {
            from_source: state.pod().clone(),
            with_status: pod.clone(),
        });
        if self.source_state != SourceState::Orphaned {
            let cgroup_path = (!state.is_terminated()).then(|| self.context.cgroups.pod_path(&pod));
            self.context.pod_store.publish(PodSnapshot {
                pod: pod.clone(),
                runtime_status: state.runtime_status().clone(),
                cgroup_path,
                resources_released: self.resources_released,
                is_removed_from_source: self.source_is_gone(),
                next_retry_at: state.next_retry_at(),
            });
        }
        if !pod.is_terminal() {
            self.live_phase.clone_from(&pod.pod_status().phase);
        }
        let update = self.api_object.clone().map(|api_object| StatusUpdate {
            desired: self.for_api_server(&pod, &api_object),
            api_object,
            then_delete: self.resources_released
                && pod.metadata.deletion_timestamp.is_some()
                && !self.context.dra.has_claims(&pod.pod_uid()),
        });
        self.reporter.send(update);
        pod
    }

    /// The control plane gives a terminal pod's claims to other pods, so that phase waits until they are unprepared.
    fn for_api_server(&self, pod: &Arc<Pod>, api_object: &Pod) -> Arc<Pod> {
        let is_ending = pod.is_terminal() && !api_object.is_terminal();
        if !is_ending || !self.context.dra.has_claims(&pod.pod_uid()) {
            return pod.clone();
        }
        let status = PodStatus {
            phase: self.live_phase.clone(),
            reason: None,
            message: None,
            ..pod.pod_status().clone()
        };
        with_status(pod, status)
    }

    fn record_network_not_ready(&mut self, state: &PodState, node_state: &NodeState) {
        let needs_network = state.is_active()
            && state.ready_sandbox().is_none()
            && !state.pod().uses_host_network();
        let problem = node_state
            .runtime
            .network_error
            .as_ref()
            .filter(|_| needs_network);
        if let Some(problem) = problem
            && !self.recorded_network_not_ready
        {
            let reason = EventReason::NetworkNotReady;
            let message = format!("network is not ready: {problem}");
            self.context
                .recorder
                .pod_warning(state.pod(), reason, message);
        }
        self.recorded_network_not_ready = problem.is_some();
    }

    fn record_unknown_fields(&self, pod: &Pod) {
        let last = self.last_published.as_ref();
        let known = last.and_then(|last| last.from_source.annotation(UNKNOWN_FIELDS_ANNOTATION));
        if let Some(fields) = pod.annotation(UNKNOWN_FIELDS_ANNOTATION)
            && known != Some(fields)
            && !pod.is_terminal()
        {
            let message = format!(
                "The pod runs without what this build of kubelet-rs does not know: {fields}"
            );
            self.context
                .recorder
                .pod_warning(pod, EventReason::UnknownField, message);
        }
    }

    /// Records why the kubelet fails the pod. It does so at once, since the containers may take long to stop.
    fn record_failure(&mut self, state: &PodState) {
        if !self.recorded_failure
            && let Some(cause) = state.termination_cause()
            && let Some((reason, message)) = cause.failure_reason_and_message()
        {
            self.recorded_failure = true;
            let recorder = &self.context.recorder;
            match cause {
                TerminationCause::Killed(request) => {
                    recorder.pod_killed(state.pod(), reason, message, request.annotations.clone())
                }
                _ => recorder.pod_normal(state.pod(), reason, message),
            }
        }
    }

    fn record_changes(&self, state: &PodState, new: &PodStatus) {
        let pod = state.pod();
        let old = state.last_status();
        let recorder = &self.context.recorder;
        if let Some(TerminationCause::Rejected(rejection)) = state.termination_cause()
            && new.reason != old.reason
        {
            recorder.pod_rejected(pod, &rejection.reason, &rejection.message);
            counters::count_rejection(&rejection.reason);
        }
        let desired = self.api_object.as_ref().unwrap_or(pod);
        self.context.resize_events().decided(pod, desired, old, new);
        self.record_ended_runs(pod, old, new);
        for condition in true_conditions(new) {
            if !true_conditions(old).any(|known| known.type_ == condition.type_) {
                let message = "The condition became true";
                recorder
                    .history
                    .add(&pod.pod_uid(), None, &condition.type_, message);
            }
        }
        for container in container_statuses(new) {
            let is_unchanged = container_statuses(old).any(|known| {
                known.name == container.name
                    && known.restart_count == container.restart_count
                    && WaitingReason::of(known) == WaitingReason::of(container)
            });
            if !is_unchanged {
                self.record_backoff(state, container);
            }
        }
        if PodPhase::of(old) == Some(PodPhase::Pending)
            && PodPhase::of(new) == Some(PodPhase::Running)
        {
            metrics::POD_START_DURATION.observe(self.first_seen.elapsed().as_secs_f64());
        }
        if is_first_full_start(old, new)
            && let Some(created) = &pod.metadata.creation_timestamp
        {
            let age = self.context.clock.now().duration_since(created.0);
            metrics::POD_START_TOTAL_DURATION.observe(age.as_secs_f64().max(0.0));
        }
    }

    /// Records each run once. One that is restarted at once may only ever be seen as the last state.
    fn record_ended_runs(&self, pod: &Pod, old: &PodStatus, new: &PodStatus) {
        let known: Vec<_> = (container_statuses(old).flat_map(ended_runs))
            .map(|run| &run.container_id)
            .collect();
        for container in container_statuses(new) {
            for run in ended_runs(container) {
                // A status that the kubelet has made up for a container that never ran has no ID.
                if run.container_id.is_none() || known.contains(&&run.container_id) {
                    continue;
                }
                counters::count_termination(pod, &container.name, run);
                if let Some(victim) = oom_victim(run, &self.context.kernel_log) {
                    record_oom_kill(&self.context.recorder, pod, &container.name, victim);
                }
            }
        }
    }

    fn record_backoff(&self, state: &PodState, status: &ContainerStatus) {
        let name = &status.name;
        let record = |event_type, reason: EventReason, message: String| {
            self.context
                .recorder
                .container_event(state.pod(), name, event_type, reason, message)
        };
        match WaitingReason::of(status) {
            Some(WaitingReason::CrashLoopBackOff) => {
                let pod = state.pod().name_with_uid();
                let message = format!("Back-off restarting failed container {name} in pod {pod}");
                record(EventType::Warning, EventReason::BackOff, message);
            }
            Some(reason @ WaitingReason::ImagePullBackOff) => {
                // The status names the image of the last instance, which may not be the one that is pulled.
                let image = state
                    .container(name)
                    .and_then(|container| {
                        container.start_backoff.as_ref()?.failure.image.as_deref()
                    })
                    .unwrap_or_default();
                let message = format!("Back-off pulling image {image:?}");
                record(EventType::Normal, EventReason::BackOff, message);
                record(
                    EventType::Warning,
                    EventReason::Failed,
                    format!("Error: {reason}"),
                );
            }
            _ => {}
        }
    }
}

impl Drop for StatusPublisher {
    fn drop(&mut self) {
        if let Some(last) = &self.last_published {
            let pod = &last.from_source;
            self.context.pod_store.remove(&pod.pod_uid());
            self.context.recorder.history.remove_pod(&pod.pod_uid());
            probes::metrics::remove_pod(pod);
        }
    }
}

/// Shares the source's object if it has that status already, as a stable pod does. That saves a copy of the pod.
fn with_status(pod: &Arc<Pod>, status: PodStatus) -> Arc<Pod> {
    if *pod.pod_status() == status {
        return pod.clone();
    }
    Arc::new(Pod {
        metadata: pod.metadata.clone(),
        spec: pod.spec.clone(),
        status: Some(status),
    })
}

fn true_conditions(status: &PodStatus) -> impl Iterator<Item = &PodCondition> {
    let conditions = status.conditions.iter().flatten();
    conditions.filter(|condition| ConditionStatus::is_true(&condition.status))
}

fn ended_runs(container: &ContainerStatus) -> impl Iterator<Item = &ContainerStateTerminated> {
    let states = container.state.iter().chain(&container.last_state);
    states.filter_map(|state| state.terminated.as_ref())
}

/// Whether all regular containers have just started, each for the first time.
fn is_first_full_start(old: &PodStatus, new: &PodStatus) -> bool {
    let has_started = |status: &PodStatus| {
        let is_first_run =
            |one: &ContainerStatus| one.started == Some(true) && one.restart_count == 0;
        (status.container_statuses.as_ref()).is_some_and(|all| all.iter().all(is_first_run))
    };
    has_started(new) && !has_started(old)
}
