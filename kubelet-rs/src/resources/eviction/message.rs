//! Why a pod is evicted for node pressure, as upstream's `evictionMessage`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;

use super::thresholds::MetThreshold;
use crate::quantity;
use crate::spec::{PodExt, resources};
use crate::stats::summary::{ContainerStats, PodStats};

pub(super) struct Explanation {
    pub(super) message: String,
    /// For the `Evicted` Event.
    pub(super) annotations: BTreeMap<String, String>,
}

/// The memory of a pod or a container.
struct Usage<'a> {
    name: &'a str,
    used: i64,
    requested: i64,
}

impl Explanation {
    pub(super) fn node_low_on_resource(met: MetThreshold) -> Self {
        let resource = met.signal.resource().name();
        let threshold = quantity::from_amount(resource, met.quantity).0;
        let available = quantity::from_amount(resource, met.available).0;
        Self {
            message: format!(
                "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. "
            ),
            annotations: [("starved_resource".to_owned(), resource.to_owned())].into(),
        }
    }

    /// Names the pod if it has a request of its own, and each container that uses more than it requested.
    pub(super) fn add_memory_usage(&mut self, pod: &Pod, stats: &PodStats) {
        if let Some(requested) = resources::request(pod.pod_spec().resources.as_ref(), "memory") {
            let usage = Usage {
                name: pod.pod_name(),
                used: stats.usage.memory.working_set_bytes.cast_signed(),
                requested,
            };
            self.blame("Pod", "offending_pod", &[usage]);
        }
        let containers = stats
            .containers
            .iter()
            .filter_map(|stats| Usage::of_container(pod, stats));
        let offenders: Vec<_> = containers
            .filter(|usage| usage.used > usage.requested)
            .collect();
        self.blame("Container", "offending_containers", &offenders);
    }

    fn blame(&mut self, kind: &str, annotation: &str, offenders: &[Usage<'_>]) {
        let (mut names, mut amounts) = (Vec::new(), Vec::new());
        for &Usage {
            name,
            used,
            requested,
        } in offenders
        {
            let [used, requested] =
                [used, requested].map(|bytes| quantity::from_amount("memory", bytes).0);
            self.message += &format!(
                "{kind} {name} was using {used}, request is {requested}, has larger consumption of memory. "
            );
            names.push(name);
            amounts.push(used);
        }
        self.annotations
            .insert(annotation.to_owned(), names.join(","));
        self.annotations
            .insert(format!("{annotation}_usage"), amounts.join(","));
    }
}

impl<'a> Usage<'a> {
    fn of_container(pod: &Pod, stats: &'a ContainerStats) -> Option<Self> {
        let container = pod
            .init_and_regular_containers()
            .find(|container| container.name == stats.name)?;
        Some(Self {
            name: &stats.name,
            used: stats.usage.memory.working_set_bytes.cast_signed(),
            requested: resources::request(container.resources.as_ref(), "memory").unwrap_or(0),
        })
    }
}
