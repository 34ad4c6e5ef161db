//! The fields of the proxy's own Node that it uses.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as api;
use serde::{Deserialize, Serialize};

use super::family::IpFamily;
use super::parse::{parse_cidr, parse_ip};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Node {
    pub zone: Option<String>,
    /// The node's primary IP in each family that it has.
    pub node_ips: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    /// The Node is being deleted, or the cluster autoscaler is about to delete it, so load balancers should drain it.
    pub is_being_deleted: bool,
}

impl Node {
    pub fn from_api(node: api::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let addresses = node
            .status
            .and_then(|status| status.addresses)
            .unwrap_or_default();
        let of_type = |kind| {
            addresses
                .iter()
                .filter(move |address| address.type_ == kind)
        };
        let ips = of_type("InternalIP")
            .chain(of_type("ExternalIP"))
            .filter_map(|address| parse_ip(&address.address));
        let tainted = spec
            .taints
            .iter()
            .flatten()
            .any(|taint| taint.key == AUTOSCALER_TAINT);
        Self {
            zone: node
                .metadata
                .labels
                .and_then(|mut labels| labels.remove(ZONE_LABEL)),
            node_ips: IpFamily::ALL
                .iter()
                .filter_map(|family| ips.clone().find(|ip| family.contains(*ip)))
                .collect(),
            pod_cidrs: spec
                .pod_cidrs
                .iter()
                .flatten()
                .filter_map(|cidr| parse_cidr(cidr))
                .collect(),
            is_being_deleted: tainted || node.metadata.deletion_timestamp.is_some(),
        }
    }
}
