//! Selects a Service port's endpoints by conditions, traffic policy and hints, as upstream's `CategorizeEndpoints`.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use component::features::{Features, Gate};

use super::frontend::{Backend, Target};
use crate::model::{Endpoint, EndpointSlice, IpFamily, Protocol, ServicePort, TrafficPolicy};

/// The endpoints of one Service port in one IP family, each with its target port.
pub(super) struct PortEndpoints<'a> {
    endpoints: Vec<(&'a Endpoint, u16)>,
    zone: Option<&'a str>,
    follows_node_hints: bool,
}

impl<'a> PortEndpoints<'a> {
    pub fn new(
        slices: &[&'a EndpointSlice],
        port: &ServicePort,
        family: IpFamily,
        zone: Option<&'a str>,
        features: Features,
    ) -> Self {
        let slices_with_port = slices
            .iter()
            .filter_map(|slice| Some((*slice, slice.target_port(port)?)));
        let all = slices_with_port.flat_map(|(slice, number)| {
            slice
                .endpoints
                .iter()
                .map(move |endpoint| (endpoint, number))
        });
        Self {
            endpoints: all
                .filter(|(endpoint, _)| family.contains(endpoint.ip))
                .collect(),
            zone,
            follows_node_hints: features.enabled(Gate::PreferSameTrafficDistribution),
        }
    }

    /// Uses the ready endpoints that the policy allows. If there are none, falls back to serving, terminating
    /// endpoints.
    pub fn target(&self, policy: TrafficPolicy) -> Target {
        let allowed = |endpoint: &Endpoint| policy == TrafficPolicy::Cluster || is_local(endpoint);
        let mut backends = match policy {
            TrafficPolicy::Cluster => self.ready_by_hints(),
            TrafficPolicy::Local => self.select(|endpoint| endpoint.ready && allowed(endpoint)),
        };
        if backends.is_empty() {
            backends =
                self.select(|endpoint| is_serving_terminating(endpoint) && allowed(endpoint));
        }
        if !backends.is_empty() {
            Target::Backends(backends)
        } else if self
            .endpoints
            .iter()
            .any(|(endpoint, _)| endpoint.ready || is_serving_terminating(endpoint))
        {
            Target::Drop
        } else {
            Target::Reject
        }
    }

    pub fn serving(&self) -> Arc<[Backend]> {
        self.select(|endpoint| endpoint.ready || endpoint.serving)
    }

    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.ready()
            .filter(|endpoint| is_local(endpoint))
            .map(|endpoint| endpoint.ip)
    }

    /// Node hints apply if every ready endpoint has them and one names this node. Otherwise zone hints apply on the
    /// same conditions. Otherwise every ready endpoint is used.
    fn ready_by_hints(&self) -> Arc<[Backend]> {
        let for_node = |endpoint: &Endpoint| endpoint.hinted_for_node == Some(true);
        let for_zone = |endpoint: &Endpoint| {
            endpoint
                .zone_hints
                .iter()
                .any(|zone| Some(&**zone) == self.zone)
        };
        if self.follows_node_hints
            && self
                .ready()
                .all(|endpoint| endpoint.hinted_for_node.is_some())
            && self.ready().any(for_node)
        {
            self.select(|endpoint| endpoint.ready && for_node(endpoint))
        } else if self.ready().all(|endpoint| !endpoint.zone_hints.is_empty())
            && self.ready().any(for_zone)
        {
            self.select(|endpoint| endpoint.ready && for_zone(endpoint))
        } else {
            self.select(|endpoint| endpoint.ready)
        }
    }

    fn ready(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints
            .iter()
            .map(|(endpoint, _)| *endpoint)
            .filter(|endpoint| endpoint.ready)
    }

    /// Sorts, and removes duplicates: an endpoint that is moving between slices is briefly in both.
    fn select(&self, predicate: impl Fn(&Endpoint) -> bool) -> Arc<[Backend]> {
        let chosen = self
            .endpoints
            .iter()
            .filter(|(endpoint, _)| predicate(endpoint));
        let mut backends: Vec<_> = chosen
            .map(|(endpoint, port)| Backend {
                ip: endpoint.ip,
                port: *port,
                needs_hairpin: endpoint.is_local != Some(false),
            })
            .collect();
        backends.sort_unstable_by_key(|backend| (backend.ip, backend.port, !backend.needs_hairpin));
        backends.dedup_by_key(|backend| backend.socket_addr());
        backends.into()
    }
}

/// Why an endpoint gets no new connections. It is displayed as a predicate, such as "is not ready".
pub(crate) enum UnusedReason {
    NoTargetPort {
        protocol: Protocol,
        service_port: u16,
    },
    NotLocal,
    Terminating,
    NotReady,
    HintedElsewhere,
}

impl fmt::Display for UnusedReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoTargetPort {
                protocol,
                service_port,
            } => write!(
                f,
                "has no {protocol} port for the Service's port {service_port}"
            ),
            Self::NotLocal => f.write_str("is on another node, and the traffic policy is Local"),
            Self::Terminating => f.write_str("is terminating"),
            Self::NotReady => f.write_str("is not ready"),
            Self::HintedElsewhere => f.write_str("is hinted for another node or zone"),
        }
    }
}

/// The endpoints of a Service port that are not among a target's backends, each with the reason.
pub(crate) fn unused_endpoints(
    slices: &[&EndpointSlice],
    port: &ServicePort,
    family: IpFamily,
    target: &Target,
    policy: TrafficPolicy,
) -> Vec<(IpAddr, UnusedReason)> {
    let reason = |slice: &EndpointSlice, endpoint: &Endpoint| match slice.target_port(port) {
        None => UnusedReason::NoTargetPort {
            protocol: port.protocol,
            service_port: port.number,
        },
        _ if policy == TrafficPolicy::Local && !is_local(endpoint) => UnusedReason::NotLocal,
        _ if endpoint.terminating => UnusedReason::Terminating,
        _ if !endpoint.ready => UnusedReason::NotReady,
        _ => UnusedReason::HintedElsewhere,
    };
    let used: HashSet<_> = target.backends().iter().map(|backend| backend.ip).collect();
    let all = slices.iter().flat_map(|slice| {
        slice
            .endpoints
            .iter()
            .map(move |endpoint| (*slice, endpoint))
    });
    let unused =
        all.filter(|(_, endpoint)| family.contains(endpoint.ip) && !used.contains(&endpoint.ip));
    unused
        .map(|(slice, endpoint)| (endpoint.ip, reason(slice, endpoint)))
        .collect()
}

fn is_local(endpoint: &Endpoint) -> bool {
    endpoint.is_local == Some(true)
}

fn is_serving_terminating(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}
