//! Removes the conntrack entries that would keep UDP flows away from their Service's present backends.
//!
//! An entry lasts for as long as its client keeps sending. Reading the kernel's table is slow, so it has a thread.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};

use crate::frontends::{Address, Backend, Change, Frontend};
use crate::metrics::METRICS;
use crate::model::{Family, Protocol};
use crate::netlink::{Socket, Value, Writer};
use crate::network::local_addresses;

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
/// The attributes of one end of a tuple: its IPv4 address, its IPv6 address and its port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];

/// For each address to be swept, the backends that may keep their flows.
type Sweep = HashMap<Address, Arc<[Backend]>>;

pub(crate) struct Sweeper(mpsc::Sender<Sweep>);

impl Sweeper {
    pub fn start() -> io::Result<Self> {
        let socket = Socket::open(0)?;
        let (sender, requests) = mpsc::channel::<Sweep>();
        std::thread::Builder::new().name("conntrack".into()).spawn(move || {
            while let Ok(mut sweep) = requests.recv() {
                sweep.extend(requests.try_iter().flatten());
                if let Err(error) = run(&socket, &sweep) {
                    tracing::error!(%error, "cannot clear conntrack entries; some UDP flows may keep their old backend");
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// Call this once the rules have changed, or a flow would be given its old backend again.
    pub fn sweep(&self, changes: &[Change]) {
        let serving = |frontend: &Arc<Frontend>| frontend.serving.clone();
        let udp = changes.iter().filter(|change| change.address.protocol == Protocol::Udp);
        let sweep: Sweep =
            udp.map(|change| (change.address, change.new.as_ref().map(serving).unwrap_or_default())).collect();
        if !sweep.is_empty() && self.0.send(sweep).is_err() {
            tracing::error!("the conntrack thread has ended");
        }
    }
}

/// Has the kernel load its conntrack module, if it has not yet.
pub(crate) fn load_module() -> io::Result<()> {
    const GET_STATISTICS: u16 = 0x105;
    let mut request = Writer::default();
    request.message(GET_STATISTICS, libc::NLM_F_ACK, Family::V4, |_| {});
    Socket::open(0)?.query(&request, |_| {})
}

fn run(socket: &Socket, sweep: &Sweep) -> io::Result<()> {
    let local = local_addresses()?;
    for family in Family::BOTH.into_iter().filter(|family| sweep.keys().any(|address| address.family() == *family)) {
        let mut deletions = Vec::new();
        socket.query(&list_udp(family), |entry| {
            if Flow::read(entry).is_some_and(|flow| flow.is_stale(sweep, &local)) {
                deletions.push(delete(family, entry));
            }
        })?;
        for deletion in deletions {
            match socket.execute(&deletion) {
                Ok(()) => METRICS.conntrack_deletions.with_label_values(&[family.to_string()]).inc(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

fn list_udp(family: Family) -> Writer {
    let mut request = Writer::default();
    request.message(GET, libc::NLM_F_DUMP, family, |body| {
        let udp = [Protocol::Udp as u8];
        body.nested(TUPLE_ORIGINAL, |tuple| tuple.nested(TUPLE_PROTOCOL, |part| part.bytes(PROTOCOL_NUMBER, &udp)));
        body.nested(FILTER, |filter| filter.bytes(FILTER_ORIGINAL, &FILTER_BY_PROTOCOL.to_ne_bytes()));
    });
    request
}

/// With the entry's id, the request spares a newer entry of the same flow.
fn delete(family: Family, entry: Value<'_>) -> Writer {
    let mut request = Writer::default();
    request.message(DELETE, 0, family, |body| {
        for (kind, value) in entry.attributes() {
            match kind {
                TUPLE_ORIGINAL => body.nested(kind, |tuple| tuple.raw(value.0)),
                ID | ZONE => body.bytes(kind, value.0),
                _ => continue,
            };
        }
    });
    request
}

struct Flow {
    asked_for: SocketAddr,
    sent_to: SocketAddr,
}

impl Flow {
    fn read(entry: Value<'_>) -> Option<Self> {
        let end = |tuple: u16, [v4, v6, port]: [u16; 3]| {
            let tuple = entry.get(tuple)?;
            let (ips, ports) = (tuple.get(TUPLE_IP)?, tuple.get(TUPLE_PROTOCOL)?);
            let ip = ips.array::<4>(v4).map(IpAddr::from).or_else(|| ips.array::<16>(v6).map(IpAddr::from))?;
            let is_udp = ports.array(PROTOCOL_NUMBER) == Some([Protocol::Udp as u8]);
            is_udp.then_some(SocketAddr::new(ip, u16::from_be_bytes(ports.array(port)?)))
        };
        Some(Self { asked_for: end(TUPLE_ORIGINAL, DESTINATION)?, sent_to: end(TUPLE_REPLY, SOURCE)? })
    }

    fn is_stale(&self, sweep: &Sweep, local: &[IpAddr]) -> bool {
        let at = |ip| sweep.get(&Address { ip, port: self.asked_for.port(), protocol: Protocol::Udp });
        let ip = self.asked_for.ip();
        let node_port = || at(Family::of(ip).unspecified()).filter(|_| local.contains(&ip));
        match at(ip).or_else(node_port) {
            None => false,
            Some(serving) if serving.is_empty() => self.sent_to != self.asked_for,
            Some(serving) => serving.binary_search_by_key(&self.sent_to, Backend::socket).is_err(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flows_to_a_swept_address_that_miss_its_backends_are_stale() {
        let address = |ip: &str, port| Address { ip: ip.parse().unwrap(), port, protocol: Protocol::Udp };
        let serving: Arc<[_]> = [Backend { ip: "10.0.0.1".parse().unwrap(), port: 53, hairpin: false }].into();
        let sweep = Sweep::from([
            (address("10.96.0.1", 53), serving.clone()),
            (address("0.0.0.0", 30000), serving),
            (address("10.96.0.2", 53), Arc::default()),
        ]);
        let cases = [
            ("10.96.0.1:53", "10.0.0.1:53", false),
            ("10.96.0.1:53", "10.0.0.2:53", true),
            ("10.96.0.1:53", "10.0.0.1:54", true),
            ("10.96.0.1:53", "10.96.0.1:53", true),
            ("10.96.0.1:54", "10.0.0.2:53", false),
            ("10.96.0.2:53", "10.0.0.1:53", true),
            ("10.96.0.2:53", "10.96.0.2:53", false),
            ("192.0.2.1:30000", "10.0.0.2:53", true),
            ("192.0.2.9:30000", "192.0.2.9:30000", false),
        ];
        for (asked_for, sent_to, stale) in cases {
            let flow = Flow { asked_for: asked_for.parse().unwrap(), sent_to: sent_to.parse().unwrap() };
            assert_eq!(flow.is_stale(&sweep, &["192.0.2.1".parse().unwrap()]), stale, "{asked_for} to {sent_to}");
        }
    }
}
