//! Checks that a pod fits on the node: its resource requests, the number of pods, and its host ports.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::rejection::{Rejection, reject};
use crate::spec::api_values::RejectionReason;
use crate::spec::resources::{self, QosClass, ResourceAmounts};
use crate::spec::{PodExt, claims};

/// What a pod holds from its admission until it has terminated.
pub(super) struct Allocation {
    /// The pod with the resources that are allocated to it, which differ from its spec while a resize is pending.
    pub(super) pod: Arc<Pod>,
    pub(super) requests: ResourceAmounts,
    pub(super) qos: QosClass,
    host_ports: Vec<HostPort>,
}

struct HostPort {
    port: i32,
    protocol: String,
    /// `None` means all addresses.
    address: Option<String>,
}

impl Allocation {
    pub(super) fn of(pod: &Arc<Pod>) -> Self {
        let host_ports = pod
            .sidecar_and_regular_containers()
            .flat_map(|container| container.ports.iter().flatten())
            .filter_map(|port| {
                Some(HostPort {
                    port: port.host_port.filter(|port| *port > 0)?,
                    protocol: port.protocol.clone().unwrap_or_else(|| "TCP".to_owned()),
                    address: port
                        .host_ip
                        .clone()
                        .filter(|address| !address.is_empty() && address != "0.0.0.0"),
                })
            });
        let without_claims = claims::without_served_requests(pod);
        let mut requests = resources::pod_requests(without_claims.as_ref().unwrap_or(pod));
        requests.insert("pods".to_owned(), 1);
        Self {
            pod: pod.clone(),
            requests,
            qos: resources::qos_class(pod),
            host_ports: host_ports.collect(),
        }
    }
}

impl HostPort {
    fn conflicts_with(&self, other: &Self) -> bool {
        let shares_address =
            self.address.is_none() || other.address.is_none() || self.address == other.address;
        self.port == other.port && self.protocol == other.protocol && shares_address
    }
}

/// Returns `None` for an extended resource that the node does not list, since that is managed for the whole cluster.
pub(super) fn capacity(allocatable: &ResourceAmounts, resource: &str) -> Option<i64> {
    allocatable
        .get(resource)
        .copied()
        .or((!resource.contains('/')).then_some(0))
}

pub(super) fn check_resources<'a>(
    allocation: &Allocation,
    allocated: impl Iterator<Item = &'a Allocation> + Clone,
    allocatable: &ResourceAmounts,
) -> Result<(), Rejection> {
    let mut requests: Vec<_> = allocation
        .requests
        .iter()
        .filter(|(_, amount)| **amount > 0)
        .collect();
    // In upstream's order, so that a pod that lacks two resources is rejected for the same one.
    requests.sort_by_key(|(name, _)| {
        ["pods", "cpu", "memory"]
            .iter()
            .position(|first| first == name)
            .unwrap_or(usize::MAX)
    });
    for (name, requested) in requests {
        let Some(capacity) = capacity(allocatable, name) else {
            continue;
        };
        let used = allocated
            .clone()
            .filter_map(|other| other.requests.get(name).copied())
            .fold(0, i64::saturating_add);
        if *requested > capacity.saturating_sub(used) {
            let amounts = format!("requested: {requested}, used: {used}, capacity: {capacity}");
            return reject(
                RejectionReason::OutOf(name.to_string()),
                format!("Node didn't have enough resource: {name}, {amounts}"),
            );
        }
    }
    Ok(())
}

pub(super) fn check<'a>(
    allocation: &Allocation,
    allocated: impl Iterator<Item = &'a Allocation> + Clone,
    allocatable: &ResourceAmounts,
) -> Result<(), Rejection> {
    check_resources(allocation, allocated.clone(), allocatable)?;
    check_ports(allocation, allocated)
}

pub(super) fn check_ports<'a>(
    allocation: &Allocation,
    allocated: impl Iterator<Item = &'a Allocation>,
) -> Result<(), Rejection> {
    if allocated.flat_map(|other| &other.host_ports).any(|taken| {
        allocation
            .host_ports
            .iter()
            .any(|wanted| wanted.conflicts_with(taken))
    }) {
        return reject(
            RejectionReason::NodePorts,
            "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports",
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn rejection_reason(allocated: Value, new: Value) -> Option<String> {
        let allocation = |container| {
            Allocation::of(&Arc::new(
                from_value(json!({"spec": {"containers": [container]}})).unwrap(),
            ))
        };
        let allocatable = [("pods".to_owned(), 2), ("cpu".to_owned(), 1000)].into();
        check(
            &allocation(new),
            [allocation(allocated)].iter(),
            &allocatable,
        )
        .err()
        .map(|rejection| rejection.reason.to_string())
    }

    #[test]
    fn resources_fit_up_to_the_last_unit() {
        let asking = |name: &str, amount| json!({"resources": {"requests": {name: amount}}});
        assert_eq!(
            rejection_reason(asking("cpu", "600m"), asking("cpu", "400m")),
            None
        );
        assert_eq!(
            rejection_reason(asking("cpu", "600m"), asking("cpu", "401m")).unwrap(),
            "OutOfcpu"
        );
        assert_eq!(
            rejection_reason(json!({}), asking("hugepages-2Mi", "2Mi")).unwrap(),
            "OutOfhugepages-2Mi"
        );
        assert_eq!(
            rejection_reason(json!({}), asking("example.com/licence", "1")),
            None
        );
    }

    #[test]
    fn a_request_that_a_claim_serves_takes_nothing_of_the_node() {
        let container =
            |name| json!({"name": name, "resources": {"requests": {"example.com/gpu": "1"}}});
        let mapping = json!({"containerName": "served", "resourceName": "example.com/gpu", "requestName": "r"});
        let pod = json!({"spec": {"containers": [container("served"), container("other")]},
            "status": {"extendedResourceClaimStatus": {"resourceClaimName": "c", "requestMappings": [mapping]}}});
        let allocation = Allocation::of(&Arc::new(from_value(pod).unwrap()));
        assert_eq!(allocation.requests["example.com/gpu"], 1);
    }

    #[test]
    fn host_ports_conflict_on_the_same_address_and_protocol() {
        let port = |address, protocol| json!({"ports": [{"hostPort": 80, "hostIP": address, "protocol": protocol}]});
        assert_eq!(
            rejection_reason(port("0.0.0.0", "TCP"), port("10.0.0.1", "TCP")).unwrap(),
            "NodePorts"
        );
        assert_eq!(
            rejection_reason(port("10.0.0.2", "TCP"), port("10.0.0.1", "TCP")),
            None
        );
        assert_eq!(rejection_reason(port("", "UDP"), port("", "TCP")), None);
    }
}
