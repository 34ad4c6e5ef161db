//! The status of each container.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting,
    ContainerStatus, ContainerUser, LinuxContainerUser, PodStatus, VolumeMount, VolumeMountStatus,
};

use super::{has_ended_before, unless_empty, whole_seconds};
use crate::node::RuntimeFacts;
use crate::pod::state::{PodState, Role, Slot};
use crate::runtime::Instance;
use crate::spec::PodExt;

/// All termination messages of a pod share this much.
const MESSAGE_BUDGET: usize = 12 << 10;

pub(super) fn add(
    status: &mut PodStatus,
    state: &PodState,
    runtime: &RuntimeFacts,
    now: Timestamp,
) {
    let view = View {
        state,
        runtime,
        now,
    };
    let list = |roles: &[Role], sorted: bool| {
        let slots = state
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| roles.contains(&slot.role));
        let mut statuses = unless_empty(slots.map(|(index, slot)| view.container(index, slot)))?;
        if sorted {
            statuses.sort_by(|one, other| one.name.cmp(&other.name));
        }
        Some(statuses)
    };
    status.init_container_statuses = list(&[Role::Init, Role::Sidecar], false);
    status.container_statuses = list(&[Role::Regular], true);
    status.ephemeral_container_statuses = list(&[Role::Ephemeral], true);
}

struct View<'a> {
    state: &'a PodState,
    runtime: &'a RuntimeFacts,
    now: Timestamp,
}

impl View<'_> {
    fn container(&self, index: usize, slot: &Slot) -> ContainerStatus {
        let (state, last_run) = self.state_and_last_run(index, slot);
        let run = slot
            .latest
            .as_deref()
            .filter(|_| !slot.is_in_hook())
            .or(slot.previous.as_deref());
        // Admission no longer judges a pod that has ended, so its spec may hold what was never granted.
        let granted = match self.is_over() {
            true => &slot.applied,
            false => &slot.spec.resources,
        };
        let resources = granted.as_ref().filter(|_| slot.role != Role::Ephemeral);
        // While a resize is pending, only the status tells the next daemon what was granted.
        let shows_resources = run.is_some() || self.state.pending_resize.is_some();
        ContainerStatus {
            name: slot.spec.name.clone(),
            state: Some(state),
            last_state: Some(
                last_run
                    .filter(|run| run.has_exited())
                    .map(|run| self.ended(run))
                    .unwrap_or_default(),
            ),
            ready: slot.is_ready(),
            started: (slot.role != Role::Ephemeral).then(|| slot.is_started()),
            restart_count: run.map_or(0, |run| {
                i32::try_from(run.restart_count).unwrap_or(i32::MAX)
            }),
            container_id: run.map(|run| self.id(run)),
            image: run
                .map(|run| run.image.clone())
                .or(slot.spec.image.clone())
                .unwrap_or_default(),
            image_id: run.map(|run| run.image_ref.clone()).unwrap_or_default(),
            allocated_resources: resources
                .filter(|_| shows_resources)
                .and_then(|r| r.requests.clone())
                .filter(|list| !list.is_empty()),
            resources: shows_resources.then(|| slot.applied.clone().unwrap_or_default()),
            user: run
                .and_then(|run| run.user.as_ref())
                .map(|user| ContainerUser {
                    linux: Some(LinuxContainerUser {
                        uid: user.uid,
                        gid: user.gid,
                        supplemental_groups: unless_empty(user.supplemental_groups.iter().copied()),
                    }),
                }),
            volume_mounts: unless_empty(
                slot.spec
                    .volume_mounts
                    .iter()
                    .flatten()
                    .map(|mount| self.mount(mount)),
            ),
            // Behind alpha feature gates.
            allocated_resources_status: None,
            stop_signal: None,
        }
    }

    fn is_over(&self) -> bool {
        self.state.stopped || has_ended_before(self.state)
    }

    fn state_and_last_run<'s>(
        &self,
        index: usize,
        slot: &'s Slot,
    ) -> (ContainerState, Option<&'s Instance>) {
        let previous = slot.previous.as_deref();
        match slot.latest.as_deref() {
            None => (self.never_ran(index, slot), None),
            Some(_) if slot.is_in_hook() => (self.creating(), previous),
            Some(run) if run.may_be_running() => {
                let running = ContainerStateRunning {
                    started_at: Some(whole_seconds(run.started_at)),
                };
                (
                    ContainerState {
                        running: Some(running),
                        ..Default::default()
                    },
                    previous,
                )
            }
            Some(run) => match self.wait_for_restart(index, slot, run) {
                Some(waiting) => (waiting, Some(run)),
                None => (self.ended(run), previous),
            },
        }
    }

    /// As upstream's `TerminatePod`, which shows only the containers that were next to run as ended.
    fn was_due(&self, index: usize, slot: &Slot) -> bool {
        let state = self.state;
        let inits = &state.slots[..state.pod.init_containers().len()];
        match slot.role {
            Role::Init | Role::Sidecar => index == 0,
            Role::Regular => {
                inits
                    .last()
                    .is_none_or(|last| last.role == Role::Init && last.has_succeeded())
                    || state
                        .in_role(Role::Regular)
                        .any(|other| other.latest.is_some())
            }
            Role::Ephemeral => false,
        }
    }

    fn never_ran(&self, index: usize, slot: &Slot) -> ContainerState {
        if !(self.is_over() && self.was_due(index, slot)) {
            return self.obstacle(slot).unwrap_or_else(|| self.creating());
        }
        let terminated = ContainerStateTerminated {
            exit_code: 137,
            reason: Some("ContainerStatusUnknown".to_owned()),
            message: Some(
                "The container could not be located when the pod was terminated".to_owned(),
            ),
            ..Default::default()
        };
        ContainerState {
            terminated: Some(terminated),
            ..Default::default()
        }
    }

    fn wait_for_restart(
        &self,
        index: usize,
        slot: &Slot,
        run: &Instance,
    ) -> Option<ContainerState> {
        let state = self.state;
        let runs_again_in_new_sandbox =
            |sandbox| !slot.ran_in(sandbox) && state.init_progress(sandbox) <= index;
        if state.ending.is_some() {
            return None;
        } else if slot.role == Role::Init && state.sandbox().is_some_and(runs_again_in_new_sandbox)
        {
            return self.obstacle(slot).or_else(|| Some(self.creating()));
        } else if !slot.restarts(state.policy()) {
            return None;
        }
        let back_off = slot.pause(state.longest_back_off).unsigned_abs();
        if let Some(obstacle) = self.obstacle(slot) {
            Some(obstacle)
        } else if !back_off.is_zero() {
            let (pod, back_off) = (state.pod.log_name(), component::GoDuration(back_off));
            let message = format!(
                "back-off {back_off} restarting failed container={} pod={pod}",
                run.name
            );
            Some(waiting("CrashLoopBackOff", Some(message)))
        } else {
            // Saying so lets the next daemon know that a restart is owed, whatever the exit code.
            slot.verdict
                .as_ref()
                .filter(|verdict| verdict.restart)
                .map(|_| self.creating())
        }
    }

    fn obstacle(&self, slot: &Slot) -> Option<ContainerState> {
        let blocked = slot.blocked.as_ref()?;
        let (reason, message) = (blocked.obstacle.reason, &blocked.obstacle.message);
        Some(
            if blocked
                .shows_back_off_from()
                .is_some_and(|moment| moment <= self.now)
            {
                let image = slot.spec.image.as_deref().unwrap_or_default();
                waiting(
                    "ImagePullBackOff",
                    Some(format!(
                        "Back-off pulling image {image:?}: {reason}: {message}"
                    )),
                )
            } else {
                waiting(reason, Some(message.clone()))
            },
        )
    }

    fn creating(&self) -> ContainerState {
        waiting(
            if self.state.pod.init_containers().is_empty() {
                "ContainerCreating"
            } else {
                "PodInitializing"
            },
            None,
        )
    }

    fn ended(&self, run: &Instance) -> ContainerState {
        let share = MESSAGE_BUDGET / self.state.slots.len().max(1);
        let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let terminated = ContainerStateTerminated {
            container_id: Some(self.id(run)),
            exit_code: run.exit_code,
            reason: text(&run.reason),
            message: text(&run.message[..run.message.floor_char_boundary(share)]),
            started_at: Some(whole_seconds(run.started_at)),
            finished_at: Some(whole_seconds(run.finished_at)),
            signal: None,
        };
        ContainerState {
            terminated: Some(terminated),
            ..Default::default()
        }
    }

    fn id(&self, run: &Instance) -> String {
        format!("{}://{}", self.runtime.name, run.id)
    }

    fn mount(&self, mount: &VolumeMount) -> VolumeMountStatus {
        let read_only = mount.read_only == Some(true);
        let recursive = match mount.recursive_read_only.as_deref() {
            Some("Enabled") => true,
            Some("IfPossible") => {
                let handler = self
                    .state
                    .observed
                    .sandboxes
                    .first()
                    .map_or("", |sandbox| &sandbox.handler);
                self.runtime.features(handler).recursive_read_only_mounts
            }
            _ => false,
        };
        VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            read_only: read_only.then_some(true),
            recursive_read_only: read_only
                .then(|| if recursive { "Enabled" } else { "Disabled" }.to_owned()),
        }
    }
}

fn waiting(reason: &str, message: Option<String>) -> ContainerState {
    ContainerState {
        waiting: Some(ContainerStateWaiting {
            reason: Some(reason.to_owned()),
            message,
        }),
        ..Default::default()
    }
}
