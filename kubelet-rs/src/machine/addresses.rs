//! The node's own IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use k8s_openapi::api::core::v1::Node;

use crate::config::Config;

/// Addresses that are reserved for documentation, and so are reached by the default route. Nothing is sent to them.
const ELSEWHERE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("--node-ip: {0} is not an address of this machine, or is a loopback or link-local one")]
    NotOurs(IpAddr),
    #[error(
        "cannot find this node's address: its name does not resolve to one and it has no default route; give --node-ip"
    )]
    Unknown,
}

/// Those given, else the one that the node's name resolves to, else that of the default route.
/// An unspecified `--node-ip` only says which family to prefer.
pub(crate) async fn find(config: &Config) -> Result<Vec<IpAddr>, Error> {
    let given: Vec<_> = config
        .node_ips
        .iter()
        .copied()
        .filter(|ip| !ip.is_unspecified())
        .collect();
    if !given.is_empty() {
        return given
            .iter()
            .find(|ip| !is_ours(**ip))
            .map_or(Ok(given.clone()), |ip| Err(Error::NotOurs(*ip)));
    }
    let prefers_ipv6 = config.node_ips.first().is_some_and(IpAddr::is_ipv6);
    let preferred = |ips: Vec<IpAddr>| {
        ips.into_iter()
            .filter(|ip| is_ours(*ip))
            .min_by_key(|ip| ip.is_ipv6() != prefers_ipv6)
    };
    let by_name = tokio::net::lookup_host((config.node_name.as_str(), 0))
        .await
        .into_iter()
        .flatten()
        .map(|address| address.ip());
    let found = preferred(by_name.collect())
        .or_else(|| preferred(ELSEWHERE.into_iter().filter_map(source_for).collect()));
    Ok(vec![found.ok_or(Error::Unknown)?])
}

/// The first internal address, else the first external one, and then the first of the other family.
pub(crate) fn given_by_cloud(node: &Node) -> Option<Vec<IpAddr>> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    let of_kind = |kind| {
        addresses
            .iter()
            .filter(move |address| address.type_ == kind)
            .filter_map(|address| address.address.parse().ok())
    };
    let mut ips = of_kind("InternalIP").chain(of_kind("ExternalIP"));
    let first: IpAddr = ips.next()?;
    Some(
        [first]
            .into_iter()
            .chain(ips.find(|ip| ip.is_ipv6() != first.is_ipv6()))
            .collect(),
    )
}

fn is_ours(ip: IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let interfaces = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(|interface| interface.address);
    let mut own = interfaces.filter_map(|own| {
        own.as_sockaddr_in()
            .map(|v4| IpAddr::from(v4.ip()))
            .or(own.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    !ip.is_loopback() && !is_link_local && own.any(|own| own == ip)
}

fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv6() {
        "[::]:0"
    } else {
        "0.0.0.0:0"
    })
    .ok()?;
    socket
        .connect((destination, 9))
        .and_then(|()| socket.local_addr())
        .ok()
        .map(|address| address.ip())
}
