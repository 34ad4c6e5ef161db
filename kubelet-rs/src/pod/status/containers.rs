//! Computes the status of each container.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting,
    ContainerStatus, ContainerUser, LinuxContainerUser, PodStatus, VolumeMount, VolumeMountStatus,
};

use super::normalize::{unless_empty, whole_seconds};
use super::phase::last_phase_is_terminal;
use crate::node::RuntimeStatus;
use crate::pod::state::{ContainerKind, ContainerRecord, PodState};
use crate::runtime::{ContainerInstance, SIGKILL_EXIT_CODE, cri};
use crate::spec::PodExt;
use crate::spec::api_values::{TerminatedReason, WaitingReason};
use crate::spec::pod_fields::RecursiveReadOnly;

/// The limit for all termination messages of a pod together. Each container gets an equal share.
const MAX_TERMINATION_MESSAGE_BYTES: usize = 12 << 10;
const LOST_INIT_CONTAINER_MESSAGE: &str = "Unable to get init container status from container runtime and pod has been initialized, treat it as exited normally";

pub(super) fn add(
    status: &mut PodStatus,
    state: &PodState,
    runtime: &RuntimeStatus,
    now: Timestamp,
) {
    let builder = StatusBuilder {
        state,
        runtime,
        now,
    };
    status.init_container_statuses =
        builder.statuses(&[ContainerKind::Init, ContainerKind::Sidecar]);
    status.container_statuses = builder
        .statuses(&[ContainerKind::Regular])
        .map(sorted_by_name);
    status.ephemeral_container_statuses = builder
        .statuses(&[ContainerKind::Ephemeral])
        .map(sorted_by_name);
}

fn sorted_by_name(mut statuses: Vec<ContainerStatus>) -> Vec<ContainerStatus> {
    statuses.sort_by(|one, other| one.name.cmp(&other.name));
    statuses
}

/// In its methods, `index` is the container's position in [`PodState::containers`].
struct StatusBuilder<'a> {
    state: &'a PodState,
    runtime: &'a RuntimeStatus,
    now: Timestamp,
}

impl StatusBuilder<'_> {
    fn statuses(&self, kinds: &[ContainerKind]) -> Option<Vec<ContainerStatus>> {
        let containers = self.state.containers().iter().enumerate();
        let selected = containers.filter(|(_, container)| kinds.contains(&container.kind));
        unless_empty(selected.map(|(index, container)| self.status(index, container)))
    }

    fn status(&self, index: usize, container: &ContainerRecord) -> ContainerStatus {
        let (state, last_instance) = self.state_and_last_instance(index, container);
        let last_state = last_instance
            .filter(|instance| instance.has_exited())
            .map(|instance| self.terminated(instance));
        let instance = container
            .latest
            .as_deref()
            .filter(|_| !container.is_in_post_start_hook())
            .or(container.previous.as_deref());
        let is_ephemeral = container.kind == ContainerKind::Ephemeral;
        // Admission no longer checks a terminated pod, so its spec may ask for resources that were never allocated.
        let allocated = if self.pod_has_terminated() {
            &container.actuated_resources
        } else {
            &container.spec.resources
        };
        // While a resize is pending, only the status tells the next kubelet what was allocated.
        let shows_resources = instance.is_some() || self.state.pending_resize().is_some();
        let allocated_resources = allocated
            .as_ref()
            .filter(|_| shows_resources && !is_ephemeral)
            .and_then(|resources| resources.requests.clone())
            .filter(|requests| !requests.is_empty());
        let mounts = container.spec.volume_mounts.iter().flatten();
        ContainerStatus {
            name: container.spec.name.clone(),
            state: Some(state),
            last_state: Some(last_state.unwrap_or_default()),
            ready: container.is_ready(),
            started: (!is_ephemeral).then(|| container.is_started()),
            restart_count: container
                .restart_count_of(instance)
                .try_into()
                .unwrap_or(i32::MAX),
            container_id: instance.map(|instance| self.container_id(instance)),
            image: instance
                .map(|instance| instance.image.clone())
                .or(container.spec.image.clone())
                .unwrap_or_default(),
            image_id: instance
                .map(|instance| instance.image_ref.clone())
                .unwrap_or_default(),
            allocated_resources,
            resources: shows_resources
                .then(|| container.actuated_resources.clone().unwrap_or_default()),
            user: instance
                .and_then(|instance| instance.user.as_ref())
                .map(container_user),
            volume_mounts: unless_empty(mounts.map(|mount| self.mount_status(mount))),
            // These are behind alpha feature gates.
            allocated_resources_status: None,
            stop_signal: None,
        }
    }

    fn pod_has_terminated(&self) -> bool {
        self.state.is_terminated() || last_phase_is_terminal(self.state)
    }

    /// Returns the container's `state`, and the instance that its `lastState` describes.
    fn state_and_last_instance<'c>(
        &self,
        index: usize,
        container: &'c ContainerRecord,
    ) -> (ContainerState, Option<&'c ContainerInstance>) {
        let previous = container.previous.as_deref();
        match container.latest.as_deref() {
            latest if self.is_lost_init_container(container) => {
                (self.lost_init_container(latest), previous)
            }
            None => (self.never_ran(index, container), None),
            Some(_) if container.is_in_post_start_hook() => (self.creating(), previous),
            Some(instance) if instance.may_be_running() => (running(instance), previous),
            Some(instance) => match self.waiting_to_restart(index, container, instance) {
                Some(waiting) => (waiting, Some(instance)),
                None => (self.terminated(instance), previous),
            },
        }
    }

    /// Whether the runtime has lost an init container that succeeded, and the pod's own object cannot tell of it.
    fn is_lost_init_container(&self, container: &ContainerRecord) -> bool {
        let state = self.state;
        let mut present = state.runtime_status().containers.iter();
        // In a new sandbox it has yet to run again.
        let came_after_it = |regular: &ContainerRecord| match state.ready_sandbox() {
            Some(sandbox) => regular.ran_in(sandbox),
            None => regular.latest.is_some(),
        };
        container.kind == ContainerKind::Init
            && (container.latest.is_none()
                || (state.pod().is_static() && container.has_succeeded()))
            && !present.any(|instance| instance.name == container.spec.name)
            && state
                .containers_of_kind(ContainerKind::Regular)
                .any(came_after_it)
    }

    /// Upstream's words, with the ID and the times if a mirror pod has kept them.
    fn lost_init_container(&self, known: Option<&ContainerInstance>) -> ContainerState {
        let mut state = known
            .map(|instance| self.terminated(instance))
            .unwrap_or_default();
        let terminated = state.terminated.get_or_insert_default();
        terminated
            .reason
            .get_or_insert_with(|| TerminatedReason::Completed.to_string());
        terminated
            .message
            .get_or_insert_with(|| LOST_INIT_CONTAINER_MESSAGE.to_owned());
        state
    }

    /// As upstream's `TerminatePod`: of the containers that never ran, only those that were next are shown as killed.
    fn was_next_to_run(&self, index: usize, container: &ContainerRecord) -> bool {
        let state = self.state;
        match container.kind {
            ContainerKind::Init | ContainerKind::Sidecar => index == 0,
            ContainerKind::Regular => {
                let inits = &state.containers()[..state.pod().init_containers().len()];
                let is_initialized = inits
                    .last()
                    .is_none_or(|last| last.kind == ContainerKind::Init && last.has_succeeded());
                let mut regular = state.containers_of_kind(ContainerKind::Regular);
                is_initialized || regular.any(|other| other.latest.is_some())
            }
            ContainerKind::Ephemeral => false,
        }
    }

    fn never_ran(&self, index: usize, container: &ContainerRecord) -> ContainerState {
        if !(self.pod_has_terminated() && self.was_next_to_run(index, container)) {
            return self.waiting_to_start(container);
        }
        let message = "The container could not be located when the pod was terminated";
        let terminated = ContainerStateTerminated {
            exit_code: SIGKILL_EXIT_CODE,
            reason: Some(TerminatedReason::ContainerStatusUnknown.to_string()),
            message: Some(message.to_owned()),
            ..Default::default()
        };
        ContainerState {
            terminated: Some(terminated),
            ..Default::default()
        }
    }

    /// Returns `None` if the container, which has exited, is to be shown as terminated.
    fn waiting_to_restart(
        &self,
        index: usize,
        container: &ContainerRecord,
        instance: &ContainerInstance,
    ) -> Option<ContainerState> {
        let state = self.state;
        if !state.is_active() {
            return None;
        }
        let runs_again_in =
            |sandbox| !container.ran_in(sandbox) && state.init_progress(sandbox) <= index;
        if container.kind == ContainerKind::Init && state.ready_sandbox().is_some_and(runs_again_in)
        {
            return Some(self.waiting_to_start(container));
        }
        if !container.should_restart() {
            return None;
        }
        if let Some(failed_start) = self.failed_start(container) {
            return Some(failed_start);
        }
        let delay = container.restart_delay(state.crash_backoff_limits());
        if delay.is_zero() {
            // A waiting state tells the next kubelet to restart the container, whatever its exit code.
            return container.is_killed_to_restart().then(|| self.creating());
        }
        let message = format!(
            "back-off {} restarting failed container={} pod={}",
            component::GoDuration(delay.unsigned_abs()),
            instance.name,
            state.pod().name_with_uid(),
        );
        Some(waiting(WaitingReason::CrashLoopBackOff, Some(message)))
    }

    fn waiting_to_start(&self, container: &ContainerRecord) -> ContainerState {
        self.failed_start(container)
            .unwrap_or_else(|| self.creating())
    }

    fn failed_start(&self, container: &ContainerRecord) -> Option<ContainerState> {
        let backoff = container.start_backoff.as_ref()?;
        let reason = backoff.failure.reason;
        let message = &backoff.failure.message;
        if backoff
            .pull_backoff_shown_at()
            .is_some_and(|time| time <= self.now)
        {
            let image = backoff.failure.image.as_deref().unwrap_or_default();
            let message = format!("Back-off pulling image {image:?}: {reason}: {message}");
            return Some(waiting(WaitingReason::ImagePullBackOff, Some(message)));
        }
        Some(waiting(reason, Some(message.clone())))
    }

    fn creating(&self) -> ContainerState {
        if self.state.pod().init_containers().is_empty() {
            waiting(WaitingReason::ContainerCreating, None)
        } else {
            waiting(WaitingReason::PodInitializing, None)
        }
    }

    fn terminated(&self, instance: &ContainerInstance) -> ContainerState {
        let max_bytes = MAX_TERMINATION_MESSAGE_BYTES / self.state.containers().len().max(1);
        let message = &instance.message[..instance.message.floor_char_boundary(max_bytes)];
        let non_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let terminated = ContainerStateTerminated {
            container_id: Some(self.container_id(instance)),
            exit_code: instance.exit_code,
            reason: non_empty(&instance.reason),
            message: non_empty(message),
            started_at: Some(whole_seconds(instance.started_at)),
            finished_at: Some(whole_seconds(instance.finished_at)),
            signal: None,
        };
        ContainerState {
            terminated: Some(terminated),
            ..Default::default()
        }
    }

    fn container_id(&self, instance: &ContainerInstance) -> String {
        format!("{}://{}", self.runtime.name, instance.id)
    }

    fn mount_status(&self, mount: &VolumeMount) -> VolumeMountStatus {
        let read_only = mount.read_only == Some(true);
        let is_recursive = match RecursiveReadOnly::of(mount) {
            RecursiveReadOnly::Enabled => true,
            RecursiveReadOnly::IfPossible => {
                let sandbox = self.state.runtime_status().sandboxes.first();
                let handler = sandbox.map_or("", |sandbox| &sandbox.runtime_handler);
                self.runtime
                    .handler_features(handler)
                    .recursive_read_only_mounts
            }
            RecursiveReadOnly::Disabled => false,
        };
        let recursive_read_only = if is_recursive {
            RecursiveReadOnly::Enabled
        } else {
            RecursiveReadOnly::Disabled
        };
        VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            read_only: read_only.then_some(true),
            recursive_read_only: read_only.then(|| recursive_read_only.to_string()),
            volume_status: None,
        }
    }
}

fn waiting(reason: WaitingReason, message: Option<String>) -> ContainerState {
    ContainerState {
        waiting: Some(ContainerStateWaiting {
            reason: Some(reason.to_string()),
            message,
        }),
        ..Default::default()
    }
}

fn running(instance: &ContainerInstance) -> ContainerState {
    ContainerState {
        running: Some(ContainerStateRunning {
            started_at: Some(whole_seconds(instance.started_at)),
        }),
        ..Default::default()
    }
}

fn container_user(user: &cri::LinuxContainerUser) -> ContainerUser {
    ContainerUser {
        linux: Some(LinuxContainerUser {
            uid: user.uid,
            gid: user.gid,
            supplemental_groups: unless_empty(user.supplemental_groups.iter().copied()),
        }),
    }
}
