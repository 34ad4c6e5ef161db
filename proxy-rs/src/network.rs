//! What the rules depend on besides frontends: how the node's network is laid out.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::Family;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Network {
    /// At most one applies to a family. With none, no client counts as a pod, and none as a stranger.
    pub pods: Vec<PodTraffic>,
    /// Node ports are served on those of the node's addresses that are in these ranges.
    pub node_port_ranges: Vec<IpNet>,
    /// Whether that includes IPv4's loopback addresses.
    pub loopback_node_ports: bool,
    /// The packet mark that asks for masquerading.
    pub mark: u32,
    /// Whether conntrack accepts TCP segments outside the window, which it would otherwise pass untranslated.
    pub tcp_is_liberal: bool,
}

/// How a packet from a pod is recognised.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PodTraffic {
    Range(IpNet),
    Interface(String),
    InterfacePrefix(String),
}

impl Network {
    pub fn pod_traffic(&self, family: Family) -> Option<&PodTraffic> {
        self.pods
            .iter()
            .find(|pods| !matches!(pods, PodTraffic::Range(range) if !family.has(range.addr())))
    }

    pub fn node_port_ranges(&self, family: Family) -> impl Iterator<Item = IpNet> {
        self.node_port_ranges
            .iter()
            .copied()
            .filter(move |range| family.has(range.addr()))
    }
}

/// The addresses of the node's interfaces.
pub(crate) fn local_addresses() -> io::Result<Vec<IpAddr>> {
    let ip = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address?;
        address
            .as_sockaddr_in()
            .map(|v4| v4.ip().into())
            .or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(ip).collect())
}

/// The families that this kernel has.
pub(crate) fn families() -> Vec<Family> {
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    Family::BOTH
        .into_iter()
        .filter(|family| *family == Family::V4 || has_ipv6)
        .collect()
}
