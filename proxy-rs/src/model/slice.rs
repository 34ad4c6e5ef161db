//! An EndpointSlice, reduced as one node sees it.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::discovery::v1 as api;

use super::{Name, Port, Protocol, parse_ip, parse_port};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    pub service: Name,
    ports: Box<[(Box<str>, Protocol, u16)]>,
    pub endpoints: Box<[Endpoint]>,
    /// When the pod or Service changed that led to this version of the slice.
    pub triggered: Option<Timestamp>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub ip: IpAddr,
    /// Whether it is on this node, if it names a node at all.
    pub local: Option<bool>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Whether it is meant for this node, if it has node hints at all.
    pub hinted_here: Option<bool>,
    pub zone_hints: Box<[Box<str>]>,
}

impl Slice {
    /// `None` for a slice of host names, or of no Service.
    pub fn reduce(slice: api::EndpointSlice, node_name: &str) -> Option<Self> {
        let metadata = &slice.metadata;
        let service = Name::new(
            metadata.namespace.as_deref()?,
            metadata.labels.as_ref()?.get(SERVICE_LABEL)?,
        );
        let port = |port: &api::EndpointPort| {
            let name = port.name.as_deref().unwrap_or_default();
            Some((
                name.into(),
                Protocol::parse(port.protocol.as_deref())?,
                parse_port(port.port)?,
            ))
        };
        let trigger = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(TRIGGER_ANNOTATION));
        (slice.address_type != "FQDN").then(|| Self {
            service,
            ports: slice.ports.iter().flatten().filter_map(port).collect(),
            endpoints: slice
                .endpoints
                .iter()
                .filter_map(|endpoint| Endpoint::reduce(endpoint, node_name))
                .collect(),
            triggered: trigger.and_then(|time| time.parse().ok()),
        })
    }

    /// The number that this slice's endpoints give to a Service's port.
    pub fn target_port(&self, port: &Port) -> Option<u16> {
        let found = self
            .ports
            .iter()
            .find(|(name, protocol, _)| *name == port.name && *protocol == port.protocol);
        found.map(|(_, _, number)| *number)
    }
}

impl Endpoint {
    fn reduce(endpoint: &api::Endpoint, node_name: &str) -> Option<Self> {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let hints = endpoint.hints.clone().unwrap_or_default();
        let nodes = hints.for_nodes.filter(|nodes| !nodes.is_empty());
        Some(Self {
            ip: parse_ip(endpoint.addresses.first()?)?,
            local: endpoint.node_name.as_ref().map(|name| name == node_name),
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            hinted_here: nodes.map(|nodes| nodes.iter().any(|node| node.name == node_name)),
            zone_hints: hints
                .for_zones
                .into_iter()
                .flatten()
                .map(|zone| zone.name.into())
                .collect(),
        })
    }
}
