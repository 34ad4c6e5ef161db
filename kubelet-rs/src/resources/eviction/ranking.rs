//! Ranks pods for eviction. It does no I/O.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::Pod;

use super::signals::Resource;
use crate::spec::{PodExt, resources};

/// Takes each pod with its usage of `resource`. As upstream's `rankMemoryPressure`, pods that exceed their request
/// come first, then those of lower priority, then those with the largest excess. Critical pods are never evicted.
pub(super) fn first_to_evict<'a>(
    resource: Resource,
    pods: impl Iterator<Item = (&'a Pod, u64)>,
) -> Option<&'a Pod> {
    let rank = |(pod, used): &(&Pod, u64)| {
        let requested = resources::pod_requests(pod)
            .get(resource.name())
            .copied()
            .unwrap_or(0);
        let excess = i128::from(*used) - i128::from(requested);
        let is_within_request = excess <= 0;
        let priority = pod.pod_spec().priority.unwrap_or(0);
        (is_within_request, priority, Reverse(excess))
    };
    pods.filter(|(pod, _)| !pod.is_critical() && !pod.is_terminal())
        .min_by_key(rank)
        .map(|(pod, _)| pod)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn pods_are_ranked_by_request_then_priority_and_critical_pods_are_never_evicted() {
        let pod = |(name, priority, request, used): (&str, i32, &str, u64)| {
            let spec = json!({"priority": priority, "containers": [{"resources": {"requests": {"memory": request}}}]});
            (
                from_value::<Pod>(json!({"metadata": {"name": name}, "spec": spec})).unwrap(),
                used,
            )
        };
        let pods = [
            ("within", 0, "900", 800),
            ("important", 9, "0", 700),
            ("small", 0, "0", 10),
            ("large", 0, "100", 300),
            ("critical", 2_000_000_000, "0", 999),
        ];
        let mut remaining = pods.map(pod).to_vec();
        let mut order = Vec::new();
        while let Some(name) = first_to_evict(
            Resource::Memory,
            remaining.iter().map(|(pod, used)| (pod, *used)),
        )
        .map(|pod| pod.pod_name().to_owned())
        {
            remaining.retain(|(pod, _)| pod.pod_name() != name);
            order.push(name);
        }
        assert_eq!(order, ["large", "small", "important", "within"]);
    }
}
