//! A pod's phase, with its reason and message.

use crate::pod::state::{ContainerKind, ContainerRecord, PodState, Stage, TerminationCause};
use crate::spec::PodExt;
use crate::spec::api_values::PodPhase;

pub(super) fn last_phase_is_terminal(state: &PodState) -> bool {
    PodPhase::of(state.last_status()).is_some_and(PodPhase::is_terminal)
}

/// A phase goes backwards only as upstream's does, while an init container runs again.
pub(super) fn phase(state: &PodState) -> PodPhase {
    // Another controller may have set a terminal phase, which is just as final as ours.
    let published = if state.pod().is_terminal() {
        state.pod().pod_status()
    } else {
        state.last_status()
    };
    let regular = || state.containers_of_kind(ContainerKind::Regular);
    let has_started = |container: &ContainerRecord| {
        container.previous.is_some()
            || (container.latest.is_some() && !container.is_in_post_start_hook())
    };
    let is_initializing = state
        .containers_of_kind(ContainerKind::Init)
        .any(|container| container.running().is_some());
    match (PodPhase::of(published), state.stage()) {
        (Some(phase), _) if phase.is_terminal() => phase,
        (_, Stage::Terminated { cause }) => match cause {
            TerminationCause::DeletedOrCompleted
                if regular().all(ContainerRecord::has_succeeded) =>
            {
                PodPhase::Succeeded
            }
            _ => PodPhase::Failed,
        },
        (Some(PodPhase::Pending), _) | (_, Stage::Active(_)) if is_initializing => {
            PodPhase::Pending
        }
        (Some(PodPhase::Running), _) => PodPhase::Running,
        _ if regular().all(has_started) => PodPhase::Running,
        _ => PodPhase::Pending,
    }
}

pub(super) fn reason_and_message(state: &PodState) -> (Option<String>, Option<String>) {
    if last_phase_is_terminal(state) {
        let last = state.last_status();
        return (last.reason.clone(), last.message.clone());
    }
    match state.termination_cause() {
        Some(TerminationCause::Rejected(rejection)) => (
            Some(rejection.reason.to_string()),
            Some(format!("Pod was rejected: {}", rejection.message)),
        ),
        Some(cause) if state.is_terminated() => cause
            .failure_reason_and_message()
            .map(|(reason, message)| (reason.to_string(), message.to_owned()))
            .unzip(),
        _ => (None, None),
    }
}
