//! Derives a Service's frontends from the Service, its EndpointSlices and the local node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use component::features::{Features, Gate};

use super::frontend::{
    Backend, Frontend, FrontendAddress, FrontendKind, Masquerade, SessionAffinity, Target,
};
use super::topology::PortEndpoints;
use crate::model::{
    Algorithm, EndpointSlice, IpFamily, Protocol, Service, ServicePort, TrafficPolicy,
};

/// The properties of the proxy's node, and the settings, that frontends depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LocalNode {
    pub families: Vec<IpFamily>,
    pub zone: Option<String>,
    /// The node's primary IP in each family.
    pub node_ips: Vec<IpAddr>,
    pub masquerade_all: bool,
    pub default_algorithm: Algorithm,
    pub features: Features,
}

/// A Service's frontends, one for each address, sorted by address.
pub(crate) fn derive(
    service: &Service,
    slices: &[&EndpointSlice],
    local_node: &LocalNode,
) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for &cluster_ip in service
        .cluster_ips
        .iter()
        .filter(|ip| local_node.families.contains(&IpFamily::of(**ip)))
    {
        let family = IpFamily::of(cluster_ip);
        let mut local_ready_ips = BTreeSet::new();
        for port in &service.ports {
            let zone = local_node.zone.as_deref();
            let endpoints = PortEndpoints::new(slices, port, family, zone, local_node.features);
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
    local_node: &LocalNode,
) -> Frontend {
    let address = FrontendAddress {
        ip,
        port: port.number,
        protocol: port.protocol,
    };
    Frontend {
        service: service.reference.clone(),
        kind: FrontendKind::ClusterIp,
        address,
        target: endpoints.target(service.internal_traffic_policy),
        external_target: None,
        algorithm: match service.algorithm {
            Some(Ok(algorithm)) => algorithm,
            Some(Err(_)) | None => local_node.default_algorithm,
        },
        masquerade: if local_node.masquerade_all {
            Masquerade::Always
        } else {
            Masquerade::UnlessPod
        },
        source_ranges: Arc::default(),
        affinity: service
            .affinity_timeout_seconds
            .map(|timeout_seconds| SessionAffinity {
                cluster_address: address,
                timeout_seconds,
            }),
        equivalent_cluster_address: (service.internal_traffic_policy == TrafficPolicy::Cluster)
            .then_some(address),
        serving_backends: if port.protocol == Protocol::Udp {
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
    local_node: &LocalNode,
) -> Vec<Frontend> {
    let family = internal.address.family();
    let node_port = port
        .node_port
        .map(|number| (FrontendKind::NodePort, family.unspecified(), number));
    let load_balancer_ips = service
        .load_balancer_ips
        .iter()
        .map(|ip| (FrontendKind::LoadBalancer, *ip, port.number));
    let external_ips = service
        .external_ips
        .iter()
        .filter(|_| local_node.features.enabled(Gate::AllowServiceExternalIPs))
        .map(|ip| (FrontendKind::ExternalIp, *ip, port.number));
    let addresses: Vec<_> = load_balancer_ips
        .chain(external_ips)
        .chain(node_port)
        .filter(|(_, ip, _)| family.contains(*ip))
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
        address: FrontendAddress {
            ip,
            port: number,
            protocol: port.protocol,
        },
        target: target.clone(),
        external_target: local_target.clone().filter(|local| *local != target),
        masquerade,
        source_ranges: if kind == FrontendKind::LoadBalancer {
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
    local_node: &LocalNode,
) -> Arc<[IpNet]> {
    let family = IpFamily::of(load_balancer_ip);
    let mut ranges: Vec<_> = service
        .load_balancer_source_ranges
        .iter()
        .copied()
        .filter(|range| family.contains(range.addr()))
        .collect();
    if ranges.iter().any(|range| range.prefix_len() == 0) {
        return Arc::default();
    }
    // Some clouds assign the load balancer's IP to the node, so the node's own connections to that IP also come from
    // it. If the node is allowed, allow that source too.
    if local_node
        .node_ips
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
    family: IpFamily,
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
            needs_hairpin: false,
        })
        .collect();
    Some(Frontend {
        service: service.reference.clone(),
        kind: FrontendKind::HealthCheck,
        address: FrontendAddress {
            ip: family.unspecified(),
            port,
            protocol: Protocol::Tcp,
        },
        target: if backends.is_empty() {
            Target::Drop
        } else {
            Target::Backends(backends)
        },
        external_target: None,
        algorithm: Algorithm::default(),
        masquerade: Masquerade::FromNode,
        source_ranges: Arc::default(),
        affinity: None,
        equivalent_cluster_address: None,
        serving_backends: Arc::default(),
    })
}
