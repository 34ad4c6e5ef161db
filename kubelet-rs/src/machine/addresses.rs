//! The node's own IP addresses.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::Tasks;
use k8s_openapi::api::core::v1::Node;
use nix::net::if_::InterfaceFlags;
use tokio::sync::watch;

use crate::config::Config;

const CHECK_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Error {
    #[error("--node-ip: {0} is not an address of this machine, or is a loopback or link-local one")]
    NotOurs(IpAddr),
    #[error(
        "cannot find this node's address: its name does not resolve to one and it has no default route; give --node-ip"
    )]
    Unknown,
}

/// Looks again and again, since DHCP may bring an address late or change it. While there is none, the last stands.
pub(crate) async fn watch(tasks: &Tasks, config: Arc<Config>) -> watch::Receiver<Vec<IpAddr>> {
    let mut last = find(&config).await;
    let (sender, receiver) = watch::channel(last.clone().unwrap_or_default());
    tasks.spawn("node-addresses", async move {
        loop {
            match &last {
                Ok(ips) => _ = sender.send_replace(ips.clone()),
                Err(error) => tracing::warn!("{error}"),
            }
            last = loop {
                tokio::time::sleep(CHECK_PERIOD).await;
                let found = find(&config).await;
                if found != last {
                    break found;
                }
            };
        }
    });
    receiver
}

/// Those given, else the one that the node's name is or resolves to, else that of the default route.
/// An unspecified `--node-ip` only says which family to prefer.
pub(crate) async fn find(config: &Config) -> Result<Vec<IpAddr>, Error> {
    let own = tokio::task::spawn_blocking(global_addresses)
        .await
        .unwrap_or_default();
    let is_ours = |ip: &IpAddr| own.iter().any(|(_, own)| own == ip);
    let given: Vec<_> = config
        .node_ips
        .iter()
        .copied()
        .filter(|ip| !ip.is_unspecified())
        .collect();
    if let Some(foreign) = given.iter().find(|ip| !is_ours(ip)) {
        return Err(Error::NotOurs(*foreign));
    } else if !given.is_empty() {
        return Ok(given);
    } else if let Ok(ip) = config.node_name.parse() {
        return Ok(vec![ip]);
    }
    let prefers_ipv6 = config.node_ips.first().is_some_and(IpAddr::is_ipv6);
    let resolved = tokio::net::lookup_host((config.node_name.as_str(), 0)).await;
    let by_name = resolved
        .into_iter()
        .flatten()
        .map(|address| address.ip())
        .filter(is_ours);
    if let Some(ip) = by_name.min_by_key(|ip| ip.is_ipv6() != prefers_ipv6) {
        return Ok(vec![ip]);
    }
    for is_ipv6 in [prefers_ipv6, !prefers_ipv6] {
        let table = if is_ipv6 {
            "/proc/net/ipv6_route"
        } else {
            "/proc/net/route"
        };
        let routes = tokio::fs::read_to_string(table).await.unwrap_or_default();
        if let Some(ip) = by_default_route(&own, &routes, is_ipv6) {
            return Ok(vec![ip]);
        }
    }
    Err(Error::Unknown)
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

/// The addresses of interfaces that are up, each with its interface's name. None is only for loopback or its link.
fn global_addresses() -> Vec<(String, IpAddr)> {
    let is_global = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let global = entries
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|entry| {
            let address = entry.address?;
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            let ip = v4
                .or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
                .filter(is_global)?;
            Some((entry.interface_name, ip))
        });
    global.collect()
}

/// As upstream's `chooseHostInterfaceFromRoute`: the first address of a default route's interface, or else of
/// loopback, where routed fabrics keep it. A route's source and policy routing, as of a VPN, do not count.
fn by_default_route(own: &[(String, IpAddr)], routes: &str, is_ipv6: bool) -> Option<IpAddr> {
    let is_zero = |field: &str| field.bytes().all(|digit| digit == b'0');
    let interface = |route: &str| match route.split_whitespace().collect::<Vec<_>>()[..] {
        [destination, _, _, _, gateway, .., name] if is_ipv6 => {
            (is_zero(destination) && !is_zero(gateway)).then(|| name.to_owned())
        }
        [name, destination, ..] => is_zero(destination).then(|| name.to_owned()),
        _ => None,
    };
    let address_of = |name: &str| {
        own.iter()
            .find(|(owner, ip)| owner == name && ip.is_ipv6() == is_ipv6)
            .map(|(_, ip)| *ip)
    };
    routes
        .lines()
        .filter_map(interface)
        .find_map(|name| address_of(&name).or_else(|| address_of("lo")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_routes_interface_gives_the_address_or_else_loopback() {
        let own = [
            ("wg0", "10.0.0.9"),
            ("eth0", "192.0.2.7"),
            ("lo", "2001:db8::1"),
        ];
        let own = own.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        let v4 = "Iface\tDestination\tGateway\nwg0\t0000000A\t00000000\neth0\t00000000\t010200C0\n";
        assert_eq!(by_default_route(&own, v4, false), Some(own[1].1));
        let v6 = "00 00 00 00 fe8001 00000400 00000001 00000000 00000003 eth0\n";
        assert_eq!(by_default_route(&own, v6, true), Some(own[2].1));
        assert_eq!(by_default_route(&own, "Iface\tDestination\n", false), None);
    }
}
