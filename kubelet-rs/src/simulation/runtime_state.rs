//! The fake runtime's sandboxes and containers. Removed ones are remembered, so that the invariants can refer to
//! them.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::channel::mpsc::UnboundedSender;
use jiff::Timestamp;
use tokio::sync::watch;
use tonic::Status;

use super::clock::WallClock;
use crate::runtime::cri::{self, ContainerEventType, ContainerState};

pub(super) const SIGTERM_EXIT_CODE: i32 = 143;
pub(super) const SIGKILL_EXIT_CODE: i32 = 137;

pub(super) struct RuntimeState {
    clock: WallClock,
    /// Oldest first, as are the containers.
    pub(super) sandboxes: Vec<Sandbox>,
    pub(super) containers: Vec<Container>,
    pub(super) images: BTreeSet<String>,
    pub(super) last_pull: Option<cri::ImageSpec>,
    /// By container name.
    pub(super) behaviors: HashMap<String, ProcessBehavior>,
    pub(super) events: EventDelivery,
    /// How many event streams have been ended at once.
    pub(super) subscriptions: usize,
    pub(super) subscribers: Vec<UnboundedSender<cri::ContainerEventResponse>>,
    pub(super) changes: watch::Sender<()>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EventDelivery {
    Delivered,
    Lost,
    /// As containerd 1.6 does.
    Unimplemented,
    /// As CRI-O does, unless it is configured to send events.
    EndsAtOnce,
}

/// What a container's process does. By default it runs until it is signalled, and then ends at once.
#[derive(Clone, Debug, Default)]
pub(super) struct ProcessBehavior {
    /// How long it runs, and its exit code.
    pub(super) exit: Option<(Duration, i32)>,
    pub(super) shutdown_delay: Duration,
    /// It exits with 0 when it is signalled.
    pub(super) shuts_down_cleanly: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Sandbox {
    pub(super) id: String,
    pub(super) config: cri::PodSandboxConfig,
    pub(super) metadata: cri::PodSandboxMetadata,
    pub(super) created_at: Timestamp,
    /// When it died or was stopped.
    pub(super) ended_at: Option<Timestamp>,
    /// A sandbox that has died keeps its IP until it is stopped.
    pub(super) ip: Option<String>,
    pub(super) is_removed: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Container {
    pub(super) id: String,
    pub(super) sandbox_id: String,
    pub(super) pod_uid: String,
    pub(super) name: String,
    pub(super) config: cri::ContainerConfig,
    pub(super) state: ContainerState,
    pub(super) created_at: Timestamp,
    pub(super) started_at: Timestamp,
    pub(super) finished_at: Timestamp,
    pub(super) exit_code: i32,
    /// When its process will end by itself, and with which code.
    pub(super) scheduled_exit: Option<(Timestamp, i32)>,
    /// The files that `test -e` finds in the container.
    pub(super) files: BTreeSet<String>,
    pub(super) memory_limit: i64,
    pub(super) cpuset: String,
    /// The runtime fails to give its status.
    pub(super) is_unreadable: bool,
    /// A probe or hook has failed, so the kubelet has a reason to stop it.
    pub(super) failed_probe_or_hook: bool,

    pub(super) is_removed: bool,
}

impl Sandbox {
    pub(super) fn is_ready(&self) -> bool {
        self.ended_at.is_none()
    }
}

impl Container {
    pub(super) fn is_running(&self) -> bool {
        self.state == ContainerState::ContainerRunning
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.state == ContainerState::ContainerExited && self.exit_code == 0
    }

    /// The image as the pod's spec names it.
    pub(super) fn image_name(&self) -> &str {
        &self.config.image.as_ref().unwrap().user_specified_image
    }

    pub(super) fn exit_by(&mut self, time: Timestamp, code: i32) {
        if self
            .scheduled_exit
            .is_none_or(|(earlier, _)| time < earlier)
        {
            self.scheduled_exit = Some((time, code));
        }
    }
}

impl RuntimeState {
    pub(super) fn new(clock: WallClock) -> Self {
        Self {
            clock,
            sandboxes: Vec::new(),
            containers: Vec::new(),
            images: BTreeSet::from(["app:0".to_owned()]),
            last_pull: None,
            behaviors: HashMap::new(),
            events: EventDelivery::Delivered,
            subscriptions: 0,
            subscribers: Vec::new(),
            changes: watch::Sender::new(()),
        }
    }

    pub(super) fn sandbox(&mut self, id: &str) -> Result<&mut Sandbox, Status> {
        let mut present = self
            .sandboxes
            .iter_mut()
            .filter(|sandbox| !sandbox.is_removed);
        present
            .find(|sandbox| sandbox.id == id)
            .ok_or_else(|| Status::not_found(id))
    }

    pub(super) fn container(&mut self, id: &str) -> Result<&mut Container, Status> {
        let mut present = self
            .containers
            .iter_mut()
            .filter(|container| !container.is_removed);
        present
            .find(|container| container.id == id)
            .ok_or_else(|| Status::not_found(id))
    }

    pub(super) fn sandboxes_of(&self, uid: &str) -> impl DoubleEndedIterator<Item = &Sandbox> {
        self.sandboxes
            .iter()
            .filter(move |sandbox| sandbox.metadata.uid == uid)
    }

    /// The containers of a pod that were really started.
    pub(super) fn started(&self, uid: &str) -> impl DoubleEndedIterator<Item = &Container> {
        let own = self
            .containers
            .iter()
            .filter(move |container| container.pod_uid == uid);
        own.filter(|container| container.state != ContainerState::ContainerCreated)
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Container> {
        self.containers
            .iter()
            .filter(|container| container.is_running())
    }

    pub(super) fn is_idle(&self, uid: &str) -> bool {
        !self.started(uid).any(Container::is_running)
            && !self.sandboxes_of(uid).any(Sandbox::is_ready)
    }

    pub(super) fn run_sandbox(&mut self, config: cri::PodSandboxConfig) -> Result<String, Status> {
        let metadata = config.metadata.clone().unwrap();
        let mut present = self.sandboxes.iter().filter(|sandbox| !sandbox.is_removed);
        if present.any(|sandbox| sandbox.metadata == metadata) {
            return Err(Status::unknown("the sandbox's name is reserved"));
        }
        let number = self.sandboxes.len() + 1;
        let id = format!("sandbox{number}");
        self.sandboxes.push(Sandbox {
            id: id.clone(),
            config,
            metadata,
            created_at: self.clock.now(),
            ended_at: None,
            ip: Some(format!("10.0.0.{number}")),
            is_removed: false,
        });
        self.send_event(&id, ContainerEventType::ContainerStartedEvent);
        Ok(id)
    }

    /// Ends only the pause process, so the sandbox's containers keep running.
    pub(super) fn kill_sandbox(&mut self, id: &str) -> Result<(), Status> {
        let now = self.clock.now();
        self.sandbox(id)?.ended_at.get_or_insert(now);
        self.send_event(id, ContainerEventType::ContainerStoppedEvent);
        Ok(())
    }

    pub(super) fn stop_sandbox(&mut self, id: &str) -> Result<(), Status> {
        let inside = self
            .running()
            .filter(|container| container.sandbox_id == id);
        for container in inside
            .map(|container| container.id.clone())
            .collect::<Vec<_>>()
        {
            self.exit(&container, SIGKILL_EXIT_CODE);
        }
        self.sandbox(id)?.ip = None;
        self.kill_sandbox(id)
    }

    pub(super) fn remove_sandbox(&mut self, id: &str) -> Result<(), Status> {
        self.stop_sandbox(id)?;
        self.sandbox(id)?.is_removed = true;
        for container in &mut self.containers {
            container.is_removed |= container.sandbox_id == id;
        }
        Ok(())
    }

    pub(super) fn create_container(
        &mut self,
        sandbox_id: &str,
        config: cri::ContainerConfig,
    ) -> Result<String, Status> {
        let pod_uid = self.ready_sandbox(sandbox_id)?.metadata.uid.clone();
        let mut present = self
            .containers
            .iter()
            .filter(|container| !container.is_removed);
        if present.any(|other| other.pod_uid == pod_uid && other.config.metadata == config.metadata)
        {
            return Err(Status::unknown("the container's name is reserved"));
        }
        let id = format!("container{}", self.containers.len() + 1);
        let resources = config
            .linux
            .as_ref()
            .and_then(|linux| linux.resources.as_ref());
        self.containers.push(Container {
            id: id.clone(),
            sandbox_id: sandbox_id.to_owned(),
            pod_uid,
            name: config.metadata.clone().unwrap().name,
            memory_limit: resources.unwrap().memory_limit_in_bytes,
            cpuset: resources.unwrap().cpuset_cpus.clone(),
            config,
            state: ContainerState::ContainerCreated,
            created_at: self.clock.now(),
            ..Container::default()
        });
        self.send_event(sandbox_id, ContainerEventType::ContainerCreatedEvent);
        Ok(id)
    }

    pub(super) fn start_container(&mut self, id: &str) -> Result<(), Status> {
        let Container {
            sandbox_id, name, ..
        } = self.container(id)?.clone();
        self.ready_sandbox(&sandbox_id)?;
        let now = self.clock.now();
        let exit = self.behaviors.get(&name).and_then(|behavior| behavior.exit);
        let container = self.container(id)?;
        container.state = ContainerState::ContainerRunning;
        container.started_at = now;
        container.scheduled_exit = exit.map(|(after, code)| (now + after, code));
        self.send_event(&sandbox_id, ContainerEventType::ContainerStartedEvent);
        Ok(())
    }

    pub(super) fn signal(&mut self, id: &str) -> Result<(), Status> {
        let name = self.container(id)?.name.clone();
        let behavior = self.behaviors.get(&name).cloned().unwrap_or_default();
        let ends_at = self.clock.now() + behavior.shutdown_delay;
        let code = if behavior.shuts_down_cleanly {
            0
        } else {
            SIGTERM_EXIT_CODE
        };

        self.container(id)?.exit_by(ends_at, code);
        if behavior.shutdown_delay.is_zero() {
            self.exit(id, code);
        }
        self.changes.send_replace(());
        Ok(())
    }

    /// Ends the container's process, if it has one.
    pub(super) fn exit(&mut self, id: &str, code: i32) {
        let now = self.clock.now();
        let Some(container) = self
            .container(id)
            .ok()
            .filter(|container| container.is_running())
        else {
            return;
        };
        container.state = ContainerState::ContainerExited;
        container.exit_code = code;
        container.finished_at = now;
        let sandbox_id = container.sandbox_id.clone();
        self.send_event(&sandbox_id, ContainerEventType::ContainerStoppedEvent);
    }

    pub(super) fn remove_container(&mut self, id: &str) -> Result<(), Status> {
        self.exit(id, SIGKILL_EXIT_CODE);
        let container = self.container(id)?;
        container.is_removed = true;
        let sandbox_id = container.sandbox_id.clone();
        self.send_event(&sandbox_id, ContainerEventType::ContainerDeletedEvent);
        Ok(())
    }

    fn ready_sandbox(&mut self, id: &str) -> Result<&mut Sandbox, Status> {
        let sandbox = Some(self.sandbox(id)?).filter(|sandbox| sandbox.is_ready());
        sandbox.ok_or_else(|| Status::unknown("the sandbox is not running"))
    }

    fn send_event(&mut self, sandbox_id: &str, kind: ContainerEventType) {
        self.changes.send_replace(());
        if self.events != EventDelivery::Delivered {
            return;
        }
        let sandbox = self
            .sandbox(sandbox_id)
            .ok()
            .map(|sandbox| cri::PodSandboxStatus {
                metadata: Some(sandbox.metadata.clone()),
                ..Default::default()
            });
        let event = cri::ContainerEventResponse {
            container_event_type: kind.into(),
            pod_sandbox_status: sandbox,
        };
        self.subscribers
            .retain(|subscriber| subscriber.unbounded_send(event.clone()).is_ok());
    }

    /// Ends the processes that are due to exit, and returns the time until the next one is.
    pub(super) fn end_due_processes(&mut self) -> Option<Duration> {
        let now = self.clock.now();
        let scheduled = self
            .running()
            .filter_map(|container| Some((container.id.clone(), container.scheduled_exit?)));
        let (due, later): (Vec<_>, Vec<_>) = scheduled.partition(|(_, (time, _))| *time <= now);
        for (id, (_, code)) in due {
            self.exit(&id, code);
        }
        later
            .iter()
            .map(|(_, (time, _))| time.duration_since(now).unsigned_abs())
            .min()
    }
}
