//! Why a pod is not ready, in a sentence.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use crate::events::Entry;
use crate::registry::Snapshot;
use crate::spec::{PodExt, container_statuses};

/// None if it is ready, or has succeeded. `volume` says which volume is not mounted yet.
pub(super) fn trouble(
    snapshot: &Snapshot,
    journal: &[Entry],
    volume: Option<String>,
) -> Option<String> {
    let pod = &*snapshot.pod;
    let status = pod.pod_status();
    let lacking = |kind: &str| {
        status
            .conditions
            .iter()
            .flatten()
            .find(|one| one.type_ == kind && one.status != "True")
    };
    let last = |reasons: &[&str]| {
        journal
            .iter()
            .rfind(|entry| reasons.contains(&&*entry.reason))
            .map(|entry| entry.message.clone())
    };
    if pod.metadata.deletion_timestamp.is_some() || snapshot.is_removed {
        let step = last(&[
            "Killing",
            "FailedKillPod",
            "FailedPreStopHook",
            "FailedUnmount",
        ]);
        return Some(format!(
            "it is being deleted{}",
            after(": ", step.as_deref())
        ));
    } else if pod.has_finished() {
        let failed = container_statuses(status)
            .find_map(|own| Some((own, ended(own).filter(|end| end.exit_code != 0)?)));
        let cause = status
            .message
            .clone()
            .or(failed.map(|(own, end)| format!("container {} {}", own.name, exit(end))));
        return (status.phase.as_deref() == Some("Failed"))
            .then(|| format!("it has failed{}", after(": ", cause.as_deref())));
    } else if status.start_time.is_none() {
        return Some(format!(
            "it waits{}",
            after(": ", status.message.as_deref())
        ));
    }
    let not_ready = lacking("Ready")?;
    if lacking("PodReadyToStartContainers").is_some() {
        let cause = volume.or(last(&["FailedCreatePodSandBox", "NetworkNotReady"]));
        return Some(cause.unwrap_or_else(|| "its sandbox is being created".to_owned()));
    }
    let lists = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses);
    let causes: Vec<_> = lists
        .flatten()
        .filter(|own| !own.ready)
        .map(|own| of_container(pod, own, journal))
        .collect();
    // Containers that only wait for their turn say nothing of the cause.
    let cause = causes.into_iter().flatten().next().or(volume);
    Some(cause.or(not_ready.message.clone()).unwrap_or_default())
}

fn of_container(pod: &Pod, status: &ContainerStatus, journal: &[Entry]) -> Option<String> {
    let (name, state) = (&status.name, status.state.as_ref()?);
    let own = journal
        .iter()
        .filter(|entry| entry.container.as_ref() == Some(name));
    let last_exit = status
        .last_state
        .as_ref()
        .and_then(|state| state.terminated.as_ref());
    let cause = match (
        state
            .waiting
            .as_ref()
            .map(|waiting| (waiting.reason.as_deref(), &waiting.message)),
        last_exit,
    ) {
        (Some((Some("CrashLoopBackOff"), _)), Some(end)) => {
            let killer = own
                .clone()
                .rfind(|entry| ["Unhealthy", "FailedPostStartHook"].contains(&&*entry.reason));
            format!(
                "{}, and is backing off{}",
                exit(end),
                after("; earlier: ", killer.map(|entry| &*entry.message))
            )
        }
        (Some((_, Some(message))), _) => format!("cannot start: {message}"),
        (Some(_), _) => match own.clone().next_back()? {
            step if step.reason == "Started" => "is in its postStart hook".to_owned(),
            step => format!("is starting: {}", step.message),
        },
        (None, _) if state.running.is_some() => {
            let this_run = own.rev().take_while(|entry| entry.reason != "Started");
            match this_run
                .into_iter()
                .find(|entry| entry.reason == "Unhealthy")
            {
                Some(failure) => format!("is not ready: {}", failure.message),
                None if pod
                    .init_containers()
                    .iter()
                    .any(|init| init.name == *name && init.restart_policy.is_none()) =>
                {
                    "is an init container that has not finished".to_owned()
                }
                None => "has not passed its probes yet".to_owned(),
            }
        }
        (None, _) => exit(ended(status)?),
    };
    Some(format!("container {name} {cause}"))
}

pub(super) fn container_state(status: &ContainerStatus) -> String {
    let waiting = status
        .state
        .as_ref()
        .and_then(|state| state.waiting.as_ref()?.reason.clone());
    waiting
        .or(ended(status).and_then(|end| end.reason.clone()))
        .unwrap_or_else(|| "Running".to_owned())
}

fn ended(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

fn exit(end: &ContainerStateTerminated) -> String {
    match end.reason.as_deref() {
        Some("OOMKilled") => "was killed for going over its memory limit".to_owned(),
        _ => format!(
            "exited with code {}{}",
            end.exit_code,
            after(": ", end.message.as_deref())
        ),
    }
}

fn after(joint: &str, text: Option<&str>) -> String {
    text.map(|text| format!("{joint}{}", text.trim()))
        .unwrap_or_default()
}
