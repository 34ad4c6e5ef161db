//! Computes the Node's status. It does no I/O.

use std::collections::BTreeSet;

use component::features::{Features, Gate};
use k8s_openapi::api::core::v1::{
    ContainerImage, DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints,
    NodeFeatures, NodeRuntimeHandler, NodeRuntimeHandlerFeatures, NodeStatus, NodeSystemInfo,
};

use super::state::NodeState;
use crate::config::Config;
use crate::devices::DeviceState;
use crate::machine::{Machine, NodeConditions, NodePressure};
use crate::runtime::cri;
use crate::spec::api_values::{ConditionStatus, NodeConditionReason};
use crate::spec::resources::to_resource_list;

const MAX_NAMES_PER_IMAGE: usize = 5;

/// The scheduler and the API server go by this list, and not by the node's version. It is sorted.
const DECLARED_FEATURES: [Gate; 4] = [
    Gate::ExtendWebSocketsToKubelet,
    Gate::InPlacePodLevelResourcesVerticalScaling,
    Gate::InPlacePodVerticalScalingInitContainers,
    Gate::RestartAllContainersOnContainerExits,
];

pub(crate) const READY_CONDITION: &str = "Ready";

pub(super) struct StatusInputs<'a> {
    pub(super) config: &'a Config,
    pub(super) machine: &'a Machine,
    pub(super) node_state: &'a NodeState,
    pub(super) node_conditions: NodeConditions,
    pub(super) stalled_tasks: &'a [&'static str],
    pub(super) devices: &'a DeviceState,
    pub(super) images: &'a [cri::Image],
    pub(super) volumes_in_use: &'a BTreeSet<String>,
    /// The Node as the API server has it.
    pub(super) published: Option<&'a Node>,
}

/// The conditions have no timestamps, so that two results are equal unless something has changed.
pub(super) fn status(inputs: &StatusInputs<'_>) -> NodeStatus {
    let StatusInputs {
        config,
        machine,
        node_state,
        ..
    } = inputs;
    let published = inputs.published.and_then(|node| node.status.as_ref());
    // Extended resources that others have added to the capacity are fully allocatable.
    let extended = published
        .and_then(|status| status.capacity.clone())
        .into_iter()
        .flatten()
        .filter(|(name, _)| name.contains('/'));
    let mut capacity = machine.capacity.clone();
    let mut allocatable = machine.allocatable.clone();
    for (resource, count) in inputs.devices.device_counts() {
        capacity.insert(resource.clone(), count.capacity as i64);
        allocatable.insert(resource.clone(), count.allocatable as i64);
    }
    let runtime = &node_state.runtime;
    let handlers = runtime.handlers.iter().map(|handler| NodeRuntimeHandler {
        name: Some(handler.name.clone()),
        features: handler.features.map(|features| NodeRuntimeHandlerFeatures {
            recursive_read_only_mounts: Some(features.recursive_read_only_mounts),
            user_namespaces: Some(features.user_namespaces),
        }),
    });
    let keeps_published_addresses = published.is_some_and(|status| status.addresses.is_some())
        && (config.external_cloud_provider || node_state.ips.is_empty());
    NodeStatus {
        addresses: (!keeps_published_addresses).then(|| addresses(config, node_state)),
        allocatable: Some(extended.chain(to_resource_list(&allocatable)).collect()),
        capacity: Some(to_resource_list(&capacity)),
        conditions: Some(conditions(inputs)),
        daemon_endpoints: Some(NodeDaemonEndpoints {
            kubelet_endpoint: Some(DaemonEndpoint {
                port: config.port.into(),
            }),
        }),
        declared_features: declared_features(config.features),
        features: Some(NodeFeatures {
            supplemental_groups_policy: Some(runtime.has_supplemental_groups_policy),
        }),
        images: Some(images(inputs.images, config.node_status_max_images)),
        node_info: Some(NodeSystemInfo {
            container_runtime_version: format!("{}://{}", runtime.name, runtime.version),
            ..machine.system_info.clone()
        }),
        runtime_handlers: Some(handlers.collect()),
        volumes_in_use: Some(inputs.volumes_in_use.iter().cloned().collect()),
        // The attach-detach controller owns this field.
        volumes_attached: None,
        // No release sets these any more.
        config: None,
        phase: None,
    }
}

fn declared_features(features: Features) -> Option<Vec<String>> {
    // Admission would refuse every pod with such a rule.
    let features = if features.is_turned_off(Gate::ContainerRestartRules) {
        features.with(Gate::RestartAllContainersOnContainerExits, false)
    } else {
        features
    };
    let enabled = DECLARED_FEATURES
        .iter()
        .filter(|gate| features.enabled(**gate));
    let names: Vec<_> = enabled.map(Gate::to_string).collect();
    (features.enabled(Gate::NodeDeclaredFeatures) && !names.is_empty()).then_some(names)
}

fn addresses(config: &Config, node_state: &NodeState) -> Vec<NodeAddress> {
    // With an external cloud provider, its controller sets the IP addresses unless `--node-ip` gives them.
    let is_left_to_cloud = config.external_cloud_provider && config.node_ips.is_empty();
    let internal = node_state
        .ips
        .iter()
        .filter(|_| !is_left_to_cloud)
        .map(|ip| NodeAddress {
            type_: "InternalIP".to_owned(),
            address: ip.to_string(),
        });
    internal
        .chain([NodeAddress {
            type_: "Hostname".to_owned(),
            address: config.node_name.clone(),
        }])
        .collect()
}

fn conditions(inputs: &StatusInputs<'_>) -> Vec<NodeCondition> {
    let condition =
        |kind: &str, holds: bool, (reason, message): (NodeConditionReason, &str)| NodeCondition {
            type_: kind.to_owned(),
            status: ConditionStatus::from(holds).to_string(),
            reason: Some(reason.to_string()),
            message: Some(message.to_owned()),
            ..Default::default()
        };
    let either = |kind, holds, yes, no| condition(kind, holds, if holds { yes } else { no });
    let NodePressure { memory, disk, pid } = inputs.node_conditions.pressure;
    let runtime = &inputs.node_state.runtime;
    let shutdown = inputs
        .node_conditions
        .is_shutting_down
        .then(|| "node is shutting down".to_owned());
    let stall = (!inputs.stalled_tasks.is_empty()).then(|| {
        format!(
            "the kubelet has stalled in {}",
            inputs.stalled_tasks.join(" and ")
        )
    });
    let problems = [
        &runtime.runtime_error,
        &runtime.network_error,
        &stall,
        &shutdown,
    ]
    .into_iter()
    .flatten()
    .cloned()
    .collect::<Vec<_>>()
    .join(", ");
    vec![
        either(
            "MemoryPressure",
            memory,
            (
                NodeConditionReason::KubeletHasInsufficientMemory,
                "kubelet has insufficient memory available",
            ),
            (
                NodeConditionReason::KubeletHasSufficientMemory,
                "kubelet has sufficient memory available",
            ),
        ),
        either(
            "DiskPressure",
            disk,
            (
                NodeConditionReason::KubeletHasDiskPressure,
                "kubelet has disk pressure",
            ),
            (
                NodeConditionReason::KubeletHasNoDiskPressure,
                "kubelet has no disk pressure",
            ),
        ),
        either(
            "PIDPressure",
            pid,
            (
                NodeConditionReason::KubeletHasInsufficientPID,
                "kubelet has insufficient PID available",
            ),
            (
                NodeConditionReason::KubeletHasSufficientPID,
                "kubelet has sufficient PID available",
            ),
        ),
        either(
            READY_CONDITION,
            problems.is_empty(),
            (
                NodeConditionReason::KubeletReady,
                "kubelet is posting ready status",
            ),
            (NodeConditionReason::KubeletNotReady, &problems),
        ),
    ]
}

/// Sorted by size, largest first. A negative `max_images` means no limit.
fn images(images: &[cri::Image], max_images: i32) -> Vec<ContainerImage> {
    let mut images: Vec<_> = images.iter().collect();
    images.sort_by_key(|image| (std::cmp::Reverse(image.size), &image.id));
    let listed = images
        .into_iter()
        .take(usize::try_from(max_images).unwrap_or(usize::MAX))
        .map(|image| {
            let sorted = |names: &[String]| names.iter().cloned().collect::<BTreeSet<_>>();
            let names = sorted(&image.repo_digests)
                .into_iter()
                .chain(sorted(&image.repo_tags))
                .take(MAX_NAMES_PER_IMAGE);
            ContainerImage {
                names: Some(names.collect()),
                size_bytes: image.size.try_into().ok(),
            }
        });
    listed.collect()
}

#[cfg(test)]
mod tests {
    use component::features::Release;

    use super::*;

    #[test]
    fn features_are_declared_from_1_36_unless_they_are_turned_off() {
        assert_eq!(declared_features(Features::of(Release::V1_35)), None);
        let all = declared_features(Features::of(Release::V1_36)).unwrap();
        assert!(all.len() == 4 && all.is_sorted(), "{all:?}");
        let fewer = Features::of(Release::V1_37).with(Gate::ExtendWebSocketsToKubelet, false);
        assert_eq!(declared_features(fewer).unwrap(), all[1..]);
        let no_rules = Features::of(Release::V1_37).with(Gate::ContainerRestartRules, false);
        assert_eq!(declared_features(no_rules).unwrap(), all[..3]);
    }
}
