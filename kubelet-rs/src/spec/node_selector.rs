//! Whether a node matches a `NodeSelector`, as in a pod's or a PersistentVolume's required affinity.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement};

/// True if all requirements of at least one term are met. An empty term matches no node.
pub(crate) fn matches(
    selector: &NodeSelector,
    node_name: &str,
    labels: &BTreeMap<String, String>,
) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let label_results = term.match_expressions.iter().flatten().map(|requirement| {
            is_met(
                requirement,
                labels.get(&requirement.key).map(String::as_str),
            )
        });
        let field_results = term.match_fields.iter().flatten().map(|requirement| {
            is_met(
                requirement,
                (requirement.key == "metadata.name").then_some(node_name),
            )
        });
        label_results
            .chain(field_results)
            .reduce(|all, next| all && next)
            .unwrap_or(false)
    })
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    let order = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match requirement.operator.as_str() {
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
    fn all_requirements_of_any_one_term_must_be_met() {
        let requirement =
            |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        let met = requirement("disks", "Gt", "3");
        let unmet = requirement("zone", "In", "x");
        assert!(node_matches(
            json!([{"matchExpressions": [unmet]}, {"matchExpressions": [met]}])
        ));
        assert!(!node_matches(
            json!([{"matchExpressions": [unmet, met]}, {}])
        ));
        assert!(node_matches(
            json!([{"matchExpressions": [requirement("zone", "NotIn", "x")]}])
        ));
        assert!(!node_matches(
            json!([{"matchFields": [requirement("metadata.name", "In", "b")]}])
        ));
    }
}
