//! Frontends: where each address of a Service leads, for each kind of client.
//!
//! [`derive`] holds all that Services mean. A data plane only writes its result down.

mod derive;
mod selection;
mod table;
#[cfg(test)]
pub(crate) mod tests;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(crate) use derive::{Here, derive};
use ipnet::IpNet;
pub(crate) use selection::left_out;
pub(crate) use table::{Change, Table};

use crate::model::{Family, Identity, Policy, Protocol, Service};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Frontend {
    pub service: Arc<Identity>,
    pub kind: Kind,
    pub address: Address,
    pub target: Target,
    /// The target of clients that are neither pods nor this node, where it differs.
    pub outside: Option<Target>,
    pub masquerade: Masquerade,
    /// If there are any, other clients are dropped.
    pub sources: Arc<[IpNet]>,
    pub affinity: Option<Affinity>,
    /// For UDP, the backends that may keep the flows they have, whether or not they get new ones. Sorted.
    pub serving: Arc<[Backend]>,
}

/// In order of precedence, for when two claim one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    ClusterIp,
    NodePort,
    /// The proxy itself answers here, with the number of the target's backends.
    HealthCheck,
    LoadBalancer,
    ExternalIp,
}

/// An unspecified IP stands for each of the node's addresses that serves node ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Address {
    pub ip: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// Sorted, and never empty.
    Backends(Arc<[Backend]>),
    /// There are endpoints, but none for this client on this node.
    Drop,
    /// There are no endpoints at all.
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Backend {
    pub ip: IpAddr,
    pub port: u16,
    /// It may be on this node, so it may be sent its own connection, which must then be masqueraded.
    pub hairpin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Masquerade {
    Always,
    /// Where the client can be told not to be a pod.
    UnlessPod,
    /// Where the client is the node itself.
    FromNode,
}

/// A client keeps its backend across all the frontends of one Service port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Affinity {
    /// The Service port's cluster address.
    pub port: Address,
    /// The traffic policy of that address.
    pub internal_policy: Policy,
    pub seconds: u32,
}

impl Frontend {
    /// The backends of every kind of client. One may come twice.
    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.target
            .backends()
            .iter()
            .chain(self.outside.iter().flat_map(Target::backends))
    }

    /// Each kind of client, with its target and the policy that chose it.
    pub fn targets(&self, service: &Service) -> Vec<(&'static str, &Target, Policy)> {
        let policy = if self.kind == Kind::ClusterIp {
            service.internal_policy
        } else {
            Policy::Cluster
        };
        let outside = self
            .outside
            .iter()
            .map(|target| ("clients from outside", target, Policy::Local));
        std::iter::once(("connections", &self.target, policy))
            .chain(outside)
            .collect()
    }

    pub fn hairpins(&self) -> impl Iterator<Item = IpAddr> {
        self.backends()
            .filter(|backend| backend.hairpin)
            .map(|backend| backend.ip)
    }
}

impl Address {
    pub fn family(self) -> Family {
        Family::of(self.ip)
    }

    pub fn is_node_port(self) -> bool {
        self.ip.is_unspecified()
    }

    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket(), self.protocol)
    }
}

impl Target {
    pub fn backends(&self) -> &[Backend] {
        match self {
            Self::Backends(backends) => backends,
            Self::Drop | Self::Refuse => &[],
        }
    }
}

impl Backend {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl Affinity {
    /// Names the clients that are bound to a backend, the same way at every start.
    pub fn key(self, backend: &Backend) -> String {
        format!("{} {} {}", self.port, backend.socket(), self.seconds)
    }
}
