//! The node's network settings and addresses, which the rules depend on in addition to the frontends.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::panic::resume_unwind;
use std::{io, thread};

use futures::{Stream, StreamExt};
use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use tokio::runtime;

use crate::model::IpFamily;
use crate::netlink::{Dump, retry_interrupted};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NetworkConfig {
    /// At most one applies to each family. With none, pods cannot be told from other clients.
    pub local_traffic_detectors: Vec<LocalTrafficDetector>,
    /// Node ports are served on those of the node's addresses that are in these ranges.
    pub node_port_cidrs: Vec<IpNet>,
    /// Whether node ports are also served on IPv4 loopback addresses.
    pub localhost_node_ports: bool,
    /// The packet mark that requests masquerading, from `--iptables-masquerade-bit`.
    pub masquerade_mark: u32,
    /// Whether conntrack accepts TCP segments outside the window, which it would otherwise pass untranslated.
    pub conntrack_tcp_be_liberal: bool,
}

/// How a packet from a pod is detected, as with upstream's `LocalTrafficDetector`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LocalTrafficDetector {
    Cidr(IpNet),
    BridgeInterface(String),
    InterfaceNamePrefix(String),
}

impl NetworkConfig {
    pub fn local_traffic_detector(&self, family: IpFamily) -> Option<&LocalTrafficDetector> {
        self.local_traffic_detectors
            .iter()
            .find(|detector| match detector {
                LocalTrafficDetector::Cidr(cidr) => family.contains(cidr.addr()),
                _ => true,
            })
    }

    pub fn node_port_cidrs(&self, family: IpFamily) -> impl Iterator<Item = IpNet> {
        self.node_port_cidrs
            .iter()
            .copied()
            .filter(move |cidr| family.contains(cidr.addr()))
    }
}

/// Lists the IP addresses of the node's interfaces. It blocks.
pub(crate) fn local_addresses() -> io::Result<Vec<IpAddr>> {
    merge_interrupted(|| block_on_own_thread(dump_addresses()))
}

/// If every dump is interrupted, returns the addresses that any of them showed. An address that has just been removed
/// does no harm, but a missing one would lose its health check node ports.
fn merge_interrupted(
    mut dump: impl FnMut() -> io::Result<Dump<Vec<IpAddr>>>,
) -> io::Result<Vec<IpAddr>> {
    let mut seen = BTreeSet::new();
    let last =
        retry_interrupted(|| dump().inspect(|dump| seen.extend(dump.value.iter().copied())))?;
    if last.is_interrupted {
        return Ok(seen.into_iter().collect());
    }
    Ok(last.value)
}

/// Runs `rtnetlink`'s async code for a blocking caller. The runtime gets a thread of its own, because tokio panics if
/// the caller's thread already runs one.
fn block_on_own_thread<T: Send>(
    future: impl Future<Output = io::Result<T>> + Send,
) -> io::Result<T> {
    let run = || {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(future)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, run)?;
        thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// Sends the request itself, because `Handle::address` hides the flags of the replies.
async fn dump_addresses() -> io::Result<Dump<Vec<IpAddr>>> {
    let (mut connection, mut handle, _notifications) = rtnetlink::new_connection()?;
    // `NLMSG_DONE` may be the only message that has `NLM_F_DUMP_INTR`.
    connection.set_forward_done(true);
    let mut request =
        NetlinkMessage::from(RouteNetlinkMessage::GetAddress(AddressMessage::default()));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    let replies = handle.request(request).map_err(io::Error::other)?;
    tokio::select! {
        dump = collect_addresses(replies) => dump,
        () = connection => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

async fn collect_addresses(
    mut replies: impl Stream<Item = NetlinkMessage<RouteNetlinkMessage>> + Unpin,
) -> io::Result<Dump<Vec<IpAddr>>> {
    let mut dump = Dump::<Vec<IpAddr>>::default();
    while let Some(reply) = replies.next().await {
        dump.is_interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
        match reply.payload {
            NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewAddress(message)) => {
                dump.value.extend(local_ip(&message))
            }
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            _ => {}
        }
    }
    Ok(dump)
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

/// The IP families that this kernel supports.
pub(crate) fn supported_ip_families() -> Vec<IpFamily> {
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    IpFamily::ALL
        .into_iter()
        .filter(|family| *family == IpFamily::V4 || has_ipv6)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interrupted_address_dumps_are_merged_only_if_none_completes() {
        let ip = |number| IpAddr::from([192, 0, 2, number]);
        let list = |interrupted_dumps| {
            let mut attempts = 0;
            let addresses = merge_interrupted(|| {
                attempts += 1;
                Ok(Dump {
                    value: vec![ip(attempts)],
                    is_interrupted: attempts <= interrupted_dumps,
                })
            });
            addresses.unwrap()
        };
        assert_eq!(list(1), [ip(2)]);
        assert_eq!(list(u8::MAX), [1, 2, 3, 4, 5].map(ip));
    }

    #[tokio::test]
    async fn blocking_on_an_async_worker_does_not_panic() {
        assert_eq!(block_on_own_thread(async { Ok(1) }).unwrap(), 1);
    }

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
