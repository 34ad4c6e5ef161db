//! Builds the strategic merge patch that turns the API server's copy of a status into ours.

use k8s_openapi::api::core::v1::{PodCondition, PodStatus, ResourceRequirements};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::ids::PodUid;
use crate::spec::api_values::ConditionType;
use crate::spec::resources::thousandths;

/// Returns `None` if the copy is up to date. The UID in the patch keeps it from applying to a later pod of the same
/// name.
pub(in crate::pod) fn patch(
    uid: &PodUid,
    published: &PodStatus,
    desired: &PodStatus,
) -> Option<Value> {
    let mut changes = Map::new();
    macro_rules! compare {
        ($($field:ident as $name:literal),*) => {$(
            if published.$field != desired.$field {
                changes.insert($name.to_owned(), json!(desired.$field));
            }
        )*};
    }
    compare!(
        phase as "phase", reason as "reason", message as "message", start_time as "startTime",
        observed_generation as "observedGeneration", host_ip as "hostIP", host_ips as "hostIPs", pod_ip as "podIP",
        pod_ips as "podIPs", container_statuses as "containerStatuses",
        init_container_statuses as "initContainerStatuses", ephemeral_container_statuses as "ephemeralContainerStatuses",
        resize as "resize", volume_health as "volumeHealth"
    );
    // The API server sets this when a pod is created, and refuses a change.
    if published.qos_class.is_none() {
        compare!(qos_class as "qosClass");
    }
    for merged_by_default in ["hostIPs", "podIPs"] {
        if let Some(Value::Array(addresses)) = changes.get_mut(merged_by_default) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    add_resources(&mut changes, published, desired);
    let published_conditions = published.conditions.as_deref().unwrap_or_default();
    let changed = desired
        .conditions
        .iter()
        .flatten()
        .filter(|condition| !published_conditions.contains(condition));
    let obsolete = published_conditions
        .iter()
        .filter(|condition| is_obsolete(condition, desired));
    let obsolete = obsolete.map(|condition| json!({"type": condition.type_, "$patch": "delete"}));
    let conditions: Vec<_> = changed.map(with_explicit_nulls).chain(obsolete).collect();
    if !conditions.is_empty() {
        changes.insert("conditions".to_owned(), conditions.into());
        changes.insert(
            "$setElementOrder/conditions".to_owned(),
            order(published_conditions, desired),
        );
    }
    (!changes.is_empty()).then(|| json!({"metadata": {"uid": uid}, "status": changes}))
}

/// These are compared as amounts, since the API server may spell a quantity another way.
fn add_resources(changes: &mut Map<String, Value>, published: &PodStatus, desired: &PodStatus) {
    let allocated = |status: &PodStatus| thousandths(status.allocated_resources.as_ref());
    if allocated(published) != allocated(desired) {
        let value = as_replacement(&published.allocated_resources, &desired.allocated_resources);
        changes.insert("allocatedResources".to_owned(), value);
    }
    let actuated = |status: &PodStatus| {
        let ResourceRequirements {
            requests, limits, ..
        } = status.resources.as_ref()?;
        Some([thousandths(requests.as_ref()), thousandths(limits.as_ref())])
    };
    if actuated(published) != actuated(desired) {
        let value = as_replacement(&published.resources, &desired.resources);
        changes.insert("resources".to_owned(), value);
    }
}

/// A map is merged by default, which would keep the keys that are gone. The API server drops a new map that has a directive.
fn as_replacement<T: Serialize>(published: &Option<T>, desired: &Option<T>) -> Value {
    let mut value = json!(desired);
    if let Value::Object(fields) = &mut value
        && published.is_some()
    {
        fields.insert("$patch".to_owned(), "replace".into());
    }
    value
}

/// A resize condition is deleted, and not set to false, when it no longer holds.
fn is_obsolete(published: &PodCondition, desired: &PodStatus) -> bool {
    ConditionType::parse(&published.type_).is_some_and(ConditionType::is_about_resize)
        && desired
            .conditions
            .iter()
            .flatten()
            .all(|own| own.type_ != published.type_)
}

/// A merge keeps the old value of a field that the patch leaves out, so absent fields are set to null.
fn with_explicit_nulls(condition: &PodCondition) -> Value {
    let mut fields =
        json!({"reason": null, "message": null, "lastProbeTime": null, "observedGeneration": null});
    component::document::merge(&mut fields, json!(condition));
    fields
}

/// Orders the conditions as upstream does: those of other owners first, then ours.
fn order(published: &[PodCondition], desired: &PodStatus) -> Value {
    let ours = desired.conditions.as_deref().unwrap_or_default();
    let others = published
        .iter()
        .filter(|condition| ours.iter().all(|own| own.type_ != condition.type_));
    others
        .filter(|condition| !is_obsolete(condition, desired))
        .chain(ours)
        .map(|condition| json!({"type": condition.type_}))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn only_differences_are_sent_and_other_owners_are_left_alone() {
        let published = from_value(json!({
            "phase": "Pending", "nominatedNodeName": "n", "podIPs": [{"ip": "10.0.0.1"}],
            "conditions": [{"type": "example.com/gate", "status": "True"}, {"type": "Ready", "status": "False", "reason": "X"}],
        }))
        .unwrap();
        let desired = json!({"phase": "Pending", "podIPs": [{"ip": "10.0.0.2"}], "conditions": [{"type": "Ready", "status": "True"}]});
        let desired = from_value(desired).unwrap();
        let status = patch(&"uid".into(), &published, &desired).unwrap()["status"].take();
        assert_eq!(
            status["podIPs"],
            json!([{"ip": "10.0.0.2"}, {"$patch": "replace"}])
        );
        assert_eq!(status["conditions"].as_array().unwrap().len(), 1);
        assert_eq!(status["conditions"][0].get("reason"), Some(&Value::Null));
        assert!(status.get("phase").is_none() && status.get("nominatedNodeName").is_none());
        assert_eq!(patch(&"uid".into(), &desired, &desired), None);
    }
}
