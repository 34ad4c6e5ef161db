//! Derives a Service's frontends from the Service, its EndpointSlices and the local node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::frontend::{Address, Affinity, Backend, Frontend, Kind, Masquerade, Target};
use super::topology::PortEndpoints;
use crate::model::{EndpointSlice, Family, Protocol, Service, ServicePort, TrafficPolicy};

/// The properties of the proxy's node, and the settings, that frontends depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Here {
    pub families: Vec<Family>,
    pub zone: Option<String>,
    /// The node's primary IP in each family.
    pub addresses: Vec<IpAddr>,
    pub masquerade_all: bool,
}

/// A Service's frontends, one for each address, sorted by address.
pub(crate) fn derive(
    service: &Service,
    slices: &[&EndpointSlice],
    local_node: &Here,
) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for &cluster_ip in service
        .cluster_ips
        .iter()
        .filter(|ip| local_node.families.contains(&Family::of(**ip)))
    {
        let family = Family::of(cluster_ip);
        let mut local_ready_ips = BTreeSet::new();
        for port in &service.ports {
            let endpoints = PortEndpoints::new(slices, port, family, local_node.zone.as_deref());
            let internal = cluster_ip_frontend(service, cluster_ip, port, &endpoints, local_node);
            frontends.extend(external_frontends(
                service, port, &internal, &endpoints, local_node,
            ));
            frontends.push(internal);
            local_ready_ips.extend(endpoints.local_ready_ips());
        }
        frontends.extend(health_check_frontend(service, family, local_ready_ips));
    }
    frontends.sort_by_key(|frontend| (frontend.address, frontend.kind));
    frontends.dedup_by_key(|frontend| frontend.address);
    frontends
}

fn cluster_ip_frontend(
    service: &Service,
    ip: IpAddr,
    port: &ServicePort,
    endpoints: &PortEndpoints<'_>,
    local_node: &Here,
) -> Frontend {
    let address = Address {
        ip,
        port: port.number,
        protocol: port.protocol,
    };
    Frontend {
        service: service.reference.clone(),
        kind: Kind::ClusterIp,
        address,
        target: endpoints.target(service.internal_traffic_policy),
        outside: None,
        masquerade: if local_node.masquerade_all {
            Masquerade::Always
        } else {
            Masquerade::UnlessPod
        },
        sources: Arc::default(),
        affinity: service.affinity_timeout_seconds.map(|seconds| Affinity {
            port: address,
            internal_traffic_policy: service.internal_traffic_policy,
            seconds,
        }),
        serving: if port.protocol == Protocol::Udp {
            endpoints.serving()
        } else {
            Arc::default()
        },
    }
}

fn external_frontends(
    service: &Service,
    port: &ServicePort,
    internal: &Frontend,
    endpoints: &PortEndpoints<'_>,
    local_node: &Here,
) -> Vec<Frontend> {
    let family = internal.address.family();
    let node_port = port
        .node_port
        .map(|number| (Kind::NodePort, family.unspecified(), number));
    let load_balancer_ips = service
        .load_balancer_ips
        .iter()
        .map(|ip| (Kind::LoadBalancer, *ip, port.number));
    let external_ips = service
        .external_ips
        .iter()
        .map(|ip| (Kind::ExternalIp, *ip, port.number));
    let addresses: Vec<_> = load_balancer_ips
        .chain(external_ips)
        .chain(node_port)
        .filter(|(_, ip, _)| family.has(*ip))
        .collect();
    if addresses.is_empty() {
        return Vec::new();
    }
    // Traffic from pods and the node skips the external load balancer, which could have sent it to any node. So it may
    // use every endpoint, whatever the external traffic policy.
    let target = endpoints.target(TrafficPolicy::Cluster);
    let local_target = match service.external_traffic_policy {
        TrafficPolicy::Cluster => None,
        TrafficPolicy::Local => Some(endpoints.target(TrafficPolicy::Local)),
    };
    let masquerade = match service.external_traffic_policy {
        TrafficPolicy::Cluster => Masquerade::Always,
        TrafficPolicy::Local => Masquerade::FromNode,
    };
    let frontend = |(kind, ip, number)| Frontend {
        kind,
        address: Address {
            ip,
            port: number,
            protocol: port.protocol,
        },
        target: target.clone(),
        outside: local_target.clone().filter(|local| *local != target),
        masquerade,
        sources: if kind == Kind::LoadBalancer {
            allowed_source_ranges(service, ip, local_node)
        } else {
            Arc::default()
        },
        ..internal.clone()
    };
    addresses.into_iter().map(frontend).collect()
}

fn allowed_source_ranges(
    service: &Service,
    load_balancer_ip: IpAddr,
    local_node: &Here,
) -> Arc<[IpNet]> {
    let family = Family::of(load_balancer_ip);
    let mut ranges: Vec<_> = service
        .load_balancer_source_ranges
        .iter()
        .copied()
        .filter(|range| family.has(range.addr()))
        .collect();
    // Some clouds assign the load balancer's IP to the node, so the node's own connections to that IP also come from
    // it. If the node is allowed, allow that source too.
    if local_node
        .addresses
        .iter()
        .any(|ip| ranges.iter().any(|range| range.contains(ip)))
    {
        ranges.push(load_balancer_ip.into());
    }
    IpNet::aggregate(&ranges).into()
}

/// Its backends are only counted and never get traffic, so they have no port.
fn health_check_frontend(
    service: &Service,
    family: Family,
    local_ready_ips: BTreeSet<IpAddr>,
) -> Option<Frontend> {
    let port = service
        .health_check_node_port
        .filter(|_| service.external_traffic_policy == TrafficPolicy::Local)?;
    let backends: Arc<[_]> = local_ready_ips
        .into_iter()
        .map(|ip| Backend {
            ip,
            port: 0,
            hairpin: false,
        })
        .collect();
    Some(Frontend {
        service: service.reference.clone(),
        kind: Kind::HealthCheck,
        address: Address {
            ip: family.unspecified(),
            port,
            protocol: Protocol::Tcp,
        },
        target: if backends.is_empty() {
            Target::Drop
        } else {
            Target::Backends(backends)
        },
        outside: None,
        masquerade: Masquerade::FromNode,
        sources: Arc::default(),
        affinity: None,
        serving: Arc::default(),
    })
}
