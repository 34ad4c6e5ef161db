//! Chooses the pods to preempt for a critical pod.

use std::collections::HashMap;

use super::fit::{self, Allocation};
use crate::ids::PodUid;
use crate::spec::PodExt;
use crate::spec::resources::{QosClass, ResourceAmounts};

/// Returns the UIDs of the pods that have to go for `allocation` to fit. As upstream's `getPodsToPreempt`: pods of a
/// QoS class are taken only if all lower classes would not be enough, and within a class those that best match the
/// shortfall.
pub(super) fn victims(
    allocation: &Allocation,
    allocated: &HashMap<PodUid, Allocation>,
    allocatable: &ResourceAmounts,
) -> Option<Vec<PodUid>> {
    if !allocation.pod.is_critical()
        || fit::check_resources(allocation, allocated.values(), allocatable).is_ok()
    {
        return None;
    }
    let priority = |allocation: &Allocation| allocation.pod.pod_spec().priority;
    let is_preemptible = |other: &Allocation| {
        !other.pod.is_critical()
            || priority(other)
                .zip(priority(allocation))
                .is_some_and(|(theirs, ours)| theirs < ours)
    };
    let mut chosen: Vec<&PodUid> = Vec::new();
    for class in [
        QosClass::Guaranteed,
        QosClass::Burstable,
        QosClass::BestEffort,
    ] {
        let is_lower = |other: &Allocation| other.qos > class && is_preemptible(other);
        loop {
            let staying = allocated
                .iter()
                .filter(|(uid, other)| !chosen.contains(uid) && !is_lower(other));
            let missing = shortfall(
                allocation,
                staying.clone().map(|(_, other)| other),
                allocatable,
            );
            if missing.is_empty() {
                break;
            }
            let candidates =
                staying.filter(|(_, other)| other.qos == class && is_preemptible(other));
            let size =
                |other: &Allocation| ["memory", "cpu"].map(|resource| requested(other, resource));
            let (uid, _) = candidates.min_by(|(one_uid, one), (other_uid, other)| {
                let by_distance = distance(&missing, one).total_cmp(&distance(&missing, other));
                by_distance.then((size(one), one_uid).cmp(&(size(other), other_uid)))
            })?;
            chosen.push(uid);
        }
    }
    Some(chosen.into_iter().cloned().collect())
}

fn requested(allocation: &Allocation, resource: &str) -> i64 {
    allocation.requests.get(resource).copied().unwrap_or(0)
}

fn shortfall<'a>(
    allocation: &Allocation,
    allocated: impl Iterator<Item = &'a Allocation> + Clone,
    allocatable: &ResourceAmounts,
) -> ResourceAmounts {
    let shortfall_of = |(resource, wanted): (&String, &i64)| {
        let used = allocated.clone().map(|other| requested(other, resource));
        let missing =
            used.fold(*wanted, i64::saturating_add) - fit::capacity(allocatable, resource)?;
        (*wanted > 0 && missing > 0).then(|| (resource.clone(), missing))
    };
    allocation
        .requests
        .iter()
        .filter_map(shortfall_of)
        .collect()
}

/// How much of the shortfall would remain without this pod, as a sum of squared fractions.
fn distance(missing: &ResourceAmounts, victim: &Allocation) -> f64 {
    let share_left = |(resource, amount): (&String, &i64)| {
        (amount - requested(victim, resource)).max(0) as f64 / *amount as f64
    };
    missing.iter().map(|entry| share_left(entry).powi(2)).sum()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_critical_pod_preempts_and_it_takes_the_fewest_pods_of_the_lowest_class() {
        let allocation = |priority: i32, resources| {
            Allocation::of(&Arc::new(
                from_value(json!({"spec": {"priority": priority, "containers": [{"resources": resources}]}})).unwrap(),
            ))
        };
        let all = json!({"cpu": "400m", "memory": "1"});
        let asking = |cpu| json!({"requests": {"cpu": cpu}});
        let allocated = [
            ("guaranteed", json!({"requests": all, "limits": all})),
            ("burstable", asking("400m")),
            ("idle", json!({})),
        ];
        let allocated = allocated
            .map(|(uid, resources)| (uid.into(), allocation(0, resources)))
            .into();
        let allocatable = [("cpu", 1000), ("memory", 9), ("pods", 9)]
            .map(|(name, amount)| (name.to_owned(), amount))
            .into();
        let victims =
            |priority, cpu| victims(&allocation(priority, asking(cpu)), &allocated, &allocatable);
        assert_eq!(victims(2_000_000_000, "500m").unwrap(), ["burstable"]);
        assert_eq!(
            victims(2_000_000_000, "900m").unwrap(),
            ["guaranteed", "burstable"]
        );
        assert_eq!(victims(2_000_000_000, "2"), None);
        assert_eq!(victims(1000, "500m"), None);
    }

    #[test]
    fn within_a_class_the_fewest_and_smallest_pods_are_preempted() {
        let allocation = |priority: i32, memory: u32| {
            let resources = json!({"requests": {"memory": memory.to_string()}});
            let pod =
                json!({"spec": {"priority": priority, "containers": [{"resources": resources}]}});
            Allocation::of(&Arc::new(from_value(pod).unwrap()))
        };
        let allocated = [("a", 80), ("b", 10), ("c", 5), ("d", 5)]
            .map(|(uid, memory)| (uid.into(), allocation(0, memory)))
            .into();
        let allocatable = [("memory".to_owned(), 100), ("pods".to_owned(), 9)].into();
        let victims =
            |memory| victims(&allocation(2_000_000_000, memory), &allocated, &allocatable).unwrap();
        assert_eq!(
            [victims(10), victims(3), victims(50)],
            [["b"], ["c"], ["a"]]
        );
    }
}
