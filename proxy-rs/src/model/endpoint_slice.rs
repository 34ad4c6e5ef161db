//! The fields of an EndpointSlice that the proxy uses. Node names are reduced to whether they name this node.

use std::net::IpAddr;

use component::offline::PodAddresses;
use jiff::Timestamp;
use k8s_openapi::api::discovery::v1 as api;
use serde::{Deserialize, Serialize};

use super::name::NamespacedName;
use super::parse::{parse_ip, parse_port};
use super::protocol::Protocol;
use super::service::ServicePort;

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct EndpointSlice {
    pub service: NamespacedName,
    ports: Box<[EndpointPort]>,
    pub endpoints: Box<[Endpoint]>,
    /// The pods of this node among the endpoints, each with its endpoint's address.
    local_pods: Box<[(NamespacedName, IpAddr)]>,
    /// The time of the pod or Service change that caused this version of the slice.
    pub last_change_trigger_time: Option<Timestamp>,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
struct EndpointPort {
    name: Box<str>,
    protocol: Protocol,
    number: u16,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Endpoint {
    pub ip: IpAddr,
    /// Whether the endpoint is on this node. `None` if it has no `nodeName`.
    pub is_local: Option<bool>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Whether `hints.forNodes` includes this node. `None` if the endpoint has no node hints.
    pub hinted_for_node: Option<bool>,
    pub zone_hints: Box<[Box<str>]>,
}

impl EndpointSlice {
    /// `None` for a slice of FQDNs, and for one that belongs to no Service.
    pub fn from_api(slice: api::EndpointSlice, node_name: &str) -> Option<Self> {
        let metadata = &slice.metadata;
        let service = NamespacedName::new(
            metadata.namespace.as_deref()?,
            metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?,
        );
        let trigger_time = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(TRIGGER_TIME_ANNOTATION));
        (slice.address_type != "FQDN").then(|| Self {
            service,
            ports: slice
                .ports
                .iter()
                .flatten()
                .filter_map(EndpointPort::from_api)
                .collect(),
            endpoints: slice
                .endpoints
                .iter()
                .flatten()
                .filter_map(|endpoint| Endpoint::from_api(endpoint, node_name))
                .collect(),
            local_pods: (slice.endpoints.iter().flatten())
                .filter_map(|endpoint| local_pod(endpoint, node_name))
                .collect(),
            last_change_trigger_time: trigger_time.and_then(|time| time.parse().ok()),
        })
    }

    /// Gives the endpoints of this node's pods the address and readiness that those have now. An old address may be
    /// another pod's after a reboot. Returns whether anything has changed.
    pub(super) fn follow_local_pods(
        &mut self,
        pods: &PodAddresses,
        publishes_not_ready: bool,
    ) -> bool {
        let mut has_changed = false;
        let mut local = self
            .endpoints
            .iter_mut()
            .filter(|one| one.is_local == Some(true));
        for (name, known_ip) in &mut self.local_pods {
            let Some(endpoint) = local.find(|one| one.ip == *known_ip) else {
                break;
            };
            let ready_pod = pods
                .get(&name.to_string())
                .filter(|pod| pod.ready || publishes_not_ready);
            let mut ips = ready_pod.into_iter().flat_map(|pod| &pod.ips);
            let ip = ips.find(|ip| ip.is_ipv4() == known_ip.is_ipv4()).copied();
            let before = (endpoint.ip, endpoint.ready, endpoint.serving);
            *known_ip = ip.unwrap_or(*known_ip);
            endpoint.ip = *known_ip;
            endpoint.serving = ip.is_some();
            endpoint.ready = endpoint.serving && (publishes_not_ready || !endpoint.terminating);
            has_changed |= before != (endpoint.ip, endpoint.ready, endpoint.serving);
        }
        has_changed
    }

    /// The port on this slice's endpoints that a Service port maps to.
    pub fn target_port(&self, port: &ServicePort) -> Option<u16> {
        self.ports
            .iter()
            .find(|own| own.name == port.name && own.protocol == port.protocol)
            .map(|own| own.number)
    }
}

fn local_pod(endpoint: &api::Endpoint, node_name: &str) -> Option<(NamespacedName, IpAddr)> {
    let is_local = endpoint.node_name.as_deref() == Some(node_name);
    let target = endpoint.target_ref.as_ref();
    let pod = target.filter(|target| is_local && target.kind.as_deref() == Some("Pod"))?;
    let name = NamespacedName::new(pod.namespace.as_deref()?, pod.name.as_deref()?);
    Some((name, parse_ip(endpoint.addresses.first()?)?))
}

impl EndpointPort {
    fn from_api(port: &api::EndpointPort) -> Option<Self> {
        Some(Self {
            name: port.name.as_deref().unwrap_or_default().into(),
            protocol: Protocol::parse(port.protocol.as_deref())?,
            number: parse_port(port.port)?,
        })
    }
}

impl Endpoint {
    fn from_api(endpoint: &api::Endpoint, node_name: &str) -> Option<Self> {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let hints = endpoint.hints.clone().unwrap_or_default();
        let nodes = hints.for_nodes.filter(|nodes| !nodes.is_empty());
        Some(Self {
            ip: parse_ip(endpoint.addresses.first()?)?,
            is_local: endpoint.node_name.as_ref().map(|name| name == node_name),
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            hinted_for_node: nodes.map(|nodes| nodes.iter().any(|node| node.name == node_name)),
            zone_hints: hints
                .for_zones
                .into_iter()
                .flatten()
                .map(|zone| zone.name.into())
                .collect(),
        })
    }
}
