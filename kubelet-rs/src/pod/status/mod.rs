//! Computes a pod's status from its state, like upstream's `generateAPIPodStatus`.

mod conditions;
mod containers;
mod normalize;
mod patch;
mod phase;

use std::net::IpAddr;

use component::features::{Features, Gate};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, PodIP, PodStatus};

use self::normalize::{unless_empty, whole_seconds};
pub(super) use self::patch::patch;
use self::phase::{last_phase_is_terminal, phase, reason_and_message};
use super::state::{PodState, TerminationCause};
use crate::node::NodeState;
use crate::spec::pod_fields::RestartPolicy;
use crate::spec::{PodExt, resize, resources};

pub(super) fn status(
    state: &PodState,
    node: &NodeState,
    features: Features,
    now: Timestamp,
) -> PodStatus {
    let phase = phase(state);
    let (reason, message) = reason_and_message(state);
    let published = state.pod().pod_status();
    let mut status = PodStatus {
        phase: Some(phase.to_string()),
        reason,
        message,
        qos_class: Some(format!("{:?}", resources::qos_class(state.pod()))),
        start_time: Some(whole_seconds(state.start_time())),
        observed_generation: state.pod().metadata.generation,
        // The scheduler owns this field.
        nominated_node_name: None,
        // The control plane owns these two, and no patch has them. They name the claims of the pod's containers.
        resource_claim_statuses: published.resource_claim_statuses.clone(),
        extended_resource_claim_status: published.extended_resource_claim_status.clone(),
        // Admission refuses a pod that has this.
        node_allocatable_resource_claim_statuses: None,
        // This is behind an alpha feature gate.
        volume_health: None,
        // The resize conditions have replaced this field.
        resize: None,
        // The rest is filled in below.
        allocated_resources: None,
        resources: None,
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
        add_pod_ips(&mut status, state, &node.ips);
        add_host_ips(&mut status, state, &node.ips);
        containers::add(&mut status, state, &node.runtime, now);
        conditions::add(&mut status, state, phase, features.release, now);
        if features.enabled(Gate::InPlacePodLevelResourcesVerticalScaling) {
            add_resources(&mut status, state);
        }
    }
    status
}

/// A pod that the previous kubelet rejected has a terminal phase and no container statuses.
fn was_rejected(state: &PodState) -> bool {
    matches!(
        state.termination_cause(),
        Some(TerminationCause::Rejected(_))
    ) || (last_phase_is_terminal(state) && state.last_status().container_statuses.is_none())
}

/// The scheduler counts the largest of these two and the spec.
fn add_resources(status: &mut PodStatus, state: &PodState) {
    let resize = state.resize();
    let actuated = (!resize.is_empty()).then(|| resize.actuated_pod(state.pod(), &[]));
    let actuated = actuated.as_ref().unwrap_or(state.pod());
    // Admission no longer checks a terminated pod, so its spec may ask for resources that were never allocated.
    let allocated = if state.is_active() {
        state.pod()
    } else {
        actuated
    };
    status.allocated_resources = resize::allocated_resources_status(allocated);
    status.resources = Some(resize::resources_status(actuated));
}

fn add_pod_ips(status: &mut PodStatus, state: &PodState, node_ips: &[IpAddr]) {
    let uses_host_network = state.pod().uses_host_network();
    let candidates = if uses_host_network {
        node_ips
    } else {
        state
            .ready_sandbox()
            .map_or(&[][..], |sandbox| &sandbox.ips)
    };
    // One IP of each family, with the node's primary family first.
    let primary_is_ipv6 = node_ips.first().is_some_and(IpAddr::is_ipv6);
    let ips = [primary_is_ipv6, !primary_is_ipv6]
        .into_iter()
        .filter_map(|ipv6| candidates.iter().find(|ip| ip.is_ipv6() == ipv6));
    // A pod that will get a new sandbox must not keep showing its old IP, which another pod may have by now.
    let gets_no_new_sandbox = !state.is_active()
        || last_phase_is_terminal(state)
        || (state.restart_policy() == RestartPolicy::Never && state.any_container_has_run());
    status.pod_ips = unless_empty(ips.map(|ip| PodIP { ip: ip.to_string() }));
    if status.pod_ips.is_none() && (gets_no_new_sandbox || uses_host_network) {
        status.pod_ips = state.last_status().pod_ips.clone();
    }
    let primary = status.pod_ips.iter().flatten().next();
    status.pod_ip = primary.map(|primary| primary.ip.clone());
}

fn add_host_ips(status: &mut PodStatus, state: &PodState, node_ips: &[IpAddr]) {
    status.host_ips = unless_empty(node_ips.iter().map(|ip| HostIP { ip: ip.to_string() }))
        .or_else(|| state.last_status().host_ips.clone());
    let primary = status.host_ips.iter().flatten().next();
    status.host_ip = primary.map(|primary| primary.ip.clone());
}
