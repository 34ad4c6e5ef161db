//! Restores state from the status that the previous kubelet, ours or upstream's, has published.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::PodState;
use super::container::{ContainerKind, ContainerRecord};
use super::kill::{ContainerKill, KillReason};
use super::start_failure::{StartBackoff, StartFailure};
use crate::ids::ContainerId;
use crate::probes::ProbeStatus;
use crate::runtime::{ContainerInstance, RuntimePodStatus, cri};
use crate::spec::api_values::{TerminatedReason, WaitingReason};
use crate::spec::resize::{may_be_resizing, published_pod_level_resources};
use crate::spec::{PodExt, container_statuses};

impl PodState {
    /// Takes from the status what the runtime does not record: probe results, the times of conditions, and instances
    /// that have been removed.
    pub(in crate::pod) fn adopt(&mut self, published: &PodStatus, now: Timestamp) {
        // A finished pod has no resize condition, even if a resize was never applied.
        let may_differ_from_spec = may_be_resizing(&self.pod) || self.pod.is_terminal();
        for status in container_statuses(published) {
            let mut containers = self.containers.iter_mut();
            if let Some(container) = containers.find(|container| container.spec.name == status.name)
            {
                container.adopt(status, &self.runtime_status, now);
                if status.resources.is_some() && may_differ_from_spec {
                    container.actuated_resources = status.resources.clone();
                }
            }
        }
        if may_differ_from_spec
            && let Some(actuated) = published_pod_level_resources(&self.pod, published)
        {
            for container in &mut self.containers {
                container.inherited_limits.adopt(Some(&actuated));
            }
            self.actuated_pod_resources = Some(actuated);
        }
        self.adopt_restart_of_all(published, now);
        if let Some(Time(start_time)) = published.start_time {
            self.start_time = start_time;
        }
        self.last_status = published.clone();
    }
}

impl ContainerRecord {
    fn adopt(
        &mut self,
        status: &ContainerStatus,
        runtime_status: &RuntimePodStatus,
        now: Timestamp,
    ) {
        let published_count = u32::try_from(status.restart_count).unwrap_or(0);
        // Instances are ordered by their counts, so a rebuilt one must not get ahead of the one that really runs.
        let shown_id = bare_id(&status.container_id);
        let mut present = runtime_status.containers.iter();
        let shown = present.find(|instance| Some(&instance.id) == shown_id.as_ref());
        let restart_count = shown.map_or(published_count, |shown| {
            shown.restart_count.min(published_count)
        });
        if restart_count < published_count {
            self.min_restart_count = published_count;
        }
        let current =
            self.published_instance(status, status.state.as_ref(), restart_count, runtime_status);
        let last_restart_count = restart_count.saturating_sub(u32::from(current.is_some()));
        let last = self.published_instance(
            status,
            status.last_state.as_ref(),
            last_restart_count,
            runtime_status,
        );
        let known = [
            self.latest.clone(),
            self.previous.clone(),
            current.clone(),
            last.clone(),
        ];
        self.merge_instances(runtime_status, known.into_iter().flatten(), now);

        // The published failure still holds only if no instance has been started since.
        let latest_id = self.latest.as_ref().map(|instance| &instance.id);
        if latest_id == last.as_ref().map(|instance| &instance.id)
            && let Some(failure) = published_start_failure(status)
        {
            self.start_backoff
                .get_or_insert(StartBackoff::adopted(failure, now));
        }

        let Some(latest) = self.latest.clone() else {
            self.min_restart_count = published_count;
            return;
        };
        let shown_as_current = current.as_ref().filter(|current| current.id == latest.id);
        let was_running = shown_as_current.is_some_and(|current| current.is_running());
        if was_running && self.health.is_none() {
            self.health = Some(ProbeStatus {
                started: status.started == Some(true),
                ready: status.ready,
            });
        }
        if !latest.has_exited() {
            return;
        }
        let was_lost = TerminatedReason::parse(&latest.reason)
            == Some(TerminatedReason::ContainerStatusUnknown);
        let awaited_restart =
            current.is_none() && last.is_some_and(|last| last.id == latest.id) && !was_lost;
        // A resize ends the back-off. The runtime keeps no record of that, so read it from the published status.
        let shows_no_backoff = (shown_as_current.is_some() && !was_running)
            || (awaited_restart && is_creating(status));
        let is_completed_init = self.kind == ContainerKind::Init && self.has_succeeded();
        if shows_no_backoff && !is_completed_init {
            self.backoff_exempt_id = Some(latest.id.clone());
        }
        if awaited_restart || (was_running && latest.container_hash != self.hash) {
            self.kill = Some(ContainerKill {
                container_id: latest.id.clone(),
                reason: KillReason::AdoptedAwaitingRestart,
                message: String::new(),
                restart: true,
            });
        }
    }

    /// Rebuilds the instance that `state`, which is the status's `state` or `lastState`, describes.
    fn published_instance(
        &self,
        status: &ContainerStatus,
        state: Option<&ContainerState>,
        restart_count: u32,
        runtime_status: &RuntimePodStatus,
    ) -> Option<Arc<ContainerInstance>> {
        let time = |time: &Option<Time>| time.as_ref().map(|time| time.0).unwrap_or_default();
        let instance = match (&state?.running, &state?.terminated) {
            (Some(running), _) => ContainerInstance {
                id: bare_id(&status.container_id)?,
                state: cri::ContainerState::ContainerRunning,
                started_at: time(&running.started_at),
                ..ContainerInstance::default()
            },
            (_, Some(terminated)) => ContainerInstance {
                id: bare_id(&terminated.container_id)?,
                state: cri::ContainerState::ContainerExited,
                started_at: time(&terminated.started_at),
                finished_at: time(&terminated.finished_at),
                exit_code: terminated.exit_code,
                reason: terminated.reason.clone().unwrap_or_default(),
                message: terminated.message.clone().unwrap_or_default(),
                ..ContainerInstance::default()
            },
            (None, None) => return None,
        };
        let sandbox = runtime_status
            .sandboxes
            .iter()
            .find(|sandbox| sandbox.created_at.as_second() <= instance.started_at.as_second());
        // An instance that is shown as terminated, and not as backing off, may have had another image. An empty hash
        // keeps it from starting a back-off now.
        let is_shown_as_terminated = instance.has_exited() && state == status.state.as_ref();
        let hash = if is_shown_as_terminated {
            String::new()
        } else {
            self.hash.clone()
        };
        Some(Arc::new(ContainerInstance {
            sandbox_id: sandbox
                .map(|sandbox| sandbox.id.clone())
                .unwrap_or_default(),
            name: status.name.clone(),
            container_hash: hash,
            image: status.image.clone(),
            image_ref: status.image_id.clone(),
            created_at: instance.started_at,
            restart_count,
            ..instance
        }))
    }
}

/// Without the runtime's name before it.
fn bare_id(id: &Option<String>) -> Option<ContainerId> {
    Some(id.as_deref()?.split_once("://")?.1.into())
}

fn is_creating(status: &ContainerStatus) -> bool {
    matches!(
        WaitingReason::of(status),
        Some(WaitingReason::ContainerCreating | WaitingReason::PodInitializing)
    )
}

fn published_start_failure(status: &ContainerStatus) -> Option<StartFailure> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    match WaitingReason::of(status)? {
        reason @ (WaitingReason::CreateContainerConfigError
        | WaitingReason::CreateContainerError
        | WaitingReason::RunContainerError) => Some(StartFailure {
            reason,
            message: waiting.message.clone().unwrap_or_default(),
            image: None,
        }),
        _ => None,
    }
}
