//! Computes the pod conditions that the kubelet owns. Conditions of other owners are never copied or patched.

use component::features::Release;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};

use super::normalize::whole_seconds;
use crate::pod::state::{ContainerKind, ContainerRecord, PodState, Stage, TerminationCause};
use crate::spec::PodExt;
use crate::spec::api_values::{ConditionStatus, ConditionType, PodPhase};

/// A condition without its type and its times.
#[derive(Clone)]
struct ConditionValue {
    is_true: bool,
    reason: Option<String>,
    message: Option<String>,
}

impl ConditionValue {
    fn new(is_true: bool) -> Self {
        Self {
            is_true,
            reason: None,
            message: None,
        }
    }

    fn with_reason(is_true: bool, reason: &str) -> Self {
        Self {
            is_true,
            reason: Some(reason.to_owned()),
            message: None,
        }
    }

    fn with_message(is_true: bool, reason: &str, message: String) -> Self {
        Self {
            is_true,
            reason: Some(reason.to_owned()),
            message: Some(message),
        }
    }

    /// True if `failing` is empty. Otherwise the message lists those containers as having this `status`.
    fn true_unless<'a>(
        failing: impl Iterator<Item = &'a ContainerRecord>,
        reason: &str,
        status: &str,
    ) -> Self {
        let names: Vec<_> = failing
            .map(|container| container.spec.name.as_str())
            .collect();
        if names.is_empty() {
            return Self::new(true);
        }
        let message = format!("containers with {status} status: [{}]", names.join(" "));
        Self::with_message(false, reason, message)
    }
}

pub(super) fn add(
    status: &mut PodStatus,
    state: &PodState,
    phase: PodPhase,
    release: Release,
    now: Timestamp,
) {
    let containers_ready = containers_ready(state, phase);
    let ready = if containers_ready.is_true {
        readiness_gates(state)
    } else {
        containers_ready.clone()
    };
    let has_sandbox = ready_to_start_containers(state, release);
    let values = [
        (ConditionType::DisruptionTarget, disruption_target(state)),
        (ConditionType::PodResizePending, resize_pending(state)),
        (
            ConditionType::PodResizeInProgress,
            resize_in_progress(state),
        ),
        (ConditionType::PodReadyToStartContainers, Some(has_sandbox)),
        (ConditionType::Initialized, Some(initialized(state, phase))),
        (ConditionType::Ready, Some(ready)),
        (ConditionType::ContainersReady, Some(containers_ready)),
        (ConditionType::PodScheduled, Some(ConditionValue::new(true))),
        (
            ConditionType::AllContainersRestarting,
            all_containers_restarting(state, phase),
        ),
    ];
    let conditions = values
        .into_iter()
        .filter_map(|(kind, value)| Some(condition(state, kind, value?, now)));
    status.conditions = Some(conditions.collect());
}

fn condition(
    state: &PodState,
    kind: ConditionType,
    value: ConditionValue,
    now: Timestamp,
) -> PodCondition {
    let status = ConditionStatus::from(value.is_true).as_str();
    let old = kind
        .find_in(state.last_status())
        .filter(|old| old.status == status);
    let unchanged = old.filter(|old| !kind.is_about_resize() || old.reason == value.reason);
    let since = unchanged
        .and_then(|old| old.last_transition_time.clone())
        .unwrap_or(whole_seconds(now));
    // While a later resize is pending, the resize in progress still belongs to an earlier generation.
    let keeps_generation =
        kind == ConditionType::PodResizeInProgress && state.pending_resize().is_some();
    let observed_generation = match old {
        Some(old) if keeps_generation => old.observed_generation,
        _ => state.pod().metadata.generation,
    };
    PodCondition {
        type_: kind.to_string(),
        status: status.to_owned(),
        reason: value.reason,
        message: value.message,
        last_probe_time: kind.is_about_resize().then(|| since.clone()),
        last_transition_time: Some(since),
        observed_generation,
    }
}

fn ready_to_start_containers(state: &PodState, release: Release) -> ConditionValue {
    let is_ready = state.ready_sandbox().is_some();
    if is_ready || release < Release::V1_37 {
        return ConditionValue::new(is_ready);
    }
    let message = match state.runtime_status().sandboxes.first() {
        None => "no pod sandbox exists",
        Some(sandbox) if sandbox.is_ready => "pod sandbox has no IP address",
        Some(_) => "pod sandbox is not ready",
    };
    ConditionValue::with_message(false, "PodSandboxNotReady", message.to_owned())
}

fn all_containers_restarting(state: &PodState, phase: PodPhase) -> Option<ConditionValue> {
    state.all_restarted_at()?;
    Some(match phase {
        PodPhase::Succeeded => ConditionValue::with_reason(false, "PodCompleted"),
        PodPhase::Failed => ConditionValue::with_reason(false, "PodFailed"),
        _ if state.is_restarting_all() => {
            let message = "container exited with restart policy rule".to_owned();
            ConditionValue::with_message(true, "RestartAllContainersStarted", message)
        }
        _ => ConditionValue::new(false),
    })
}

fn initialized(state: &PodState, phase: PodPhase) -> ConditionValue {
    if phase == PodPhase::Succeeded {
        return ConditionValue::with_reason(true, "PodCompleted");
    }
    let mut regular = state.containers_of_kind(ContainerKind::Regular);
    if regular.any(|container| container.latest.is_some()) {
        return ConditionValue::new(true);
    }
    let inits = state
        .containers()
        .iter()
        .take(state.pod().init_containers().len());
    let incomplete = inits.filter(|container| !container.is_initialized());
    ConditionValue::true_unless(incomplete, "ContainersNotInitialized", "incomplete")
}

fn containers_ready(state: &PodState, phase: PodPhase) -> ConditionValue {
    if phase == PodPhase::Succeeded {
        return ConditionValue::with_reason(false, "PodCompleted");
    }
    // A pod past its deadline is not being deleted, so only this condition takes it out of its Services while it stops.
    let is_past_deadline = matches!(
        state.termination_cause(),
        Some(TerminationCause::DeadlineExceeded)
    );
    if phase == PodPhase::Failed || is_past_deadline {
        return ConditionValue::with_reason(false, "PodFailed");
    }
    // Containers can outlive their sandbox for a moment, but no traffic reaches them.
    let unready = state
        .containers()
        .iter()
        .filter(|container| {
            matches!(
                container.kind,
                ContainerKind::Sidecar | ContainerKind::Regular
            )
        })
        .filter(|container| !container.is_ready() || state.ready_sandbox().is_none());
    ConditionValue::true_unless(unready, "ContainersNotReady", "unready")
}

fn readiness_gates(state: &PodState) -> ConditionValue {
    let published = &state.pod().pod_status().conditions;
    let problem = |gate: &str| {
        let mut conditions = published.iter().flatten();
        match conditions.find(|condition| condition.type_ == gate) {
            None => Some(format!(
                "corresponding condition of pod readiness gate {gate:?} does not exist."
            )),
            Some(condition) if ConditionStatus::is_true(&condition.status) => None,
            Some(condition) => Some(format!(
                "the status of pod readiness gate {gate:?} is not \"True\", but {}",
                condition.status
            )),
        }
    };
    let gates = state.pod().pod_spec().readiness_gates.iter().flatten();
    let problems: Vec<_> = gates
        .filter_map(|gate| problem(&gate.condition_type))
        .collect();
    if problems.is_empty() {
        ConditionValue::new(true)
    } else {
        ConditionValue::with_message(false, "ReadinessGatesNotReady", problems.join(", "))
    }
}

fn resize_pending(state: &PodState) -> Option<ConditionValue> {
    let rejection = state.pending_resize()?;
    Some(ConditionValue::with_message(
        true,
        &rejection.reason.to_string(),
        rejection.message.clone(),
    ))
}

fn resize_in_progress(state: &PodState) -> Option<ConditionValue> {
    if !state.is_active() || state.resize().is_empty() {
        return None;
    }
    Some(match state.resize_error() {
        Some(error) => ConditionValue::with_message(true, "Error", error.to_owned()),
        None => ConditionValue::new(true),
    })
}

/// Controllers treat this condition as final, so it is set only together with the terminal phase.
fn disruption_target(state: &PodState) -> Option<ConditionValue> {
    match state.stage() {
        Stage::Terminated {
            cause: TerminationCause::Killed(request),
        } if request.is_disruption => Some(ConditionValue::with_message(
            true,
            "TerminationByKubelet",
            request.message.clone(),
        )),
        _ => None,
    }
}
