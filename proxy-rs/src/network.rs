//! The node's network settings and addresses, which the rules depend on in addition to the frontends.

use std::io;
use std::net::IpAddr;

use futures::{TryStreamExt, future};
use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use tokio::runtime;

use crate::model::Family;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Network {
    /// How to detect pod traffic. At most one applies to each family. With none, pods cannot be told from other clients.
    pub pods: Vec<PodTraffic>,
    /// Node ports are served on those of the node's addresses that are in these ranges.
    pub node_port_ranges: Vec<IpNet>,
    /// Whether node ports are also served on IPv4 loopback addresses.
    pub loopback_node_ports: bool,
    /// The packet mark that requests masquerading, from `--iptables-masquerade-bit`.
    pub mark: u32,
    /// Whether conntrack accepts TCP segments outside the window, which it would otherwise pass untranslated.
    pub tcp_is_liberal: bool,
}

/// How a packet from a pod is detected, as with upstream's `LocalTrafficDetector`.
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

/// Lists the IP addresses of the node's interfaces.
///
/// It blocks, and runs `rtnetlink` on a runtime of its own. From async code, call it through `component::blocking`,
/// since tokio panics at a nested runtime.
pub(crate) fn local_addresses() -> io::Result<Vec<IpAddr>> {
    let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(dump_addresses())
}

async fn dump_addresses() -> io::Result<Vec<IpAddr>> {
    let (connection, handle, _notifications) = rtnetlink::new_connection()?;
    let addresses = handle
        .address()
        .get()
        .execute()
        .try_filter_map(|message| future::ok(local_ip(&message)))
        .try_collect();
    tokio::select! {
        addresses = addresses => addresses.map_err(into_io_error),
        () = connection => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

/// On a point-to-point link, `IFA_ADDRESS` is the peer's address and `IFA_LOCAL` is ours. On other links, IPv6 has
/// only `IFA_ADDRESS`.
fn local_ip(message: &AddressMessage) -> Option<IpAddr> {
    let mut address = None;
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => return Some(*ip),
            AddressAttribute::Address(ip) => address = Some(*ip),
            _ => {}
        }
    }
    address
}

fn into_io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        error => io::Error::other(error),
    }
}

/// The IP families that this kernel supports.
pub(crate) fn families() -> Vec<Family> {
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    Family::BOTH
        .into_iter()
        .filter(|family| *family == Family::V4 || has_ipv6)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_of_a_point_to_point_link_is_not_a_local_address() {
        let address = "192.0.2.1".parse().unwrap();
        let local = "192.0.2.2".parse().unwrap();
        let mut message = AddressMessage::default();
        message.attributes.push(AddressAttribute::Address(address));
        assert_eq!(local_ip(&message), Some(address));
        message.attributes.push(AddressAttribute::Local(local));
        assert_eq!(local_ip(&message), Some(local));
    }
}
