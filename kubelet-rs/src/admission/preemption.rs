//! Which pods make room for a critical one.

use std::collections::HashMap;

use super::fit::{self, Claim};
use crate::spec::PodExt;
use crate::spec::demand::{Amounts, Qos};

/// The UIDs of pods without which the claim fits. As upstream's `getPodsToPreempt`: a class is touched only if all
/// lower ones would not be enough, and within it those go that come nearest to what is lacking.
pub(super) fn victims(
    claim: &Claim,
    held: &HashMap<String, Claim>,
    allocatable: &Amounts,
) -> Option<Vec<String>> {
    if !claim.pod.is_critical() || fit::check_resources(claim, held.values(), allocatable).is_ok() {
        return None;
    }
    let priority = |claim: &Claim| claim.pod.pod_spec().priority;
    let yields = |other: &Claim| {
        !other.pod.is_critical()
            || priority(other)
                .zip(priority(claim))
                .is_some_and(|(theirs, ours)| theirs < ours)
    };
    let mut chosen: Vec<&String> = Vec::new();
    for class in [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort] {
        let is_lower = |other: &Claim| other.qos > class && yields(other);
        loop {
            let staying = held
                .iter()
                .filter(|(uid, other)| !chosen.contains(uid) && !is_lower(other));
            let lacking = lack(claim, staying.clone().map(|(_, other)| other), allocatable);
            if lacking.is_empty() {
                break;
            }
            let candidates = staying.filter(|(_, other)| other.qos == class && yields(other));
            let size = |other: &Claim| ["memory", "cpu"].map(|resource| requested(other, resource));
            let (uid, _) = candidates.min_by(|(one_uid, one), (other_uid, other)| {
                let by_distance = distance(&lacking, one).total_cmp(&distance(&lacking, other));
                by_distance.then((size(one), one_uid).cmp(&(size(other), other_uid)))
            })?;
            chosen.push(uid);
        }
    }
    Some(chosen.into_iter().cloned().collect())
}

fn requested(claim: &Claim, resource: &str) -> i64 {
    claim.requests.get(resource).copied().unwrap_or(0)
}

fn lack<'a>(
    claim: &Claim,
    held: impl Iterator<Item = &'a Claim> + Clone,
    allocatable: &Amounts,
) -> Amounts {
    let lack_of = |(resource, wanted): (&String, &i64)| {
        let used = held.clone().map(|other| requested(other, resource));
        let lacking =
            used.fold(*wanted, i64::saturating_add) - fit::capacity(allocatable, resource)?;
        (*wanted > 0 && lacking > 0).then(|| (resource.clone(), lacking))
    };
    claim.requests.iter().filter_map(lack_of).collect()
}

/// How much of what is lacking would still be lacking without this pod.
fn distance(lacking: &Amounts, victim: &Claim) -> f64 {
    let share_left = |(resource, amount): (&String, &i64)| {
        (amount - requested(victim, resource)).max(0) as f64 / *amount as f64
    };
    lacking.iter().map(|entry| share_left(entry).powi(2)).sum()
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

    #[test]
    fn within_a_class_the_fewest_and_smallest_go() {
        let claim = |priority: i32, memory: u32| {
            let resources = json!({"requests": {"memory": memory.to_string()}});
            let pod =
                json!({"spec": {"priority": priority, "containers": [{"resources": resources}]}});
            Claim::of(&Arc::new(from_value(pod).unwrap()))
        };
        let held = [("a", 80), ("b", 10), ("c", 5), ("d", 5)]
            .map(|(uid, memory)| (uid.to_owned(), claim(0, memory)))
            .into();
        let allocatable = [("memory".to_owned(), 100), ("pods".to_owned(), 9)].into();
        let victims = |memory| victims(&claim(2_000_000_000, memory), &held, &allocatable).unwrap();
        assert_eq!(
            [victims(10), victims(3), victims(50)],
            [["b"], ["c"], ["a"]]
        );
    }
}
