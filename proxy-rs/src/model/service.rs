//! The fields of a Service that the proxy uses.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as api;
use serde::{Deserialize, Serialize};

use super::algorithm::{Algorithm, UnknownAlgorithm};
use super::name::NamespacedName;
use super::parse::{parse_cidr, parse_ip, parse_port};
use super::protocol::Protocol;

const DEFAULT_AFFINITY_TIMEOUT_SECONDS: u32 = 3 * 60 * 60;

/// Identifies a Service. The older of two sorts first, and so wins a conflict over an address.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct ServiceReference {
    creation_seconds: i64,
    pub name: NamespacedName,
    pub uid: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Service {
    pub reference: Arc<ServiceReference>,
    pub ports: Box<[ServicePort]>,
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    /// Without the IPs whose `ipMode` is `Proxy`, since their traffic must go through the load balancer.
    pub load_balancer_ips: Box<[IpAddr]>,
    pub load_balancer_source_ranges: Box<[IpNet]>,
    pub internal_traffic_policy: TrafficPolicy,
    pub external_traffic_policy: TrafficPolicy,
    pub health_check_node_port: Option<u16>,
    /// `None` unless `sessionAffinity` is `ClientIP`.
    pub affinity_timeout_seconds: Option<u32>,
    /// From the annotation, if there is one.
    pub algorithm: Option<Result<Algorithm, UnknownAlgorithm>>,
    pub publish_not_ready_addresses: bool,
}

impl Service {
    /// `None` for a Service with no cluster IP: a headless or an ExternalName Service.
    pub fn from_api(service: api::Service) -> Option<Self> {
        let spec = service
            .spec
            .filter(|spec| spec.type_.as_deref() != Some("ExternalName"))?;
        let cluster_ips = parse_ips(spec.cluster_ips.iter().flatten());
        if cluster_ips.is_empty() {
            return None;
        }
        let cidrs = spec.load_balancer_source_ranges.iter().flatten();
        let load_balancer_source_ranges: Option<Box<[IpNet]>> =
            cidrs.map(|cidr| parse_cidr(cidr)).collect();
        // If a source range cannot be parsed, ignoring it could open the load balancer to everyone. Ignore the load
        // balancer's IPs instead.
        let status = service
            .status
            .filter(|_| load_balancer_source_ranges.is_some());
        let ingress = status
            .and_then(|status| status.load_balancer?.ingress)
            .unwrap_or_default();
        let vip_ingress = ingress
            .iter()
            .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
        let annotations = service.metadata.annotations.as_ref();
        let algorithm = annotations
            .and_then(|annotations| annotations.get(Algorithm::ANNOTATION))
            .map(|text| Algorithm::parse(text));
        Some(Self {
            reference: Arc::new(ServiceReference {
                creation_seconds: service
                    .metadata
                    .creation_timestamp
                    .as_ref()
                    .map_or(0, |time| time.0.as_second()),
                name: NamespacedName::of(&service.metadata),
                uid: service.metadata.uid.unwrap_or_default().into(),
            }),
            ports: spec
                .ports
                .iter()
                .flatten()
                .filter_map(service_port)
                .collect(),
            cluster_ips,
            publish_not_ready_addresses: spec.publish_not_ready_addresses == Some(true),
            external_ips: parse_ips(spec.external_ips.iter().flatten()),
            load_balancer_ips: parse_ips(vip_ingress.filter_map(|ingress| ingress.ip.as_ref())),
            load_balancer_source_ranges: load_balancer_source_ranges.unwrap_or_default(),
            internal_traffic_policy: traffic_policy(spec.internal_traffic_policy.as_deref()),
            external_traffic_policy: traffic_policy(spec.external_traffic_policy.as_deref()),
            health_check_node_port: parse_port(spec.health_check_node_port),
            affinity_timeout_seconds: affinity_timeout_seconds(&spec),
            algorithm,
        })
    }
}

fn parse_ips<'a>(texts: impl Iterator<Item = &'a String>) -> Box<[IpAddr]> {
    texts
        .filter_map(|text| parse_ip(text))
        .filter(|ip| !ip.is_unspecified())
        .collect()
}

fn service_port(port: &api::ServicePort) -> Option<ServicePort> {
    Some(ServicePort {
        name: port.name.as_deref().unwrap_or_default().into(),
        protocol: Protocol::parse(port.protocol.as_deref())?,
        number: parse_port(Some(port.port))?,
        node_port: parse_port(port.node_port),
    })
}

fn traffic_policy(name: Option<&str>) -> TrafficPolicy {
    if name == Some("Local") {
        TrafficPolicy::Local
    } else {
        TrafficPolicy::Cluster
    }
}

fn affinity_timeout_seconds(spec: &api::ServiceSpec) -> Option<u32> {
    let configured = || {
        spec.session_affinity_config
            .as_ref()?
            .client_ip
            .as_ref()?
            .timeout_seconds?
            .try_into()
            .ok()
    };
    (spec.session_affinity.as_deref() == Some("ClientIP"))
        .then(|| configured().unwrap_or(DEFAULT_AFFINITY_TIMEOUT_SECONDS))
}
