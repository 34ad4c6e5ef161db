//! Explains in one sentence why a pod is not ready.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};

use crate::events::PodEvent;
use crate::pod_store::PodSnapshot;
use crate::spec::api_values::{
    ConditionStatus, ConditionType, EventReason, PodPhase, TerminatedReason, WaitingReason,
};
use crate::spec::{PodExt, container_statuses};

/// Returns `None` if the pod is ready or has succeeded. `pending_volume` describes a volume that is not mounted yet,
/// and `pending_claim` a resource claim that waits for its driver.
pub(super) fn diagnose(
    snapshot: &PodSnapshot,
    history: &[PodEvent],
    pending_volume: Option<String>,
    pending_claim: Option<String>,
) -> Option<String> {
    let pod = &*snapshot.pod;
    let status = pod.pod_status();
    let last_message = |reasons: &[EventReason]| {
        let entry = history.iter().rfind(|entry| has_reason(entry, reasons))?;
        Some(entry.message.clone())
    };
    if let Some(claim) = pending_claim.as_ref().filter(|_| pod.is_terminal()) {
        return Some(format!(
            "it has ended, but still holds a resource claim: {claim}"
        ));
    }
    if pod.metadata.deletion_timestamp.is_some() || snapshot.is_removed_from_source {
        let step = last_message(&[
            EventReason::Killing,
            EventReason::FailedKillPod,
            EventReason::FailedPreStopHook,
            EventReason::FailedUnmount,
        ]);
        return Some(format!(
            "it is being deleted{}",
            suffix(": ", step.or(pending_claim).as_deref())
        ));
    }
    match PodPhase::of(status) {
        Some(PodPhase::Succeeded) => return None,
        Some(PodPhase::Failed) => {
            let cause = failure_cause(status);
            return Some(format!("it has failed{}", suffix(": ", cause.as_deref())));
        }
        Some(PodPhase::Pending | PodPhase::Running) | None => {}
    }
    if status.start_time.is_none() {
        return Some(format!(
            "it waits{}",
            suffix(": ", status.message.as_deref())
        ));
    }
    let unmet = |kind: ConditionType| {
        kind.find_in(status)
            .filter(|condition| !ConditionStatus::is_true(&condition.status))
    };
    let not_ready = unmet(ConditionType::Ready)?;
    if unmet(ConditionType::PodReadyToStartContainers).is_some() {
        let sandbox_failures = [
            EventReason::FailedCreatePodSandBox,
            EventReason::FailedPrepareDynamicResources,
            EventReason::NetworkNotReady,
        ];
        let cause = pending_volume
            .or(pending_claim)
            .or(last_message(&sandbox_failures));
        return Some(cause.unwrap_or_else(|| "its sandbox is being created".to_owned()));
    }
    let container_cause = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
        .flatten()
        .filter(|container| !container.ready)
        .find_map(|container| diagnose_container(pod, container, history));
    let cause = container_cause
        .or(pending_volume)
        .or(not_ready.message.clone());
    Some(cause.unwrap_or_default())
}

fn failure_cause(status: &PodStatus) -> Option<String> {
    let failed_container = |container: &ContainerStatus| {
        let exit = terminated(container).filter(|exit| exit.exit_code != 0)?;
        Some(format!(
            "container {} {}",
            container.name,
            describe_exit(exit)
        ))
    };
    status
        .message
        .clone()
        .or_else(|| container_statuses(status).find_map(failed_container))
}

/// Returns `None` for a container that only waits for the containers before it.
fn diagnose_container(pod: &Pod, status: &ContainerStatus, history: &[PodEvent]) -> Option<String> {
    let name = &status.name;
    let state = status.state.as_ref()?;
    let mut newest_first = history
        .iter()
        .rev()
        .filter(|entry| entry.container.as_ref() == Some(name));
    let last_exit = status
        .last_state
        .as_ref()
        .and_then(|state| state.terminated.as_ref());
    let cause = if let Some(last_exit) = last_exit
        && WaitingReason::of(status) == Some(WaitingReason::CrashLoopBackOff)
    {
        let kill_reasons = [EventReason::Unhealthy, EventReason::FailedPostStartHook];
        let kill = newest_first.find(|entry| has_reason(entry, &kill_reasons));
        let earlier = suffix("; earlier: ", kill.map(|entry| &*entry.message));
        format!("{}, and is backing off{earlier}", describe_exit(last_exit))
    } else if let Some(waiting) = &state.waiting {
        match &waiting.message {
            Some(message) => format!("cannot start: {message}"),
            None => describe_start(newest_first.next()?),
        }
    } else if state.running.is_some() {
        let mut since_start =
            newest_first.take_while(|entry| !has_reason(entry, &[EventReason::Started]));
        match since_start.find(|entry| has_reason(entry, &[EventReason::Unhealthy])) {
            Some(failure) => format!("is not ready: {}", failure.message),
            None if is_init_container(pod, name) => {
                "is an init container that has not finished".to_owned()
            }
            None => "has not passed its probes yet".to_owned(),
        }
    } else {
        describe_exit(terminated(status)?)
    };
    Some(format!("container {name} {cause}"))
}

/// The container's state in one word, as `kubectl get pods` shows it.
pub(super) fn container_state(status: &ContainerStatus) -> String {
    let waiting = status
        .state
        .as_ref()
        .and_then(|state| state.waiting.as_ref()?.reason.clone());
    waiting
        .or(terminated(status).and_then(|exit| exit.reason.clone()))
        .unwrap_or_else(|| "Running".to_owned())
}

fn has_reason(entry: &PodEvent, reasons: &[EventReason]) -> bool {
    EventReason::parse(&entry.reason).is_some_and(|reason| reasons.contains(&reason))
}

/// False for a sidecar.
fn is_init_container(pod: &Pod, name: &str) -> bool {
    let mut inits = pod.init_containers().iter();
    inits.any(|init| init.name == name && init.restart_policy.is_none())
}

fn terminated(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

fn describe_start(last_step: &PodEvent) -> String {
    if has_reason(last_step, &[EventReason::Started]) {
        "is in its postStart hook".to_owned()
    } else {
        format!("is starting: {}", last_step.message)
    }
}

fn describe_exit(exit: &ContainerStateTerminated) -> String {
    match exit.reason.as_deref().and_then(TerminatedReason::parse) {
        Some(TerminatedReason::OOMKilled) => {
            "was killed for going over its memory limit".to_owned()
        }
        _ => format!(
            "exited with code {}{}",
            exit.exit_code,
            suffix(": ", exit.message.as_deref())
        ),
    }
}

/// Returns the separator and the text, or nothing if there is no text.
fn suffix(separator: &str, text: Option<&str>) -> String {
    text.map(|text| format!("{separator}{}", text.trim()))
        .unwrap_or_default()
}
