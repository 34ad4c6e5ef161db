//! A pod's status, as a function of its state.

mod conditions;
mod containers;
mod patch;

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, PodIP, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub(super) use self::patch::patch;
use super::state::{Cause, PodState, Policy, Role};
use crate::node::Facts;
use crate::spec::{PodExt, demand};

pub(super) fn status(state: &PodState, node: &Facts, now: Timestamp) -> PodStatus {
    let phase = phase(state);
    let (reason, message) = explanation(state);
    let mut status = PodStatus {
        phase: Some(phase.to_owned()),
        reason,
        message,
        qos_class: Some(format!("{:?}", demand::qos(&state.pod))),
        start_time: Some(whole_seconds(state.accepted_at)),
        observed_generation: state.pod.metadata.generation,
        // The scheduler's, and those of resource claims, which are refused.
        nominated_node_name: None,
        resource_claim_statuses: None,
        extended_resource_claim_status: None,
        // Replaced by conditions.
        resize: None,
        conditions: None,
        container_statuses: None,
        init_container_statuses: None,
        ephemeral_container_statuses: None,
        host_ip: None,
        host_ips: None,
        pod_ip: None,
        pod_ips: None,
    };
    if !was_rejected(state) {
        add_addresses(&mut status, state, &node.ips);
        containers::add(&mut status, state, &node.runtime, now);
        conditions::add(&mut status, state, now);
    }
    status
}

fn was_rejected(state: &PodState) -> bool {
    matches!(cause(state), Some(Cause::Rejected(_)))
        || (has_ended_before(state) && state.status.container_statuses.is_none())
}

fn cause(state: &PodState) -> Option<&Cause> {
    state.ending.as_ref().map(|ending| &ending.cause)
}

fn has_ended_before(state: &PodState) -> bool {
    matches!(state.status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

fn phase(state: &PodState) -> &'static str {
    // Another controller may have declared the pod ended, and that cannot be taken back either.
    let published = if state.pod.has_finished() {
        state.pod.pod_status()
    } else {
        &state.status
    };
    let mut regular = state.in_role(Role::Regular);
    match (published.phase.as_deref(), cause(state)) {
        (Some("Succeeded"), _) => "Succeeded",
        (Some("Failed"), _) => "Failed",
        (_, Some(Cause::Over))
            if state.stopped
                && state
                    .in_role(Role::Regular)
                    .all(|slot| slot.has_succeeded()) =>
        {
            "Succeeded"
        }
        _ if state.stopped => "Failed",
        (Some("Running"), _) => "Running",
        _ if regular.all(|slot| {
            slot.previous.is_some() || (slot.latest.is_some() && !slot.is_in_hook())
        }) =>
        {
            "Running"
        }
        _ => "Pending",
    }
}

fn explanation(state: &PodState) -> (Option<String>, Option<String>) {
    match cause(state) {
        _ if has_ended_before(state) => (state.status.reason.clone(), state.status.message.clone()),
        Some(Cause::Rejected(rejection)) => (
            Some(rejection.reason.clone()),
            Some(format!("Pod was rejected: {}", rejection.message)),
        ),
        Some(Cause::Failed(failure)) if state.stopped => (
            Some(failure.reason.to_owned()),
            Some(failure.message.clone()),
        ),
        _ => (None, None),
    }
}

fn add_addresses(status: &mut PodStatus, state: &PodState, node_ips: &[IpAddr]) {
    let own = if state.pod.uses_host_network() {
        node_ips
    } else {
        state.sandbox().map_or(&[][..], |sandbox| &sandbox.ips)
    };
    // One of each family, the node's own first.
    let first_is_ipv6 = node_ips.first().is_some_and(IpAddr::is_ipv6);
    let own = [first_is_ipv6, !first_is_ipv6]
        .into_iter()
        .filter_map(|ipv6| own.iter().find(|ip| ip.is_ipv6() == ipv6));
    // A pod that will get a new sandbox must not claim an address that another pod may have by now.
    let gets_no_other =
        state.policy() == Policy::Never && state.slots.iter().any(|slot| slot.latest.is_some());
    let is_over = state.ending.is_some() || has_ended_before(state) || gets_no_other;
    let last_known = || {
        state
            .status
            .pod_ips
            .clone()
            .filter(|_| is_over || state.pod.uses_host_network())
    };
    status.pod_ips = unless_empty(own.map(|ip| PodIP { ip: ip.to_string() })).or_else(last_known);
    status.pod_ip = status
        .pod_ips
        .iter()
        .flatten()
        .next()
        .map(|first| first.ip.clone());
    status.host_ips = unless_empty(node_ips.iter().map(|ip| HostIP { ip: ip.to_string() }))
        .or_else(|| state.status.host_ips.clone());
    status.host_ip = status
        .host_ips
        .iter()
        .flatten()
        .next()
        .map(|first| first.ip.clone());
}

/// The API server drops empty lists and parts of a second. A status that had them would never match its copy.
fn unless_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Box<[_]>>().into_vec()).filter(|items| !items.is_empty())
}

fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
