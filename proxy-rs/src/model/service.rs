//! A Service, reduced.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as api;

use super::{Name, Protocol, parse_ip, parse_port, parse_range};

const DEFAULT_AFFINITY_SECONDS: u32 = 10800;

/// Ordered so that the older Service comes first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Identity {
    created: i64,
    pub name: Name,
    pub uid: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    Cluster,
    Local,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Service {
    pub identity: Arc<Identity>,
    pub ports: Box<[Port]>,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    pub load_balancer_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub health_check_port: Option<u16>,
    pub affinity_seconds: Option<u32>,
}

impl Service {
    /// `None` for a Service with no cluster IP: a headless one, or an external name.
    pub fn reduce(service: api::Service) -> Option<Self> {
        let spec = service
            .spec
            .filter(|spec| spec.type_.as_deref() != Some("ExternalName"))?;
        let cluster_ips = addresses(spec.cluster_ips.iter().flatten());
        if cluster_ips.is_empty() {
            return None;
        }
        let ranges = spec.load_balancer_source_ranges.iter().flatten();
        let source_ranges: Option<Box<[IpNet]>> = ranges.map(|range| parse_range(range)).collect();
        // Without one of its ranges a load balancer might be open to all, so it gets no address instead.
        let status = service.status.filter(|_| source_ranges.is_some());
        let ingress = status
            .and_then(|status| status.load_balancer?.ingress)
            .unwrap_or_default();
        let routed_to_nodes = ingress
            .iter()
            .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
        Some(Self {
            identity: Arc::new(Identity {
                created: service
                    .metadata
                    .creation_timestamp
                    .as_ref()
                    .map_or(0, |time| time.0.as_second()),
                name: Name::of(&service.metadata),
                uid: service.metadata.uid.unwrap_or_default().into(),
            }),
            ports: spec.ports.iter().flatten().filter_map(port).collect(),
            cluster_ips,
            external_ips: addresses(spec.external_ips.iter().flatten()),
            load_balancer_ips: addresses(routed_to_nodes.filter_map(|ingress| ingress.ip.as_ref())),
            source_ranges: source_ranges.unwrap_or_default(),
            internal_policy: policy(spec.internal_traffic_policy.as_deref()),
            external_policy: policy(spec.external_traffic_policy.as_deref()),
            health_check_port: parse_port(spec.health_check_node_port),
            affinity_seconds: affinity_seconds(&spec),
        })
    }
}

fn addresses<'a>(texts: impl Iterator<Item = &'a String>) -> Box<[IpAddr]> {
    texts
        .filter_map(|text| parse_ip(text))
        .filter(|ip| !ip.is_unspecified())
        .collect()
}

fn port(port: &api::ServicePort) -> Option<Port> {
    Some(Port {
        name: port.name.as_deref().unwrap_or_default().into(),
        protocol: Protocol::parse(port.protocol.as_deref())?,
        number: parse_port(Some(port.port))?,
        node_port: parse_port(port.node_port),
    })
}

fn policy(name: Option<&str>) -> Policy {
    if name == Some("Local") {
        Policy::Local
    } else {
        Policy::Cluster
    }
}

fn affinity_seconds(spec: &api::ServiceSpec) -> Option<u32> {
    let given = || {
        spec.session_affinity_config
            .as_ref()?
            .client_ip
            .as_ref()?
            .timeout_seconds?
            .try_into()
            .ok()
    };
    (spec.session_affinity.as_deref() == Some("ClientIP"))
        .then(|| given().unwrap_or(DEFAULT_AFFINITY_SECONDS))
}
