//! Whether a node matches a `NodeSelector`, as in a pod's or a PersistentVolume's required affinity.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement};

/// One term must hold in full. A term that asks nothing matches no node.
pub(crate) fn matches(
    selector: &NodeSelector,
    node_name: &str,
    labels: &BTreeMap<String, String>,
) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let of_labels = term
            .match_expressions
            .iter()
            .flatten()
            .map(|rule| holds(rule, labels.get(&rule.key).map(String::as_str)));
        let of_fields = term
            .match_fields
            .iter()
            .flatten()
            .map(|rule| holds(rule, (rule.key == "metadata.name").then_some(node_name)));
        of_labels
            .chain(of_fields)
            .reduce(|all, next| all && next)
            .unwrap_or(false)
    })
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    let order = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn node_matches(terms: Value) -> bool {
        matches(
            &from_value(json!({"nodeSelectorTerms": terms})).unwrap(),
            "a",
            &from_value(json!({"disks": "4"})).unwrap(),
        )
    }

    #[test]
    fn terms_are_alternatives_and_their_rules_all_hold() {
        let rule =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        let (true_rule, false_rule) = (rule("disks", "Gt", "3"), rule("zone", "In", "x"));
        assert!(node_matches(
            json!([{"matchExpressions": [false_rule]}, {"matchExpressions": [true_rule]}])
        ));
        assert!(!node_matches(
            json!([{"matchExpressions": [false_rule, true_rule]}, {}])
        ));
        assert!(node_matches(
            json!([{"matchExpressions": [rule("zone", "NotIn", "x")]}])
        ));
        assert!(!node_matches(
            json!([{"matchFields": [rule("metadata.name", "In", "b")]}])
        ));
    }
}
