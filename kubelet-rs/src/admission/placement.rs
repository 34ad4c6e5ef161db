//! Checks a pod's node selector and node affinity, and the node's `NoExecute` taints.

use k8s_openapi::api::core::v1::{Node, Pod, Taint, Toleration};
use kube::ResourceExt;

use super::rejection::{Rejection, reject};
use crate::spec::api_values::RejectionReason;
use crate::spec::pod_fields::{TaintEffect, TolerationOperator};
use crate::spec::{PodExt, node_selector};

pub(super) fn check(pod: &Pod, node: &Node) -> Result<(), Rejection> {
    let spec = pod.pod_spec();
    let required = spec.affinity.as_ref().and_then(|affinity| {
        affinity
            .node_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let name = node.metadata.name.as_deref().unwrap_or_default();
    let labels = node.labels();
    let is_selected = spec
        .node_selector
        .iter()
        .flatten()
        .all(|(key, value)| labels.get(key) == Some(value));
    if !is_selected
        || required.is_some_and(|required| !node_selector::matches(required, name, labels))
    {
        return reject(
            RejectionReason::NodeAffinity,
            "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector",
        );
    }
    let taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    let mut no_execute = taints.filter(|taint| {
        TaintEffect::parse(&taint.effect) == Some(TaintEffect::NoExecute) && !pod.is_static()
    });
    if no_execute.any(|taint| !tolerates(pod, taint)) {
        return reject(
            RejectionReason::TaintToleration,
            "Predicate TaintToleration failed: node(s) had taints that the pod didn't tolerate",
        );
    }
    Ok(())
}

pub(super) fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    pod.pod_spec().tolerations.iter().flatten().any(
        |Toleration {
             effect,
             key,
             operator,
             value,
             toleration_seconds: _,
         }| {
            let is_empty_or_equal = |given: &Option<String>, actual: &str| {
                given
                    .as_deref()
                    .is_none_or(|given| given.is_empty() || given == actual)
            };
            let tolerated = value.as_deref().unwrap_or_default();
            let actual = taint.value.as_deref().unwrap_or_default();
            let numbers = actual
                .parse::<i64>()
                .ok()
                .zip(tolerated.parse::<i64>().ok());
            let value_matches = match operator.as_deref().and_then(TolerationOperator::parse) {
                Some(TolerationOperator::Exists) => true,
                Some(TolerationOperator::Lt) => {
                    numbers.is_some_and(|(actual, limit)| actual < limit)
                }
                Some(TolerationOperator::Gt) => {
                    numbers.is_some_and(|(actual, limit)| actual > limit)
                }
                Some(TolerationOperator::Equal) | None => actual == tolerated,
            };
            is_empty_or_equal(effect, &taint.effect)
                && is_empty_or_equal(key, &taint.key)
                && value_matches
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn rejection_reason(spec: Value, taints: Value) -> Option<String> {
        let node = json!({"metadata": {"name": "n1", "labels": {"cores": "8"}}, "spec": {"taints": taints}});
        check(
            &from_value(json!({"spec": spec})).unwrap(),
            &from_value(node).unwrap(),
        )
        .err()
        .map(|rejection| rejection.reason.to_string())
    }

    #[test]
    fn only_no_execute_taints_need_tolerating() {
        let taint = |effect| json!([{"key": "k", "value": "v", "effect": effect}]);
        assert_eq!(rejection_reason(json!({}), taint("NoSchedule")), None);
        assert_eq!(
            rejection_reason(
                json!({"tolerations": [{"key": "k", "value": "w"}]}),
                taint("NoExecute")
            )
            .unwrap(),
            "TaintToleration"
        );
        assert_eq!(
            rejection_reason(
                json!({"tolerations": [{"operator": "Exists"}]}),
                taint("NoExecute")
            ),
            None
        );
    }

    #[test]
    fn a_toleration_may_compare_numbers() {
        let taints = json!([{"key": "sla", "value": "950", "effect": "NoExecute"}]);
        for (operator, value, is_tolerated) in [
            ("Gt", "900", true),
            ("Gt", "950", false),
            ("Lt", "1000", true),
            ("Lt", "many", false),
        ] {
            let spec =
                json!({"tolerations": [{"key": "sla", "operator": operator, "value": value}]});
            assert_eq!(
                rejection_reason(spec, taints.clone()).is_none(),
                is_tolerated,
                "{operator} {value}"
            );
        }
    }
}
