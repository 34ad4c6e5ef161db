//! Chooses the node's IP addresses.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::Tasks;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;

use super::netlink::{self, DefaultRoute, InterfaceAddress, IpFamily, LOOPBACK_INDEX};
use crate::config::Config;

const CHECK_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Error {
    #[error("--node-ip: {0} is not an address of this machine, or is a loopback or link-local one")]
    NotOnHost(IpAddr),
    #[error(
        "cannot find this node's address: its name does not resolve to one and it has no default route; give --node-ip"
    )]
    NotFound,
}

/// Checks periodically, since DHCP may assign an address late or change it. While none is found, the last one is kept.
pub(crate) async fn watch(tasks: &Tasks, config: Arc<Config>) -> watch::Receiver<Vec<IpAddr>> {
    let mut last = find(&config).await;
    let (sender, receiver) = watch::channel(last.clone().unwrap_or_default());
    tasks.spawn("node-addresses", async move {
        loop {
            match &last {
                Ok(ips) => {
                    sender.send_replace(ips.clone());
                }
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

/// As upstream's `NodeAddress` setter, in order of preference: `--node-ip`, the node's name if it is or resolves to
/// an address, and the address of the default route's interface. `--node-ip=::` or `0.0.0.0` only prefers a family.
async fn find(config: &Config) -> Result<Vec<IpAddr>, Error> {
    let mut addresses = empty_on_error(netlink::interface_addresses().await);
    addresses.retain(|address| is_global(address.ip));
    let is_on_host = |ip: &IpAddr| addresses.iter().any(|address| address.ip == *ip);
    let configured: Vec<_> = config
        .node_ips
        .iter()
        .copied()
        .filter(|ip| !ip.is_unspecified())
        .collect();
    if let Some(ip) = configured.iter().find(|ip| !is_on_host(ip)) {
        return Err(Error::NotOnHost(*ip));
    } else if !configured.is_empty() {
        return Ok(configured);
    } else if let Ok(ip) = config.node_name.parse() {
        return Ok(vec![ip]);
    }
    let [preferred, other] = match config.node_ips.first() {
        Some(IpAddr::V6(_)) => [IpFamily::V6, IpFamily::V4],
        _ => [IpFamily::V4, IpFamily::V6],
    };
    let resolved = tokio::net::lookup_host((config.node_name.as_str(), 0)).await;
    let by_name = resolved
        .into_iter()
        .flatten()
        .map(|address| address.ip())
        .filter(is_on_host);
    if let Some(ip) = by_name.min_by_key(|ip| IpFamily::of(*ip) != preferred) {
        return Ok(vec![ip]);
    }
    for family in [preferred, other] {
        let routes = empty_on_error(netlink::default_routes(family).await);
        if let Some(ip) = by_default_route(&addresses, &routes, family) {
            return Ok(vec![ip]);
        }
    }
    Err(Error::NotFound)
}

/// Logs at debug level, because this repeats at every check. [`watch`] warns once if no address is found.
fn empty_on_error<T>(result: Result<Vec<T>, netlink::Error>) -> Vec<T> {
    result.unwrap_or_else(|error| {
        tracing::debug!(%error, "cannot read the node's network configuration");
        Vec::new()
    })
}

/// The node's IPs from the addresses that a cloud provider has set: the first `InternalIP`, or else the first
/// `ExternalIP`, followed by the first address of the other family.
pub(crate) fn from_cloud_provider(node: &Node) -> Option<Vec<IpAddr>> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    let of_type = |address_type| {
        addresses
            .iter()
            .filter(move |address| address.type_ == address_type)
            .filter_map(|address| address.address.parse().ok())
    };
    let mut ips = of_type("InternalIP").chain(of_type("ExternalIP"));
    let first: IpAddr = ips.next()?;
    Some(
        [first]
            .into_iter()
            .chain(ips.find(|ip| ip.is_ipv6() != first.is_ipv6()))
            .collect(),
    )
}

fn is_global(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    }
}

/// As upstream's `chooseHostInterfaceFromRoute`: the first address of a default route's interface, or else of `lo`,
/// where routed networks keep the node's address. A route's preferred source is ignored.
fn by_default_route(
    addresses: &[InterfaceAddress],
    routes: &[DefaultRoute],
    family: IpFamily,
) -> Option<IpAddr> {
    let first_address = |interface_index| {
        addresses
            .iter()
            .filter(|address| address.interface_index == interface_index && !address.is_alias)
            .map(|address| address.ip)
            .find(|ip| IpFamily::of(*ip) == family)
    };
    routes.iter().find_map(|route| {
        route
            .interface_index
            .and_then(first_address)
            .or_else(|| first_address(LOOPBACK_INDEX))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_routes_interface_gives_the_address_or_else_loopback() {
        const ETH0: u32 = 2;
        const WG0: u32 = 3;
        let addresses = [
            (WG0, "10.0.0.9"),
            (ETH0, "192.0.2.7"),
            (LOOPBACK_INDEX, "2001:db8::1"),
        ];
        let addresses = addresses.map(|(interface_index, ip)| InterfaceAddress {
            ip: ip.parse().unwrap(),
            interface_index,
            is_alias: false,
        });
        let routes = [DefaultRoute {
            interface_index: Some(ETH0),
        }];
        assert_eq!(
            by_default_route(&addresses, &routes, IpFamily::V4),
            Some(addresses[1].ip)
        );
        assert_eq!(
            by_default_route(&addresses, &routes, IpFamily::V6),
            Some(addresses[2].ip)
        );
        assert_eq!(by_default_route(&addresses, &[], IpFamily::V4), None);
    }
}
