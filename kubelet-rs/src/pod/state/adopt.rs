//! Takes over what an earlier daemon, ours or upstream's, had published of a pod.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Obstacle, PodState, Role, Slot, Verdict};
use crate::probes::Health;
use crate::runtime::{Instance, Observed, cri};
use crate::spec::{PodExt, container_statuses, is_mid_resize};

impl PodState {
    /// The runtime does not record probe results, times of conditions, or runs that were removed from it.
    pub(in crate::pod) fn adopt(&mut self, published: &PodStatus, now: Timestamp) {
        // A pod that has ended shows no resize as in progress, though one may never have been applied.
        let may_differ_from_spec = is_mid_resize(&self.pod) || self.pod.has_finished();
        for status in container_statuses(published) {
            if let Some(slot) = self
                .slots
                .iter_mut()
                .find(|slot| slot.spec.name == status.name)
            {
                adopt_container(slot, status, &self.observed, now);
                if status.resources.is_some() && may_differ_from_spec {
                    slot.applied = status.resources.clone();
                }
            }
        }
        if let Some(Time(start)) = published.start_time {
            self.accepted_at = start;
        }
        self.status = published.clone();
    }
}

fn adopt_container(slot: &mut Slot, status: &ContainerStatus, observed: &Observed, now: Timestamp) {
    let count = u32::try_from(status.restart_count).unwrap_or(0);
    let current = published_run(slot, status, status.state.as_ref(), count, observed);
    let last_count = count.saturating_sub(u32::from(current.is_some()));
    let last = published_run(
        slot,
        status,
        status.last_state.as_ref(),
        last_count,
        observed,
    );
    let known = [
        slot.latest.clone(),
        slot.previous.clone(),
        current.clone(),
        last.clone(),
    ];
    slot.merge_runs(observed, known.into_iter().flatten(), now);

    let is_current = slot.latest.as_ref().map(|run| &run.id) == last.as_ref().map(|run| &run.id);
    if let Some(obstacle) = published_obstacle(status).filter(|_| is_current) {
        slot.recall(obstacle, now);
    }

    let Some(latest) = slot.latest.clone() else {
        return;
    };
    let is_latest =
        |run: &Option<Arc<Instance>>| run.as_ref().is_some_and(|run| run.id == latest.id);
    let was_running = is_latest(&current) && current.as_ref().is_some_and(|run| run.is_running());
    if was_running && slot.health.is_none() {
        slot.health = Some(Health {
            started: status.started == Some(true),
            ready: status.ready,
        });
    }
    let awaited_restart =
        current.is_none() && is_latest(&last) && latest.reason != "ContainerStatusUnknown";
    // Only the status remembers that a resize has ended the back-off.
    let shows_no_back_off =
        (is_latest(&current) && !was_running) || (awaited_restart && is_creating(status));
    if latest.has_exited()
        && shows_no_back_off
        && !(slot.role == Role::Init && slot.has_succeeded())
    {
        slot.spared_run = Some(latest.id.clone());
    }
    if latest.has_exited() && (awaited_restart || (was_running && latest.hash != slot.hash)) {
        slot.verdict = Some(Verdict {
            id: latest.id.clone(),
            message: String::new(),
            grace_seconds: None,
            restart: true,
            is_from_probe: false,
        });
    }
}

fn is_creating(status: &ContainerStatus) -> bool {
    let waiting = status
        .state
        .as_ref()
        .and_then(|state| state.waiting.as_ref());
    let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
    matches!(reason, Some("ContainerCreating" | "PodInitializing"))
}

fn published_obstacle(status: &ContainerStatus) -> Option<Obstacle> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    let known = [
        "CreateContainerConfigError",
        "CreateContainerError",
        "RunContainerError",
    ];
    let reason = known
        .into_iter()
        .find(|reason| waiting.reason.as_deref() == Some(reason))?;
    Some(Obstacle {
        reason,
        message: waiting.message.clone().unwrap_or_default(),
    })
}

fn published_run(
    slot: &Slot,
    status: &ContainerStatus,
    state: Option<&ContainerState>,
    restart_count: u32,
    observed: &Observed,
) -> Option<Arc<Instance>> {
    let time = |time: &Option<Time>| time.as_ref().map(|time| time.0).unwrap_or_default();
    let bare_id = |id: &Option<String>| Some(id.as_deref()?.split_once("://")?.1.to_owned());
    let run = match (&state?.running, &state?.terminated) {
        (Some(running), _) => Instance {
            id: bare_id(&status.container_id)?,
            state: cri::ContainerState::ContainerRunning,
            started_at: time(&running.started_at),
            ..Instance::default()
        },
        (_, Some(ended)) => Instance {
            id: bare_id(&ended.container_id)?,
            state: cri::ContainerState::ContainerExited,
            started_at: time(&ended.started_at),
            finished_at: time(&ended.finished_at),
            exit_code: ended.exit_code,
            reason: ended.reason.clone().unwrap_or_default(),
            message: ended.message.clone().unwrap_or_default(),
            ..Instance::default()
        },
        (None, None) => return None,
    };
    let sandbox = observed
        .sandboxes
        .iter()
        .find(|sandbox| sandbox.created_at.as_second() <= run.started_at.as_second());
    // An ended run that is not shown as backing off may have had another image, and must not start to back off now.
    let is_shown_as_ended = run.has_exited() && state == status.state.as_ref();
    Some(Arc::new(Instance {
        sandbox_id: sandbox
            .map(|sandbox| sandbox.id.clone())
            .unwrap_or_default(),
        name: status.name.clone(),
        hash: if is_shown_as_ended {
            String::new()
        } else {
            slot.hash.clone()
        },
        image: status.image.clone(),
        image_ref: status.image_id.clone(),
        created_at: run.started_at,
        restart_count,
        ..run
    }))
}
