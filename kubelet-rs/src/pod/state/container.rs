//! One container of a pod's spec, across all of its instances in the runtime.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};

use super::inherited_limits::InheritedLimits;
use super::kill::{ContainerKill, KillReason};
use super::start_failure::{StartBackoff, StartFailure};
use crate::ids::ContainerId;
use crate::probes::{self, ProbeStatus};
use crate::runtime::cri::ContainerState;
use crate::runtime::{
    ContainerInstance, RuntimePodStatus, SIGKILL_EXIT_CODE, SandboxStatus, labels,
};
use crate::spec::api_values::TerminatedReason;
use crate::spec::pod_fields::{RestartAction, RestartPolicy};
use crate::spec::{PodExt, ephemeral_to_container, is_sidecar, restart_rules};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::pod) enum ContainerKind {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

/// All that is known of one container in the pod's spec, across its restarts.
///
/// `PodState` hands out only shared references to it, so no other module can change it.
#[derive(Debug)]
pub(in crate::pod) struct ContainerRecord {
    pub(in crate::pod) kind: ContainerKind,
    pub(in crate::pod) spec: Arc<Container>,
    /// The hash of `spec`. An instance with another hash is outdated.
    pub(in crate::pod) hash: String,
    /// The container's own, or else the pod's.
    pub(super) restart_policy: RestartPolicy,
    /// `RestartAllContainers` has come after the latest instance, which now counts as if it had never run.
    pub(in crate::pod) is_superseded: bool,
    /// The count that upstream's kubelet has published. From 1.36 that can be more than the runtime knows of.
    pub(super) min_restart_count: u32,
    /// The pod-level limits, which apply where the container has none of its own.
    pub(super) inherited_limits: InheritedLimits,
    /// The resources that the container and the pod's cgroup really have. They lag behind `spec` during a resize.
    pub(in crate::pod) actuated_resources: Option<ResourceRequirements>,
    /// The ID of an instance that restarts without a back-off, because the container was resized after it started.
    pub(super) backoff_exempt_id: Option<ContainerId>,
    /// The newest instance. It and `previous` are remembered even when the runtime has lost them.
    pub(in crate::pod) latest: Option<Arc<ContainerInstance>>,
    pub(in crate::pod) previous: Option<Arc<ContainerInstance>>,
    /// The probe results of the latest instance.
    pub(in crate::pod) health: Option<ProbeStatus>,
    /// Set if the latest instance must be killed, or was.
    pub(in crate::pod) kill: Option<ContainerKill>,
    pub(in crate::pod) starting: Option<StartInProgress>,
    /// Set if the last start failed.
    pub(in crate::pod) start_backoff: Option<StartBackoff>,
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct StartInProgress {
    /// The hash of the spec that is being started.
    pub(in crate::pod) hash: String,
    pub(in crate::pod) restart_count: u32,
    pub(in crate::pod) is_cancelled: bool,
    /// `RestartAllContainers` has come since the start began.
    pub(in crate::pod) is_superseded: bool,
}

impl ContainerRecord {
    /// Makes a record for each container of the pod's spec, and reuses the one in `old` that has its name.
    pub(super) fn for_pod(pod: &Pod, mut old: Vec<Self>) -> Vec<Self> {
        let pod_spec = pod.pod_spec();
        let inits = pod.init_containers().iter().map(|spec| {
            let kind = if is_sidecar(spec) {
                ContainerKind::Sidecar
            } else {
                ContainerKind::Init
            };
            (kind, spec.clone())
        });
        let regular = pod_spec
            .containers
            .iter()
            .map(|spec| (ContainerKind::Regular, spec.clone()));
        let ephemeral = pod_spec
            .ephemeral_containers
            .iter()
            .flatten()
            .map(|spec| (ContainerKind::Ephemeral, ephemeral_to_container(spec)));
        let record = |(kind, spec): (ContainerKind, Container)| match old
            .iter()
            .position(|known| known.spec.name == spec.name)
        {
            Some(index) => old.swap_remove(index).with_spec(spec, pod_spec),
            None => Self::new(kind, spec, pod_spec),
        };
        let mut records: Vec<_> = inits.chain(regular).chain(ephemeral).map(record).collect();
        records.shrink_to_fit();
        records
    }

    fn new(kind: ContainerKind, spec: Container, pod: &PodSpec) -> Self {
        Self {
            kind,
            restart_policy: RestartPolicy::of_container(&spec)
                .unwrap_or(RestartPolicy::of_pod(pod)),
            is_superseded: false,
            min_restart_count: 0,
            inherited_limits: InheritedLimits::new(pod.resources.as_ref()),
            hash: hash_of(&spec),
            actuated_resources: spec.resources.clone(),
            spec: Arc::new(spec),
            backoff_exempt_id: None,
            latest: None,
            previous: None,
            health: None,
            kill: None,
            starting: None,
            start_backoff: None,
        }
    }

    fn with_spec(mut self, spec: Container, pod: &PodSpec) -> Self {
        self.inherited_limits.allocate(pod.resources.as_ref());
        let hash = hash_of(&spec);
        if hash != self.hash {
            self.hash = hash;
            self.start_backoff = None;
        }
        // The prober shares the old spec, so keeping an equal one saves a copy.
        if *self.spec != spec {
            self.spec = Arc::new(spec);
        }
        self
    }

    pub(super) fn observe(&mut self, runtime_status: &RuntimePodStatus, now: Timestamp) {
        let remembered = [self.latest.clone(), self.previous.clone()];
        self.merge_instances(runtime_status, remembered.into_iter().flatten(), now);
    }

    /// Sets `latest` and `previous` from the runtime's instances, and from remembered ones that the runtime has lost.
    pub(super) fn merge_instances(
        &mut self,
        runtime_status: &RuntimePodStatus,
        remembered: impl Iterator<Item = Arc<ContainerInstance>>,
        now: Timestamp,
    ) {
        let lost = remembered.filter(|instance| {
            runtime_status
                .containers
                .iter()
                .all(|present| present.id != instance.id)
        });
        let present = runtime_status
            .instances_of(&self.spec.name)
            .filter(|instance| instance.state != ContainerState::ContainerCreated);
        let mut instances: Vec<_> = present
            .cloned()
            .chain(lost.map(|instance| as_lost(instance, now)))
            .collect();
        instances.sort_by_key(|instance| {
            std::cmp::Reverse((instance.restart_count, instance.created_at))
        });
        instances.dedup_by(|one, other| one.id == other.id);
        let newest_id = instances.first().map(|instance| &instance.id);
        if newest_id != self.latest.as_ref().map(|instance| &instance.id) {
            self.health = None;
            self.start_backoff = None;
            self.kill
                .take_if(|kill| newest_id != Some(&kill.container_id));
        }
        let mut newest_first = instances.into_iter();
        self.latest = newest_first.next();
        self.previous = newest_first.next();
    }

    /// Marks the latest instance to be killed if its state is unknown, or if it no longer matches the spec.
    pub(super) fn kill_if_outdated(&mut self) {
        let Some(instance) = &self.latest else {
            return;
        };
        if !instance.may_be_running() || self.kill.is_some() {
            return;
        }
        let spec_changed = instance.container_hash != self.hash;
        let (reason, problem) = match self.kind {
            _ if !instance.is_running() => (KillReason::UnknownState, "is in an unknown state"),
            ContainerKind::Regular | ContainerKind::Sidecar if spec_changed => {
                (KillReason::SpecChanged, "definition changed")
            }
            _ if self.must_restart_to_resize() => (KillReason::Resize, "resize requires restart"),
            _ => return,
        };
        let name = &self.spec.name;
        let message = if self.kind == ContainerKind::Sidecar && spec_changed {
            format!("Init container {name} {problem}")
        } else if instance.is_running() && !spec_changed {
            format!("Container {name} {problem}")
        } else {
            format!("Container {name} {problem}, will be restarted")
        };
        self.kill = Some(ContainerKill {
            container_id: instance.id.clone(),
            reason,
            message,
            restart: instance.is_running(),
        });
    }

    /// A container that is stopped with its sandbox has not finished its work, so it restarts whatever its exit code.
    pub(super) fn kill_for_lost_sandbox(&mut self) {
        if let Some(instance) = &self.latest
            && self.kind == ContainerKind::Regular
            && self.restart_policy == RestartPolicy::OnFailure
            && instance.is_running()
        {
            self.kill.get_or_insert_with(|| ContainerKill {
                container_id: instance.id.clone(),
                reason: KillReason::SandboxLost,
                message: format!("Stopping container {}", instance.name),
                restart: true,
            });
        }
    }

    pub(super) fn kill_for_failed_hook(&mut self, container_id: ContainerId) {
        self.kill = Some(ContainerKill {
            container_id,
            reason: KillReason::PostStartHookFailed,
            message: "FailedPostStartHook".to_owned(),
            restart: false,
        });
    }

    pub(super) fn kill_for_failed_probe(
        &mut self,
        container_id: &ContainerId,
        probe: probes::ProbeType,
        grace_seconds: Option<i64>,
    ) {
        // Restart rules need an exit code, so they are not asked yet.
        let restart = self.restart_policy != RestartPolicy::Never;
        let name = &self.spec.name;
        let probe = format!("{probe:?}").to_lowercase();
        let message = match self.kind {
            ContainerKind::Sidecar => format!("Init container {name} failed {probe} probe"),
            _ if restart => format!("Container {name} failed {probe} probe, will be restarted"),
            _ => format!("Container {name} failed {probe} probe"),
        };
        self.kill.get_or_insert(ContainerKill {
            container_id: container_id.clone(),
            reason: KillReason::ProbeFailed { grace_seconds },
            message,
            restart,
        });
    }

    pub(super) fn begin_start(&mut self) {
        self.starting = Some(StartInProgress {
            hash: self.hash.clone(),
            restart_count: self.next_restart_count(),
            is_cancelled: false,
            is_superseded: false,
        });
    }

    pub(super) fn cancel_start(&mut self) {
        if let Some(starting) = &mut self.starting {
            starting.is_cancelled = true;
        }
    }

    /// A failure is ignored if the spec has changed since the start began.
    pub(super) fn end_start(&mut self, failure: Option<StartFailure>, now: Timestamp) {
        let is_current_spec = self
            .starting
            .take()
            .is_some_and(|starting| starting.hash == self.hash);
        let previous = self.start_backoff.take();
        self.start_backoff = failure
            .filter(|_| is_current_spec)
            .map(|failure| StartBackoff::after(failure, previous.as_ref(), now));
    }

    /// Makes the retry of a failed start due at once. The status goes on showing the failure.
    pub(super) fn end_start_backoff(&mut self, now: Timestamp) {
        if let Some(backoff) = &mut self.start_backoff {
            backoff.retry_at = now;
        }
    }

    pub(super) fn clear_start_backoff_unless_pulling(&mut self) {
        self.start_backoff
            .take_if(|backoff| !backoff.failure.reason.is_pull_failure());
    }

    pub(in crate::pod) fn next_restart_count(&self) -> u32 {
        let latest = self.latest.as_deref();
        self.restart_count_of(latest)
            .saturating_add(latest.is_some().into())
    }

    /// The `restartCount` of a status that shows this instance, or none.
    pub(in crate::pod) fn restart_count_of(&self, instance: Option<&ContainerInstance>) -> u32 {
        let recorded = instance.map_or(0, |instance| instance.restart_count);
        recorded.max(self.min_restart_count)
    }

    pub(in crate::pod) fn is_latest(&self, container_id: &ContainerId) -> bool {
        self.latest
            .as_ref()
            .is_some_and(|instance| instance.id == *container_id)
    }

    pub(in crate::pod) fn ran_in(&self, sandbox: &SandboxStatus) -> bool {
        self.latest
            .as_ref()
            .is_some_and(|instance| instance.sandbox_id == sandbox.id && !self.is_superseded)
    }

    pub(in crate::pod) fn is_in_post_start_hook(&self) -> bool {
        let (Some(starting), Some(instance)) = (&self.starting, &self.latest) else {
            return false;
        };
        let has_hook = self
            .spec
            .lifecycle
            .as_ref()
            .is_some_and(|lifecycle| lifecycle.post_start.is_some());
        has_hook && instance.is_running() && instance.restart_count >= starting.restart_count
    }

    /// The latest instance, if it is running and its `postStart` hook has finished.
    pub(in crate::pod) fn running(&self) -> Option<&Arc<ContainerInstance>> {
        self.latest
            .as_ref()
            .filter(|instance| instance.is_running() && !self.is_in_post_start_hook())
    }

    /// The `started` field of the container's status.
    pub(in crate::pod) fn is_started(&self) -> bool {
        let hook_failed = self
            .kill
            .as_ref()
            .is_some_and(|kill| kill.reason == KillReason::PostStartHookFailed);
        let passed_startup_probe =
            self.spec.startup_probe.is_none() || self.health.is_some_and(|health| health.started);
        !hook_failed && !self.is_superseded && self.running().is_some() && passed_startup_probe
    }

    /// The `ready` field of the container's status.
    pub(in crate::pod) fn is_ready(&self) -> bool {
        match self.kind {
            ContainerKind::Init => self.has_succeeded(),
            ContainerKind::Ephemeral => false,
            ContainerKind::Sidecar | ContainerKind::Regular => {
                self.is_started()
                    && (self.spec.readiness_probe.is_none()
                        || self.health.is_some_and(|health| health.ready))
            }
        }
    }

    /// Whether the latest instance has exited, and no new one is being started.
    pub(in crate::pod) fn has_exited(&self) -> bool {
        self.starting.is_none()
            && self
                .latest
                .as_deref()
                .is_some_and(ContainerInstance::has_exited)
    }

    /// An init container that was OOM-killed has failed even if its exit code is 0.
    pub(in crate::pod) fn has_succeeded(&self) -> bool {
        self.latest.as_ref().is_some_and(|instance| {
            let is_oom_killed_init = self.kind == ContainerKind::Init && was_oom_killed(instance);
            instance.has_exited()
                && instance.exit_code == 0
                && !is_oom_killed_init
                && !self.is_superseded
        })
    }

    /// Whether this init container or sidecar lets the next container start.
    pub(in crate::pod) fn is_initialized(&self) -> bool {
        if self.kind == ContainerKind::Sidecar {
            self.is_started() && self.kill.is_none()
        } else {
            self.has_succeeded()
        }
    }

    /// Whether the container restarts in the same sandbox once its latest instance has exited.
    pub(in crate::pod) fn should_restart(&self) -> bool {
        match (self.kind, self.restart_policy) {
            (ContainerKind::Ephemeral, _) => false,
            (ContainerKind::Sidecar, _) | (ContainerKind::Regular, RestartPolicy::Always) => true,
            _ if self.is_superseded => true,
            (ContainerKind::Regular, _) if self.is_killed_to_restart() => true,
            (ContainerKind::Init, _) if self.has_succeeded() => false,
            _ if self.action_on_exit().is_some() => true,
            (_, RestartPolicy::Never) => false,
            _ => !self.has_succeeded(),
        }
    }

    /// What a restart rule says of the exit of the latest instance.
    pub(super) fn action_on_exit(&self) -> Option<RestartAction> {
        let exited = self.latest.as_ref().filter(|last| last.has_exited())?;
        restart_rules::action_on_exit(&self.spec, exited.exit_code)
    }

    pub(in crate::pod) fn is_killed_to_restart(&self) -> bool {
        self.kill.as_ref().is_some_and(|kill| kill.restart)
    }
}

pub(super) fn was_oom_killed(instance: &ContainerInstance) -> bool {
    TerminatedReason::parse(&instance.reason) == Some(TerminatedReason::OOMKilled)
}

fn hash_of(spec: &Container) -> String {
    labels::container_hash(&spec.name, spec.image.as_deref().unwrap_or_default())
}

/// An instance that the runtime has lost while it was running counts as killed, as it does upstream.
fn as_lost(instance: Arc<ContainerInstance>, now: Timestamp) -> Arc<ContainerInstance> {
    if instance.has_exited() {
        return instance;
    }
    let message = "The container could not be located when the pod was deleted.  The container used to be Running";
    Arc::new(ContainerInstance {
        state: ContainerState::ContainerExited,
        exit_code: SIGKILL_EXIT_CODE,
        reason: TerminatedReason::ContainerStatusUnknown.to_string(),
        message: message.to_owned(),
        finished_at: now,
        ..ContainerInstance::clone(&instance)
    })
}
