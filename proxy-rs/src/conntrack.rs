//! Removes the conntrack entries that would keep clients away from their Service's present backends.
//!
//! A UDP flow keeps its entry for as long as it sends. A connection that is tried before its Service has rules leaves an
//! untranslated entry for minutes, which its retransmissions follow, and so does the next connection from that port.
//! Reading the kernel's table is slow, so it has a thread.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use component::Tasks;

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
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const SEEN_REPLY: u32 = 1 << 1;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
/// The attributes of one end of a tuple: its IPv4 address, its IPv6 address and its port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];

/// However few entries it holds, the table takes milliseconds to read, so constant change would fill a core.
const REST_PER_WORK: u32 = 20;
const TASK: &str = "conntrack";
const STALL_LIMIT: Duration = Duration::from_secs(5 * 60);

/// For each address to be swept, the backends that may keep their flows.
type Sweep = HashMap<Address, Arc<[Backend]>>;

pub(crate) struct Sweeper(mpsc::Sender<Sweep>);

impl Sweeper {
    pub fn start(longest_rest: Duration, tasks: &Tasks) -> io::Result<Self> {
        let socket = Socket::open(0)?;
        let (sender, requests) = mpsc::channel::<Sweep>();
        let heartbeat = tasks.heartbeat(TASK, STALL_LIMIT);
        tasks.spawn_thread(TASK, move || {
            while let Ok(mut sweep) = heartbeat.block(|| requests.recv()) {
                sweep.extend(requests.try_iter().flatten());
                let begun = Instant::now();
                if let Err(error) = run(&socket, &sweep) {
                    tracing::error!(%error, "cannot clear conntrack entries; some clients may miss their backends");
                }
                // After a full write it has named every frontend.
                drop(sweep);
                component::memory::release_free();
                let rest = longest_rest.min(begun.elapsed() * REST_PER_WORK);
                heartbeat.block(|| std::thread::sleep(rest));
            }
            Ok(())
        })?;
        Ok(Self(sender))
    }

    /// Call this once the rules have changed, or a flow would be given its old backend again.
    pub fn sweep(&self, changes: &[Change], rewritten: &[Arc<Frontend>]) {
        // What was written afresh counts as new, since flows may have begun while it had no rules.
        let added: Vec<_> = rewritten.iter().map(Change::adding).collect();
        let serving = |frontend: &Arc<Frontend>| frontend.serving.clone();
        // The node itself resets a connection to a node port that has no rules, and that ends the entry.
        let is_new = |change: &Change| change.old.is_none() && !change.address.is_node_port();
        let swept = changes
            .iter()
            .chain(&added)
            .filter(|change| change.address.protocol == Protocol::Udp || is_new(change));
        let sweep: Sweep = swept
            .map(|change| {
                (
                    change.address,
                    change.new.as_ref().map(serving).unwrap_or_default(),
                )
            })
            .collect();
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
    let kinds: BTreeSet<_> = sweep
        .keys()
        .map(|address| (address.family(), address.protocol))
        .collect();
    for (family, protocol) in kinds {
        let mut deletions = Vec::new();
        socket.query(&list(family, protocol), |entry| {
            if Flow::read(entry, protocol).is_some_and(|flow| flow.is_stale(sweep, &local)) {
                deletions.push(delete(family, entry));
            }
        })?;
        for deletion in deletions {
            match socket.execute(&deletion) {
                Ok(()) => METRICS
                    .conntrack_deletions
                    .with_label_values(&[family.to_string()])
                    .inc(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// Old kernels ignore these filters, so each entry is checked again.
fn list(family: Family, protocol: Protocol) -> Writer {
    let mut request = Writer::default();
    request.message(GET, libc::NLM_F_DUMP, family, |body| {
        let number = [protocol as u8];
        body.nested(TUPLE_ORIGINAL, |tuple| {
            tuple.nested(TUPLE_PROTOCOL, |part| part.bytes(PROTOCOL_NUMBER, &number))
        });
        body.nested(FILTER, |filter| {
            filter.bytes(FILTER_ORIGINAL, &FILTER_BY_PROTOCOL.to_ne_bytes())
        });
        if protocol != Protocol::Udp {
            body.number(STATUS, 0).number(STATUS_MASK, SEEN_REPLY);
        }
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
    protocol: Protocol,
    asked_for: SocketAddr,
    sent_to: SocketAddr,
    is_answered: bool,
}

impl Flow {
    fn read(entry: Value<'_>, protocol: Protocol) -> Option<Self> {
        let end = |tuple: u16, [v4, v6, port]: [u16; 3]| {
            let tuple = entry.get(tuple)?;
            let (ips, ports) = (tuple.get(TUPLE_IP)?, tuple.get(TUPLE_PROTOCOL)?);
            let ip = ips
                .array::<4>(v4)
                .map(IpAddr::from)
                .or_else(|| ips.array::<16>(v6).map(IpAddr::from))?;
            let is_wanted = ports.array(PROTOCOL_NUMBER) == Some([protocol as u8]);
            is_wanted.then_some(SocketAddr::new(ip, u16::from_be_bytes(ports.array(port)?)))
        };
        let (asked_for, sent_to) = (end(TUPLE_ORIGINAL, DESTINATION)?, end(TUPLE_REPLY, SOURCE)?);
        let is_answered = u32::from_be_bytes(entry.array(STATUS)?) & SEEN_REPLY != 0;
        Some(Self {
            protocol,
            asked_for,
            sent_to,
            is_answered,
        })
    }

    fn is_stale(&self, sweep: &Sweep, local: &[IpAddr]) -> bool {
        let at = |ip| {
            sweep.get(&Address {
                ip,
                port: self.asked_for.port(),
                protocol: self.protocol,
            })
        };
        let ip = self.asked_for.ip();
        let node_port = || at(Family::of(ip).unspecified()).filter(|_| local.contains(&ip));
        match at(ip).or_else(node_port) {
            None => false,
            Some(_) if self.protocol != Protocol::Udp => {
                !self.is_answered && self.sent_to == self.asked_for
            }
            Some(serving) if serving.is_empty() => self.sent_to != self.asked_for,
            Some(serving) => serving
                .binary_search_by_key(&self.sent_to, Backend::socket)
                .is_err(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(protocol: Protocol, asked_for: &str, sent_to: &str, is_answered: bool) -> Flow {
        Flow {
            protocol,
            asked_for: asked_for.parse().unwrap(),
            sent_to: sent_to.parse().unwrap(),
            is_answered,
        }
    }

    #[test]
    fn only_connections_that_are_neither_translated_nor_answered_are_stale() {
        let address = Address {
            ip: "10.96.0.1".parse().unwrap(),
            port: 80,
            protocol: Protocol::Tcp,
        };
        let is_stale = |flow: Flow| flow.is_stale(&Sweep::from([(address, Arc::default())]), &[]);
        assert!(is_stale(flow(
            Protocol::Tcp,
            "10.96.0.1:80",
            "10.96.0.1:80",
            false
        )));
        assert!(!is_stale(flow(
            Protocol::Tcp,
            "10.96.0.1:80",
            "10.96.0.1:80",
            true
        )));
        assert!(!is_stale(flow(
            Protocol::Tcp,
            "10.96.0.1:80",
            "10.0.0.1:80",
            false
        )));
        assert!(!is_stale(flow(
            Protocol::Tcp,
            "10.96.0.1:81",
            "10.96.0.1:81",
            false
        )));
        assert!(!is_stale(flow(
            Protocol::Sctp,
            "10.96.0.1:80",
            "10.96.0.1:80",
            false
        )));
    }

    #[test]
    fn only_flows_to_a_swept_address_that_miss_its_backends_are_stale() {
        let address = |ip: &str, port| Address {
            ip: ip.parse().unwrap(),
            port,
            protocol: Protocol::Udp,
        };
        let serving: Arc<[_]> = [Backend {
            ip: "10.0.0.1".parse().unwrap(),
            port: 53,
            hairpin: false,
        }]
        .into();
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
            let flow = flow(Protocol::Udp, asked_for, sent_to, true);
            assert_eq!(
                flow.is_stale(&sweep, &["192.0.2.1".parse().unwrap()]),
                stale,
                "{asked_for} to {sent_to}"
            );
        }
    }
}
