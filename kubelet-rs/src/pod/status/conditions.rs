//! The conditions that a kubelet owns. Those of other owners are neither read into a status nor patched.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};

use super::{cause, whole_seconds};
use crate::pod::state::{Cause, DEADLINE_EXCEEDED, PodState, Role, Slot};
use crate::spec::PodExt;

#[derive(Clone)]
struct Finding {
    holds: bool,
    reason: Option<String>,
    message: Option<String>,
}

impl Finding {
    fn plain(holds: bool) -> Self {
        Self {
            holds,
            reason: None,
            message: None,
        }
    }

    fn because(holds: bool, reason: &str) -> Self {
        Self {
            holds,
            reason: Some(reason.to_owned()),
            message: None,
        }
    }

    fn explained(holds: bool, reason: &str, message: String) -> Self {
        Self {
            holds,
            reason: Some(reason.to_owned()),
            message: Some(message),
        }
    }

    /// Holds unless some containers are `lacking`.
    fn unless<'a>(lacking: impl Iterator<Item = &'a Slot>, reason: &str, lack: &str) -> Self {
        let names: Vec<_> = lacking.map(|slot| slot.spec.name.as_str()).collect();
        if names.is_empty() {
            return Self::plain(true);
        }
        Self::explained(
            false,
            reason,
            format!("containers with {lack} status: [{}]", names.join(" ")),
        )
    }
}

pub(super) fn add(status: &mut PodStatus, state: &PodState, now: Timestamp) {
    let phase = status.phase.as_deref().unwrap_or_default();
    let containers_ready = containers_ready(state, phase);
    let ready = if containers_ready.holds {
        readiness_gates(state)
    } else {
        containers_ready.clone()
    };
    let findings = [
        ("DisruptionTarget", disruption(state)),
        (
            "PodResizePending",
            state
                .pending_resize
                .as_ref()
                .map(|why| Finding::explained(true, &why.reason, why.message.clone())),
        ),
        ("PodResizeInProgress", resize_in_progress(state)),
        (
            "PodReadyToStartContainers",
            Some(Finding::plain(state.sandbox().is_some())),
        ),
        ("Initialized", Some(initialized(state, phase))),
        ("Ready", Some(ready)),
        ("ContainersReady", Some(containers_ready)),
        ("PodScheduled", Some(Finding::plain(true))),
    ];
    let conditions = findings
        .into_iter()
        .filter_map(|(kind, finding)| Some(condition(state, kind, finding?, now)));
    status.conditions = Some(conditions.collect());
}

fn condition(state: &PodState, kind: &str, finding: Finding, now: Timestamp) -> PodCondition {
    let status = if finding.holds { "True" } else { "False" };
    let is_about_resize = kind.starts_with("PodResize");
    let mut published = state.status.conditions.iter().flatten();
    let old = published.find(|old| old.type_ == kind && old.status == status);
    let unchanged = old.filter(|old| !is_about_resize || old.reason == finding.reason);
    let since = unchanged
        .and_then(|old| old.last_transition_time.clone())
        .unwrap_or(whole_seconds(now));
    // While a later resize is pending, the one in progress is still that of an earlier generation.
    let earlier = old.filter(|_| kind == "PodResizeInProgress" && state.pending_resize.is_some());
    PodCondition {
        type_: kind.to_owned(),
        status: status.to_owned(),
        reason: finding.reason,
        message: finding.message,
        last_probe_time: is_about_resize.then(|| since.clone()),
        last_transition_time: Some(since),
        observed_generation: earlier
            .map_or(state.pod.metadata.generation, |old| old.observed_generation),
    }
}

fn initialized(state: &PodState, phase: &str) -> Finding {
    if phase == "Succeeded" {
        return Finding::because(true, "PodCompleted");
    }
    let has_passed_init = state
        .in_role(Role::Regular)
        .any(|slot| slot.latest.is_some());
    let inits = state.slots.iter().take(if has_passed_init {
        0
    } else {
        state.pod.init_containers().len()
    });
    Finding::unless(
        inits.filter(|slot| !slot.lets_next_start()),
        "ContainersNotInitialized",
        "incomplete",
    )
}

fn containers_ready(state: &PodState, phase: &str) -> Finding {
    let serving = state
        .slots
        .iter()
        .filter(|slot| matches!(slot.role, Role::Sidecar | Role::Regular));
    let is_past_deadline =
        matches!(cause(state), Some(Cause::Failed(failure)) if failure.reason == DEADLINE_EXCEEDED);
    match phase {
        "Succeeded" => Finding::because(false, "PodCompleted"),
        // Such a pod is not being deleted, so only this takes it out of its Services while it stops.
        _ if phase == "Failed" || is_past_deadline => Finding::because(false, "PodFailed"),
        // Containers can outlive their sandbox for a moment, but nothing reaches them.
        _ => Finding::unless(
            serving.filter(|slot| !slot.is_ready() || state.sandbox().is_none()),
            "ContainersNotReady",
            "unready",
        ),
    }
}

fn readiness_gates(state: &PodState) -> Finding {
    let published = &state.pod.pod_status().conditions;
    let complaint = |gate: &str| match published
        .iter()
        .flatten()
        .find(|condition| condition.type_ == gate)
    {
        None => Some(format!(
            "corresponding condition of pod readiness gate {gate:?} does not exist."
        )),
        Some(condition) if condition.status == "True" => None,
        Some(condition) => Some(format!(
            "the status of pod readiness gate {gate:?} is not \"True\", but {}",
            condition.status
        )),
    };
    let gates = state.pod.pod_spec().readiness_gates.iter().flatten();
    let complaints: Vec<_> = gates
        .filter_map(|gate| complaint(&gate.condition_type))
        .collect();
    if complaints.is_empty() {
        Finding::plain(true)
    } else {
        Finding::explained(false, "ReadinessGatesNotReady", complaints.join(", "))
    }
}

fn resize_in_progress(state: &PodState) -> Option<Finding> {
    let finding = || {
        state
            .resize_problem
            .clone()
            .map_or(Finding::plain(true), |problem| {
                Finding::explained(true, "Error", problem)
            })
    };
    (state.ending.is_none() && state.slots.iter().any(Slot::is_resizing)).then(finding)
}

/// Controllers take this condition as final, so it comes with the terminal phase.
fn disruption(state: &PodState) -> Option<Finding> {
    match cause(state)? {
        Cause::Failed(failure) if failure.is_disruption && state.stopped => Some(
            Finding::explained(true, "TerminationByKubelet", failure.message.clone()),
        ),
        _ => None,
    }
}
