//! Which pod to evict, and why. Pure.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::Pod;

use super::thresholds::{Breach, Signal};
use crate::quantity;
use crate::spec::{PodExt, demand};

use crate::stats::summary::{ContainerStats, PodStats};

/// How much memory or how many process IDs a pod uses.
pub(super) fn usage(signal: Signal, stats: &PodStats) -> u64 {
    match signal {
        Signal::Pids => stats.process_stats.process_count as u64,
        _ => stats.usage.memory.working_set_bytes,
    }
}

/// Those that use more than they requested go first, then those of lower priority, then the largest excess.
pub(super) fn choose<'a>(
    signal: Signal,
    pods: impl Iterator<Item = (&'a Pod, u64)>,
) -> Option<&'a Pod> {
    let rank = |(pod, used): &(&Pod, u64)| {
        let excess = i128::from(*used)
            - i128::from(
                demand::requests(pod)
                    .get(signal.resource())
                    .copied()
                    .unwrap_or(0),
            );
        (
            excess <= 0,
            pod.pod_spec().priority.unwrap_or(0),
            Reverse(excess),
        )
    };
    pods.filter(|(pod, _)| !pod.is_critical() && !pod.has_finished())
        .min_by_key(rank)
        .map(|(pod, _)| pod)
}

pub(super) fn explain(breach: Breach) -> String {
    let resource = breach.signal.resource();
    let [threshold, available] = [breach.threshold, breach.available]
        .map(|amount| quantity::from_amount(resource, amount).0);
    format!(
        "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. "
    )
}

/// As upstream's `evictionMessage`, a sentence for each container that used more memory than it requested.
pub(super) fn blame_for_memory(pod: &Pod, stats: &PodStats) -> String {
    let sentence = |figures: &ContainerStats| {
        let container = pod
            .declared_containers()
            .find(|container| container.name == figures.name)?;
        let used = i64::try_from(figures.usage.memory.working_set_bytes).ok()?;
        let requested = demand::request(container.resources.as_ref(), "memory").unwrap_or(0);
        let [used_text, requested_text] =
            [used, requested].map(|amount| quantity::from_amount("memory", amount).0);
        (used > requested).then(|| format!("Container {} was using {used_text}, request is {requested_text}, has larger consumption of memory. ", container.name))
    };
    stats.containers.iter().filter_map(sentence).collect()
}

pub(super) fn has_storage_limits(pod: &Pod) -> bool {
    let mut volumes = pod.pod_spec().volumes.iter().flatten();
    volumes.any(|volume| {
        volume
            .empty_dir
            .as_ref()
            .is_some_and(|empty| empty.size_limit.is_some())
    }) || pod
        .declared_containers()
        .any(|container| demand::limit(container.resources.as_ref(), "ephemeral-storage").is_some())
}

/// Which of its own limits on storage a pod has broken: the signal for the metric, and the message.
pub(super) fn broken_storage_limit(
    pod: &Pod,
    stats: &PodStats,
    disks_are_one: bool,
) -> Option<(&'static str, String)> {
    const STORAGE: &str = "ephemeral-storage";
    let exceeds = |used: u64, limit: i64| limit > 0 && used > limit.unsigned_abs();
    let of_volume = || {
        pod.pod_spec().volumes.iter().flatten().find_map(|volume| {
            let limit = volume.empty_dir.as_ref()?.size_limit.as_ref()?;
            let used = stats
                .volume
                .iter()
                .find(|figures| figures.name == volume.name)?
                .fs
                .used_bytes;
            exceeds(used, quantity::amount(STORAGE, limit)).then(|| {
                format!(
                    "Usage of EmptyDir volume {:?} exceeds the limit {:?}. ",
                    volume.name, limit.0
                )
            })
        })
    };
    let of_pod = || {
        let limit = *demand::limits(pod).get(STORAGE)?;
        let text = quantity::from_amount(STORAGE, limit).0;
        exceeds(stats.ephemeral_storage?.used_bytes, limit).then(|| {
            format!(
                "Pod ephemeral local storage usage exceeds the total limit of containers {text}. "
            )
        })
    };
    // As upstream's `containerEphemeralStorageLimitEviction`: not for sidecars, nor for a layer on a disk of its own.
    let of_container = || {
        pod.pod_spec().containers.iter().find_map(|container| {
            let limit = demand::limit(container.resources.as_ref(), STORAGE)?;
            let figures = stats
                .containers
                .iter()
                .find(|figures| figures.name == container.name)?;
            let used = [figures.rootfs.filter(|_| disks_are_one), figures.logs]
                .into_iter()
                .flatten()
                .map(|disk| disk.used_bytes)
                .sum();
            let text = quantity::from_amount(STORAGE, limit).0;
            exceeds(used, limit).then(|| {
                format!(
                    "Container {} exceeded its local ephemeral storage limit {text:?}. ",
                    container.name
                )
            })
        })
    };
    let broken = [
        ("emptydirfs.limit", of_volume()),
        ("ephemeralpodfs.limit", of_pod()),
        ("ephemeralcontainerfs.limit", of_container()),
    ];
    broken
        .into_iter()
        .find_map(|(signal, message)| Some((signal, message?)))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn pods_go_by_excess_over_request_then_priority_and_critical_ones_never() {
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
        let (mut left, mut order) = (pods.map(pod).to_vec(), Vec::new());
        while let Some(name) = choose(Signal::Memory, left.iter().map(|(pod, used)| (pod, *used)))
            .map(|pod| pod.pod_name().to_owned())
        {
            left.retain(|(pod, _)| pod.pod_name() != name);
            order.push(name);
        }
        assert_eq!(order, ["large", "small", "important", "within"]);
    }
}
