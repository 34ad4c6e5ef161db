//! The Node's status, as a function of what is known.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerImage, DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints,
    NodeFeatures, NodeRuntimeHandler, NodeRuntimeHandlerFeatures, NodeStatus, NodeSystemInfo,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Facts;
use crate::config::Config;
use crate::devices::Ledger;
use crate::quantity::ResourceList;
use crate::spec::demand;

use crate::machine::{Machine, Pressure, Strain, architecture, quantities};
use crate::runtime::cri;

const MOST_NAMES_PER_IMAGE: usize = 5;

pub(super) struct Known<'a> {
    pub(super) config: &'a Config,
    pub(super) machine: &'a Machine,
    pub(super) facts: &'a Facts,
    pub(super) strain: Strain,
    pub(super) stalled_tasks: &'a [&'static str],
    pub(super) devices: &'a Ledger,
    pub(super) images: &'a [cri::Image],
    pub(super) volumes_in_use: &'a BTreeSet<String>,
    pub(super) published: Option<&'a Node>,
}

/// Its conditions have no times yet, so that it compares equal until something has really changed.
pub(super) fn status(known: &Known<'_>) -> NodeStatus {
    let Known {
        config,
        machine,
        facts,
        ..
    } = known;
    let published = known.published.and_then(|node| node.status.as_ref());
    // Others add extended resources to the capacity, and all of those can be allocated.
    let extended = published
        .and_then(|status| status.capacity.clone())
        .into_iter()
        .flatten()
        .filter(|(name, _)| name.contains('/'));
    let (mut capacity, mut allocatable) = (machine.capacity.clone(), machine.allocatable.clone());
    for (resource, count) in known.devices.counts() {
        capacity.insert(resource.clone(), count.all as i64);
        allocatable.insert(resource.clone(), count.healthy as i64);
    }
    let runtime = &facts.runtime;
    let handlers = runtime.handlers.iter().map(|handler| NodeRuntimeHandler {
        name: Some(handler.name.clone()),
        features: handler.features.map(|features| NodeRuntimeHandlerFeatures {
            recursive_read_only_mounts: Some(features.recursive_read_only_mounts),
            user_namespaces: Some(features.user_namespaces),
        }),
    });
    let is_decided_by_others = published.is_some_and(|status| status.addresses.is_some())
        && (config.external_cloud_provider || facts.ips.is_empty());
    NodeStatus {
        addresses: (!is_decided_by_others).then(|| addresses(config, facts)),
        allocatable: Some(extended.chain(quantities(&allocatable)).collect()),
        capacity: Some(quantities(&capacity)),
        conditions: Some(conditions(known)),
        daemon_endpoints: Some(NodeDaemonEndpoints {
            kubelet_endpoint: Some(DaemonEndpoint {
                port: config.port.into(),
            }),
        }),
        features: Some(NodeFeatures {
            supplemental_groups_policy: Some(runtime.has_supplemental_groups_policy),
        }),
        images: Some(images(known.images, config.node_status_max_images)),
        node_info: Some(NodeSystemInfo {
            container_runtime_version: format!("{}://{}", runtime.name, runtime.version),
            ..machine.info.clone()
        }),
        runtime_handlers: Some(handlers.collect()),
        volumes_in_use: Some(known.volumes_in_use.iter().cloned().collect()),
        ..Default::default()
    }
}

pub(super) fn published_condition<'a>(
    node: Option<&'a Node>,
    like: &NodeCondition,
) -> Option<&'a NodeCondition> {
    node?
        .status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|old| old.type_ == like.type_ && old.status == like.status)
}

pub(super) fn with_times(
    mut status: NodeStatus,
    published: Option<&Node>,
    now: Timestamp,
) -> NodeStatus {
    for condition in status.conditions.iter_mut().flatten() {
        let since = published_condition(published, condition)
            .and_then(|old| old.last_transition_time.clone());
        condition.last_transition_time = since.or(Some(Time(now)));
        condition.last_heartbeat_time = Some(Time(now));
    }
    status
}

/// Whether someone else has changed what is ours to say.
pub(super) fn has_drifted(wanted: &NodeStatus, node: &Node) -> bool {
    let published = node.status.clone().unwrap_or_default();
    let has_all = |wanted: &Option<ResourceList>, published: &Option<ResourceList>| {
        let published = demand::amounts(published.as_ref());
        demand::amounts(wanted.as_ref())
            .iter()
            .all(|(name, amount)| published.get(name) == Some(amount))
    };
    !has_all(&wanted.capacity, &published.capacity)
        || !has_all(&wanted.allocatable, &published.allocatable)
        || lapsed_resources(wanted, node).next().is_some()
        || wanted
            .addresses
            .as_ref()
            .is_some_and(|own| Some(own) != published.addresses.as_ref())
        || wanted
            .volumes_in_use
            .iter()
            .flatten()
            .ne(published.volumes_in_use.iter().flatten())
        || platform_labels()
            .iter()
            .any(|(key, value)| node.labels().get(*key).map(String::as_str) != Some(value))
}

/// Extended resources that have been taken out of the capacity, and sizes of huge pages that the machine has lost.
fn lapsed_resources<'a>(
    wanted: &'a NodeStatus,
    node: &'a Node,
) -> impl Iterator<Item = &'a String> {
    let published = node
        .status
        .iter()
        .flat_map(|status| status.allocatable.iter().flatten());
    let is_wanted = |name: &String| {
        wanted
            .allocatable
            .as_ref()
            .is_some_and(|all| all.contains_key(name))
    };
    published.map(|(name, _)| name).filter(move |name| {
        (name.contains('/') || name.starts_with("hugepages-")) && !is_wanted(name)
    })
}

/// Most pods select on these, so upstream puts them back when they are changed.
fn platform_labels() -> BTreeMap<&'static str, &'static str> {
    [
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", architecture()),
    ]
    .into()
}

/// A strategic merge patch, which leaves the conditions and resources of others as they are.
pub(super) fn patch(wanted: &NodeStatus, node: &Node) -> Value {
    let mut status = json!(wanted);
    if let Some(Value::Array(addresses)) = status.get_mut("addresses") {
        addresses.push(json!({"$patch": "replace"}));
    }
    for resource in lapsed_resources(wanted, node) {
        status["allocatable"][resource] = Value::Null;
        if resource.starts_with("hugepages-") {
            status["capacity"][resource] = Value::Null;
        }
    }
    json!({"metadata": {"labels": platform_labels()}, "status": status})
}

fn addresses(config: &Config, facts: &Facts) -> Vec<NodeAddress> {
    // A cloud controller is left to find them, unless `--node-ip` says otherwise.
    let is_guess = config.external_cloud_provider && config.node_ips.is_empty();
    let internal = facts
        .ips
        .iter()
        .filter(|_| !is_guess)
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

fn conditions(known: &Known<'_>) -> Vec<NodeCondition> {
    let condition = |kind: &str, holds: bool, (reason, message): (&str, &str)| NodeCondition {
        type_: kind.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: Some(reason.to_owned()),
        message: Some(message.to_owned()),
        ..Default::default()
    };
    let either = |kind, holds, yes, no| condition(kind, holds, if holds { yes } else { no });
    let (Pressure { memory, disk, pids }, runtime) = (known.strain.pressure, &known.facts.runtime);
    let shutdown = known
        .strain
        .is_shutting_down
        .then(|| "node is shutting down".to_owned());
    let stall = (!known.stalled_tasks.is_empty()).then(|| {
        format!(
            "the kubelet has stalled in {}",
            known.stalled_tasks.join(" and ")
        )
    });
    let problems = [
        &runtime.problem,
        &runtime.network_problem,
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
                "KubeletHasInsufficientMemory",
                "kubelet has insufficient memory available",
            ),
            (
                "KubeletHasSufficientMemory",
                "kubelet has sufficient memory available",
            ),
        ),
        either(
            "DiskPressure",
            disk,
            ("KubeletHasDiskPressure", "kubelet has disk pressure"),
            ("KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
        ),
        either(
            "PIDPressure",
            pids,
            (
                "KubeletHasInsufficientPID",
                "kubelet has insufficient PID available",
            ),
            (
                "KubeletHasSufficientPID",
                "kubelet has sufficient PID available",
            ),
        ),
        either(
            "Ready",
            problems.is_empty(),
            ("KubeletReady", "kubelet is posting ready status"),
            ("KubeletNotReady", &problems),
        ),
    ]
}

/// The largest first. A negative `most` means all.
fn images(images: &[cri::Image], most: i32) -> Vec<ContainerImage> {
    let mut images: Vec<_> = images.iter().collect();
    images.sort_by_key(|image| (std::cmp::Reverse(image.size), &image.id));
    let listed = images
        .into_iter()
        .take(usize::try_from(most).unwrap_or(usize::MAX))
        .map(|image| {
            let sorted = |names: &[String]| names.iter().cloned().collect::<BTreeSet<_>>();
            let names = sorted(&image.repo_digests)
                .into_iter()
                .chain(sorted(&image.repo_tags))
                .take(MOST_NAMES_PER_IMAGE);
            ContainerImage {
                names: Some(names.collect()),
                size_bytes: image.size.try_into().ok(),
            }
        });
    listed.collect()
}
