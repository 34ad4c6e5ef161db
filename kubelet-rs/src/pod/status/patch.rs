//! The strategic merge patch that brings the API server's copy of a status in line with ours.

use k8s_openapi::api::core::v1::{PodCondition, PodStatus};
use serde_json::{Map, Value, json};

/// None if the copy is up to date. The UID keeps the patch off a later pod of the same name.
pub(in crate::pod) fn patch(uid: &str, published: &PodStatus, wanted: &PodStatus) -> Option<Value> {
    let mut changes = Map::new();
    macro_rules! compare {
        ($($field:ident as $name:literal),*) => {$(
            if published.$field != wanted.$field {
                changes.insert($name.to_owned(), json!(wanted.$field));
            }
        )*};
    }
    compare!(
        phase as "phase", reason as "reason", message as "message", start_time as "startTime",
        observed_generation as "observedGeneration", host_ip as "hostIP", host_ips as "hostIPs", pod_ip as "podIP",
        pod_ips as "podIPs", container_statuses as "containerStatuses",
        init_container_statuses as "initContainerStatuses", ephemeral_container_statuses as "ephemeralContainerStatuses"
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
    let published_conditions = published.conditions.as_deref().unwrap_or_default();
    let changed = wanted
        .conditions
        .iter()
        .flatten()
        .filter(|condition| !published_conditions.contains(condition));
    let lapsed = published_conditions
        .iter()
        .filter(|condition| has_lapsed(condition, wanted));
    let lapsed = lapsed.map(|condition| json!({"type": condition.type_, "$patch": "delete"}));
    let conditions: Vec<_> = changed.map(with_explicit_nulls).chain(lapsed).collect();
    if !conditions.is_empty() {
        changes.insert("conditions".to_owned(), conditions.into());
        changes.insert(
            "$setElementOrder/conditions".to_owned(),
            order(published_conditions, wanted),
        );
    }
    (!changes.is_empty()).then(|| json!({"metadata": {"uid": uid}, "status": changes}))
}

/// The conditions of a resize are there only while they hold.
fn has_lapsed(published: &PodCondition, wanted: &PodStatus) -> bool {
    published.type_.starts_with("PodResize")
        && wanted
            .conditions
            .iter()
            .flatten()
            .all(|own| own.type_ != published.type_)
}

fn with_explicit_nulls(condition: &PodCondition) -> Value {
    let mut fields =
        json!({"reason": null, "message": null, "lastProbeTime": null, "observedGeneration": null});
    component::document::merge(&mut fields, json!(condition));
    fields
}

/// Others' conditions first, then ours, as upstream lists them.
fn order(published: &[PodCondition], wanted: &PodStatus) -> Value {
    let ours = wanted.conditions.as_deref().unwrap_or_default();
    let others = published
        .iter()
        .filter(|condition| ours.iter().all(|own| own.type_ != condition.type_));
    others
        .filter(|condition| !has_lapsed(condition, wanted))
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
        let wanted = json!({"phase": "Pending", "podIPs": [{"ip": "10.0.0.2"}], "conditions": [{"type": "Ready", "status": "True"}]});
        let wanted = from_value(wanted).unwrap();
        let status = patch("uid", &published, &wanted).unwrap()["status"].take();
        assert_eq!(
            status["podIPs"],
            json!([{"ip": "10.0.0.2"}, {"$patch": "replace"}])
        );
        assert_eq!(status["conditions"].as_array().unwrap().len(), 1);
        assert_eq!(status["conditions"][0].get("reason"), Some(&Value::Null));
        assert!(status.get("phase").is_none() && status.get("nominatedNodeName").is_none());
        assert_eq!(patch("uid", &wanted, &wanted), None);
    }
}
