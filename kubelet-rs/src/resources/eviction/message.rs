//! The status message of a pod that is evicted for node pressure, as upstream's `evictionMessage`.

use k8s_openapi::api::core::v1::Pod;

use super::thresholds::MetThreshold;
use crate::quantity;
use crate::spec::{PodExt, resources};
use crate::stats::summary::{ContainerStats, PodStats};

pub(super) fn node_low_on_resource(met: MetThreshold) -> String {
    let resource = met.signal.resource().name();
    let threshold = quantity::from_amount(resource, met.quantity).0;
    let available = quantity::from_amount(resource, met.available).0;
    format!(
        "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. "
    )
}

/// A sentence for each container that uses more memory than it requested.
pub(super) fn containers_over_memory_request(pod: &Pod, stats: &PodStats) -> String {
    let sentence = |stats: &ContainerStats| {
        let name = &stats.name;
        let container = pod
            .init_and_regular_containers()
            .find(|container| container.name == *name)?;
        let used = i64::try_from(stats.usage.memory.working_set_bytes).ok()?;
        let requested = resources::request(container.resources.as_ref(), "memory").unwrap_or(0);
        if used <= requested {
            return None;
        }
        let used = quantity::from_amount("memory", used).0;
        let requested = quantity::from_amount("memory", requested).0;
        Some(format!(
            "Container {name} was using {used}, request is {requested}, has larger consumption of memory. "
        ))
    };
    stats.containers.iter().filter_map(sentence).collect()
}
