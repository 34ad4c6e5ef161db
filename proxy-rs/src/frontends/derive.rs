//! From a Service, its slices and the node to its frontends.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::selection::Candidates;
use super::{Address, Affinity, Backend, Frontend, Kind, Masquerade, Target};
use crate::model::{Family, Policy, Port, Protocol, Service, Slice};

/// What frontends depend on, of the node and its configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Here {
    pub families: Vec<Family>,
    pub zone: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub masquerade_all: bool,
}

/// A Service's frontends, one for each address, sorted by address.
pub(crate) fn derive(service: &Service, slices: &[&Slice], here: &Here) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for &cluster_ip in service
        .cluster_ips
        .iter()
        .filter(|ip| here.families.contains(&Family::of(**ip)))
    {
        let family = Family::of(cluster_ip);
        let mut ready_here = BTreeSet::new();
        for port in &service.ports {
            let candidates = Candidates::new(slices, port, family, here.zone.as_deref());
            let internal = internal(service, cluster_ip, port, &candidates, here);
            frontends.extend(external(service, port, &internal, &candidates, here));
            frontends.push(internal);
            ready_here.extend(candidates.ready_here());
        }
        frontends.extend(health_check(service, family, ready_here));
    }
    frontends.sort_by_key(|frontend| (frontend.address, frontend.kind));
    frontends.dedup_by_key(|frontend| frontend.address);
    frontends
}

fn internal(
    service: &Service,
    ip: IpAddr,
    port: &Port,
    candidates: &Candidates<'_>,
    here: &Here,
) -> Frontend {
    let address = Address {
        ip,
        port: port.number,
        protocol: port.protocol,
    };
    Frontend {
        service: service.identity.clone(),
        kind: Kind::ClusterIp,
        address,
        target: candidates.target(service.internal_policy),
        outside: None,
        masquerade: if here.masquerade_all {
            Masquerade::Always
        } else {
            Masquerade::UnlessPod
        },
        sources: Arc::default(),
        affinity: service.affinity_seconds.map(|seconds| Affinity {
            port: address,
            internal_policy: service.internal_policy,
            seconds,
        }),
        serving: if port.protocol == Protocol::Udp {
            candidates.serving()
        } else {
            Arc::default()
        },
    }
}

fn external(
    service: &Service,
    port: &Port,
    internal: &Frontend,
    candidates: &Candidates<'_>,
    here: &Here,
) -> Vec<Frontend> {
    let family = internal.address.family();
    let node_port = port
        .node_port
        .map(|number| (Kind::NodePort, family.unspecified(), number));
    let balancers = service
        .load_balancer_ips
        .iter()
        .map(|ip| (Kind::LoadBalancer, *ip, port.number));
    let others = service
        .external_ips
        .iter()
        .map(|ip| (Kind::ExternalIp, *ip, port.number));
    let addresses: Vec<_> = balancers
        .chain(others)
        .chain(node_port)
        .filter(|(_, ip, _)| family.has(*ip))
        .collect();
    if addresses.is_empty() {
        return Vec::new();
    }
    // Pods and the node are served as a load balancer would serve them: by any node's endpoints.
    let target = candidates.target(Policy::Cluster);
    let (outside, masquerade) = match service.external_policy {
        Policy::Cluster => (None, Masquerade::Always),
        Policy::Local => (Some(candidates.target(Policy::Local)), Masquerade::FromNode),
    };
    let frontend = |(kind, ip, number)| Frontend {
        kind,
        address: Address {
            ip,
            port: number,
            protocol: port.protocol,
        },
        target: target.clone(),
        outside: outside.clone().filter(|outside| *outside != target),
        masquerade,
        sources: if kind == Kind::LoadBalancer {
            allowed_sources(service, ip, here)
        } else {
            Arc::default()
        },
        ..internal.clone()
    };
    addresses.into_iter().map(frontend).collect()
}

fn allowed_sources(service: &Service, balancer: IpAddr, here: &Here) -> Arc<[IpNet]> {
    let family = Family::of(balancer);
    let mut ranges: Vec<_> = service
        .source_ranges
        .iter()
        .copied()
        .filter(|range| family.has(range.addr()))
        .collect();
    // Some clouds assign the balancer's address to the node, whose own connections to it then come from it.
    if here
        .addresses
        .iter()
        .any(|ip| ranges.iter().any(|range| range.contains(ip)))
    {
        ranges.push(balancer.into());
    }
    IpNet::aggregate(&ranges).into()
}

fn health_check(
    service: &Service,
    family: Family,
    ready_here: BTreeSet<IpAddr>,
) -> Option<Frontend> {
    let port = service
        .health_check_port
        .filter(|_| service.external_policy == Policy::Local)?;
    let backends: Arc<[_]> = ready_here
        .into_iter()
        .map(|ip| Backend {
            ip,
            port: 0,
            hairpin: false,
        })
        .collect();
    Some(Frontend {
        service: service.identity.clone(),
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
