//! Which of a Service port's endpoints get traffic.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Backend, Target};
use crate::model::{Endpoint, Family, Policy, Port, Slice};

/// The endpoints of one Service port in one family, each with its own port number.
pub(super) struct Candidates<'a> {
    endpoints: Vec<(&'a Endpoint, u16)>,
    zone: Option<&'a str>,
}

impl<'a> Candidates<'a> {
    pub fn new(slices: &[&'a Slice], port: &Port, family: Family, zone: Option<&'a str>) -> Self {
        let offering = slices
            .iter()
            .filter_map(|slice| Some((*slice, slice.target_port(port)?)));
        let all = offering.flat_map(|(slice, number)| {
            slice
                .endpoints
                .iter()
                .map(move |endpoint| (endpoint, number))
        });
        Self {
            endpoints: all
                .filter(|(endpoint, _)| family.has(endpoint.ip))
                .collect(),
            zone,
        }
    }

    /// The ready endpoints that the policy allows, or else those that still serve while they terminate.
    pub fn target(&self, policy: Policy) -> Target {
        let allowed = |endpoint: &Endpoint| policy == Policy::Cluster || is_local(endpoint);
        let mut backends = match policy {
            Policy::Cluster => self.nearest_ready(),
            Policy::Local => self.select(|endpoint| endpoint.ready && allowed(endpoint)),
        };
        if backends.is_empty() {
            backends = self.select(|endpoint| is_draining(endpoint) && allowed(endpoint));
        }
        if !backends.is_empty() {
            Target::Backends(backends)
        } else if self
            .endpoints
            .iter()
            .any(|(endpoint, _)| endpoint.ready || is_draining(endpoint))
        {
            Target::Drop
        } else {
            Target::Refuse
        }
    }

    pub fn serving(&self) -> Arc<[Backend]> {
        self.select(|endpoint| endpoint.ready || endpoint.serving)
    }

    pub fn ready_here(&self) -> impl Iterator<Item = IpAddr> {
        self.ready()
            .filter(|endpoint| is_local(endpoint))
            .map(|endpoint| endpoint.ip)
    }

    /// Hints count only when every ready endpoint has one, and one of them is for us.
    fn nearest_ready(&self) -> Arc<[Backend]> {
        let for_node = |endpoint: &Endpoint| endpoint.hinted_here == Some(true);
        let for_zone = |endpoint: &Endpoint| {
            endpoint
                .zone_hints
                .iter()
                .any(|zone| Some(&**zone) == self.zone)
        };
        if self.ready().all(|endpoint| endpoint.hinted_here.is_some()) && self.ready().any(for_node)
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

    /// An endpoint that is moving between slices is in both for a while, and must not get twice the traffic.
    fn select(&self, wanted: impl Fn(&Endpoint) -> bool) -> Arc<[Backend]> {
        let chosen = self
            .endpoints
            .iter()
            .filter(|(endpoint, _)| wanted(endpoint));
        let mut backends: Vec<_> = chosen
            .map(|(endpoint, port)| Backend {
                ip: endpoint.ip,
                port: *port,
                hairpin: endpoint.local != Some(false),
            })
            .collect();
        backends.sort_unstable_by_key(|backend| (backend.ip, backend.port, !backend.hairpin));
        backends.dedup_by_key(|backend| backend.socket());
        backends.into()
    }
}

/// The endpoints of a Service port that a target does without, each with the reason.
pub(crate) fn left_out(
    slices: &[&Slice],
    port: &Port,
    family: Family,
    target: &Target,
    policy: Policy,
) -> Vec<(IpAddr, String)> {
    let reason = |slice: &Slice, endpoint: &Endpoint| match slice.target_port(port) {
        None => format!(
            "has no {} port for the Service's port {}",
            port.protocol, port.number
        ),
        _ if policy == Policy::Local && !is_local(endpoint) => {
            "is on another node, and the traffic policy is Local".into()
        }
        _ if endpoint.terminating => "is terminating".into(),
        _ if !endpoint.ready => "is not ready".into(),
        _ => "is hinted for another node or zone".into(),
    };
    let used: HashSet<_> = target.backends().iter().map(|backend| backend.ip).collect();
    let all = slices.iter().flat_map(|slice| {
        slice
            .endpoints
            .iter()
            .map(move |endpoint| (*slice, endpoint))
    });
    let unused =
        all.filter(|(_, endpoint)| family.has(endpoint.ip) && !used.contains(&endpoint.ip));
    unused
        .map(|(slice, endpoint)| (endpoint.ip, reason(slice, endpoint)))
        .collect()
}

fn is_local(endpoint: &Endpoint) -> bool {
    endpoint.local == Some(true)
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.serving && endpoint.terminating
}
