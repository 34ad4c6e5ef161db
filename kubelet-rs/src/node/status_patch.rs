//! Compares the desired node status with the Node in the API, and builds the patch.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeCondition, NodeStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::machine::architecture;
use crate::quantity::ResourceList;
use crate::spec::resources;

const HUGE_PAGES_PREFIX: &str = "hugepages-";

/// Sets the heartbeat time of each condition, and its transition time unless its status is unchanged.
pub(super) fn with_condition_times(
    mut status: NodeStatus,
    published: Option<&Node>,
    now: Timestamp,
) -> NodeStatus {
    for condition in status.conditions.iter_mut().flatten() {
        let unchanged = published.and_then(|node| matching_condition(node, condition));
        let since = unchanged.and_then(|old| old.last_transition_time.clone());
        condition.last_transition_time = since.or(Some(Time(now)));
        condition.last_heartbeat_time = Some(Time(now));
    }
    status
}

/// Whether the Node lacks one of the desired conditions, or has it with another status.
pub(super) fn conditions_differ(desired: &NodeStatus, node: &Node) -> bool {
    let mut conditions = desired.conditions.iter().flatten();
    conditions.any(|condition| matching_condition(node, condition).is_none())
}

/// The Node's condition with the same type and status.
fn matching_condition<'a>(node: &'a Node, desired: &NodeCondition) -> Option<&'a NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|old| old.type_ == desired.type_ && old.status == desired.status)
}

/// Whether the Node differs in the resources, addresses, volumes, features or labels that the kubelet owns.
pub(super) fn has_drifted(desired: &NodeStatus, node: &Node) -> bool {
    let published = node.status.clone().unwrap_or_default();
    let has_all = |desired: &Option<ResourceList>, published: &Option<ResourceList>| {
        let published = resources::amounts(published.as_ref());
        resources::amounts(desired.as_ref())
            .iter()
            .all(|(name, amount)| published.get(name) == Some(amount))
    };
    let resources_differ = !has_all(&desired.capacity, &published.capacity)
        || !has_all(&desired.allocatable, &published.allocatable)
        // Upstream removes a size of huge pages only at its start, so that waits for the next report.
        || removed_resources(desired, node).any(|name| !name.starts_with(HUGE_PAGES_PREFIX));
    let addresses_differ = desired.addresses.is_some() && desired.addresses != published.addresses;
    let volumes_differ = desired
        .volumes_in_use
        .iter()
        .flatten()
        .ne(published.volumes_in_use.iter().flatten());
    let labels_differ = platform_labels()
        .iter()
        .any(|(key, value)| node.labels().get(*key).map(String::as_str) != Some(value));
    // An API server that lacks the field drops it, so only a wrong list counts.
    let features_differ = published.declared_features.is_some()
        && published.declared_features != desired.declared_features;
    features_differ || resources_differ || addresses_differ || volumes_differ || labels_differ
}

/// The extended resources and huge page sizes that are allocatable on the Node but no longer exist.
fn removed_resources<'a>(
    desired: &'a NodeStatus,
    node: &'a Node,
) -> impl Iterator<Item = &'a String> {
    let published = node
        .status
        .iter()
        .flat_map(|status| status.allocatable.iter().flatten());
    let is_desired = |name: &String| {
        desired
            .allocatable
            .as_ref()
            .is_some_and(|all| all.contains_key(name))
    };
    published.map(|(name, _)| name).filter(move |name| {
        (name.contains('/') || name.starts_with(HUGE_PAGES_PREFIX)) && !is_desired(name)
    })
}

/// Many pods select on these labels, so like upstream we restore them when they are changed.
fn platform_labels() -> BTreeMap<&'static str, &'static str> {
    [
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", architecture()),
    ]
    .into()
}

/// A strategic merge patch, which keeps the conditions and resources that other components have added.
pub(super) fn patch(desired: &NodeStatus, node: &Node) -> Value {
    // A field that the patch leaves out would stay as another kubelet last wrote it.
    let mut status = json!({
        "declaredFeatures": null,
        "nodeInfo": {"runningInUserNamespace": null, "swap": null},
    });
    component::document::merge(&mut status, json!(desired));
    if let Some(Value::Array(addresses)) = status.get_mut("addresses") {
        addresses.push(json!({"$patch": "replace"}));
    }
    for resource in removed_resources(desired, node) {
        status["allocatable"][resource] = Value::Null;
        if resource.starts_with(HUGE_PAGES_PREFIX) {
            status["capacity"][resource] = Value::Null;
        }
    }
    json!({"metadata": {"labels": platform_labels()}, "status": status})
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn an_unknown_size_of_huge_pages_is_removed_but_calls_for_no_report() {
        for (resource, is_drift) in [("hugepages-3Mi", false), ("example.com/widget", true)] {
            let node = json!({"metadata": {"labels": platform_labels()}, "status": {"allocatable": {resource: "1"}}});
            let (desired, node) = (NodeStatus::default(), from_value(node).unwrap());
            assert_eq!(has_drifted(&desired, &node), is_drift);
            assert_eq!(
                patch(&desired, &node)["status"]["allocatable"],
                json!({resource: null})
            );
        }
    }

    #[test]
    fn what_another_kubelet_has_declared_is_replaced_or_removed() {
        let node: Node = from_value(json!({"status": {"declaredFeatures": ["A", "B"]}})).unwrap();
        for declared in [json!(["A"]), Value::Null] {
            let desired =
                from_value(json!({"declaredFeatures": declared, "nodeInfo": {}})).unwrap();
            let status = patch(&desired, &node)["status"].take();
            assert_eq!(status.get("declaredFeatures"), Some(&declared));
            assert_eq!(
                status["nodeInfo"].get("runningInUserNamespace"),
                Some(&Value::Null)
            );
        }
    }
}
