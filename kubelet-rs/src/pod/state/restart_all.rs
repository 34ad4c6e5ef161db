//! The restart rule `RestartAllContainers`: the pod's containers start again from the first, in the same sandbox.
//!
//! Upstream removes the containers, and keeps the fact in the pod's status. Here the old instances stay, marked as
//! superseded, and each new one has the time of the restart in an annotation. So `kubectl logs --previous` works, and
//! a kubelet that is killed midway needs no API server to carry on.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PodStatus;

use super::PodState;
use super::container::{ContainerKind, ContainerRecord};
use super::kill::{ContainerKill, KillReason};
use crate::runtime::{ContainerInstance, labels};
use crate::spec::api_values::{ConditionStatus, ConditionType};
use crate::spec::pod_fields::RestartAction;
use crate::spec::restart_rules::may_restart_all_containers;

const ONE_TICK: SignedDuration = SignedDuration::from_nanos(1);

impl PodState {
    /// When all containers last restarted, or the Unix epoch if they never have. `None` if the pod has no such rule.
    pub(in crate::pod) fn all_restarted_at(&self) -> Option<Timestamp> {
        may_restart_all_containers(&self.pod).then_some(self.all_restarted_at)
    }

    /// Whether a container from before the last restart of all still runs, or is still being started.
    pub(in crate::pod) fn is_restarting_all(&self) -> bool {
        self.containers.iter().any(|container| {
            let mut latest = container.latest.iter();
            let still_runs = container.is_superseded && latest.any(|last| last.may_be_running());
            still_runs || container.starting.iter().any(|start| start.is_superseded)
        })
    }

    /// Reads from the runtime which instances are superseded.
    pub(super) fn observe_restart_of_all(&mut self) {
        let instances = self.runtime_status.containers.iter();
        let recorded = instances.filter_map(|instance| recorded_restart(instance));
        self.all_restarted_at = recorded.fold(self.all_restarted_at, Timestamp::max);
        self.mark_superseded();
    }

    /// Finishes a restart that upstream's kubelet has begun. It may have removed the container that asked for it.
    pub(super) fn adopt_restart_of_all(&mut self, published: &PodStatus, now: Timestamp) {
        let condition = ConditionType::AllContainersRestarting.find_in(published);
        let is_restarting = condition.is_some_and(|known| ConditionStatus::is_true(&known.status));
        let instances = &self.runtime_status.containers;
        let is_ours = instances
            .iter()
            .any(|instance| recorded_restart(instance).is_some());
        if is_ours || !may_restart_all_containers(&self.pod) {
            // The annotations say it all.
        } else if is_restarting {
            self.restart_all(now);
        } else if let Some(oldest) = instances.last()
            && self.containers.first().is_some_and(|first| {
                first.kind == ContainerKind::Init && first.spec.name == oldest.name
            })
        {
            // It has removed all that came before the first init container, but its status may still name some.
            let second = Timestamp::from_second(oldest.created_at.as_second());
            self.all_restarted_at = second.unwrap_or(oldest.created_at);
        }
        self.mark_superseded();
    }

    pub(super) fn restart_all_if_a_rule_says_so(&mut self, now: Timestamp) {
        let mut containers = self.containers.iter();
        if containers.any(ContainerRecord::asks_to_restart_all) {
            self.restart_all(now);
        }
    }

    fn restart_all(&mut self, now: Timestamp) {
        // It must be later than all that exists, even if the clock was set back.
        let instances = self.containers.iter().flat_map(|known| &known.latest);
        let newest = instances
            .map(|instance| instance.created_at)
            .fold(self.all_restarted_at, Timestamp::max);
        self.all_restarted_at = now.max(newest.checked_add(ONE_TICK).unwrap_or(newest));
        for container in &mut self.containers {
            if let Some(start) = &mut container.starting {
                start.is_superseded = container.kind != ContainerKind::Ephemeral;
            }
        }
        self.mark_superseded();
    }

    fn mark_superseded(&mut self) {
        for container in &mut self.containers {
            container.mark_if_superseded(self.all_restarted_at);
        }
    }
}

impl ContainerRecord {
    /// An exit that the kubelet caused in order to apply a change is no reason to restart the others.
    fn asks_to_restart_all(&self) -> bool {
        let reason = self.kill.as_ref().map(|kill| kill.reason);
        !self.is_superseded
            && !matches!(reason, Some(KillReason::SpecChanged | KillReason::Resize))
            && self.action_on_exit() == Some(RestartAction::RestartAllContainers)
    }

    fn mark_if_superseded(&mut self, all_restarted_at: Timestamp) {
        let superseded = self.latest.as_ref().filter(|instance| {
            // An instance that upstream's kubelet created has no annotation.
            let dates_from = recorded_restart(instance).unwrap_or(instance.created_at);
            self.kind != ContainerKind::Ephemeral && dates_from < all_restarted_at
        });
        self.is_superseded = superseded.is_some();
        if let Some(instance) = superseded {
            self.kill = Some(ContainerKill {
                container_id: instance.id.clone(),
                reason: KillReason::RestartAllContainers,
                message: format!("Stopping container {}: all restart", instance.name),
                restart: true,
            });
        }
    }
}

fn recorded_restart(instance: &ContainerInstance) -> Option<Timestamp> {
    let time = instance.annotations.get(labels::ALL_RESTARTED_AT)?;
    time.parse().ok()
}
