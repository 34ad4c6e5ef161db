//! Which pods make room for a critical one.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::fit::{self, Claim};
use crate::spec::PodExt;
use crate::spec::demand::Amounts;

/// The UIDs of pods without which the claim fits: those of the lowest quality of service, and no more than needed.
pub(super) fn victims(
    claim: &Claim,
    held: &HashMap<String, Claim>,
    allocatable: &Amounts,
) -> Option<Vec<String>> {
    let priority = |claim: &Claim| claim.pod.pod_spec().priority;
    let yields = |other: &Claim| {
        !other.pod.is_critical()
            || priority(other)
                .zip(priority(claim))
                .is_some_and(|(theirs, ours)| theirs < ours)
    };
    let fits_without = |gone: &[&String]| {
        let staying = held
            .iter()
            .filter(|(uid, _)| !gone.contains(uid))
            .map(|(_, claim)| claim);
        fit::check_resources(claim, staying, allocatable).is_ok()
    };
    let mut gone: Vec<_> = held
        .iter()
        .filter(|(_, other)| yields(other))
        .map(|(uid, _)| uid)
        .collect();
    if !claim.pod.is_critical() || fits_without(&[]) || !fits_without(&gone) {
        return None;
    }
    // Spare the most deserving first.
    gone.sort_by_key(|uid| (held[*uid].qos, Reverse(priority(&held[*uid])), *uid));
    for uid in gone.clone() {
        let rest: Vec<_> = gone.iter().copied().filter(|other| *other != uid).collect();
        if fits_without(&rest) {
            gone = rest;
        }
    }
    Some(gone.into_iter().cloned().collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_fewest_pods_of_the_lowest_class_go_and_only_for_a_critical_pod() {
        let claim = |priority: i32, resources| {
            Claim::of(&Arc::new(
                from_value(json!({"spec": {"priority": priority, "containers": [{"resources": resources}]}})).unwrap(),
            ))
        };
        let (all, asking) = (
            json!({"cpu": "400m", "memory": "1"}),
            |cpu| json!({"requests": {"cpu": cpu}}),
        );
        let held = [
            ("guaranteed", json!({"requests": all, "limits": all})),
            ("burstable", asking("400m")),
            ("idle", json!({})),
        ];
        let held = held
            .map(|(uid, resources)| (uid.to_owned(), claim(0, resources)))
            .into();
        let allocatable = [("cpu", 1000), ("memory", 9), ("pods", 9)]
            .map(|(name, amount)| (name.to_owned(), amount))
            .into();
        let victims = |priority, cpu| victims(&claim(priority, asking(cpu)), &held, &allocatable);
        assert_eq!(victims(2_000_000_000, "500m").unwrap(), ["burstable"]);
        assert_eq!(
            victims(2_000_000_000, "900m").unwrap(),
            ["guaranteed", "burstable"]
        );
        assert_eq!(
            (victims(2_000_000_000, "2"), victims(1000, "500m")),
            (None, None)
        );
    }
}
