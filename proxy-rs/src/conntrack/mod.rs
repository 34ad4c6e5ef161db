//! Deletes stale conntrack entries, which would keep clients from their Service's current backends. Upstream does this
//! in `CleanStaleEntries`.
//!
//! A UDP flow keeps its entry, and so its backend, for as long as it sends. A connection that starts before its Service
//! has rules leaves an untranslated entry for minutes. Its retransmissions use that entry, and so does the next
//! connection from the same port. The same holds for a connection to a dead backend that is then removed.
//!
//! Dumping the kernel's table is slow, so the cleanup runs on its own thread.

mod ctnetlink;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use component::Tasks;
pub(crate) use ctnetlink::load_module;
use ctnetlink::{Flow, Scope};

use crate::frontends::{Backend, Frontend, FrontendAddress, FrontendChange, FrontendKind, Target};
use crate::model::{IpFamily, Protocol};
use crate::netlink::Socket;
use crate::network::local_addresses;

/// After a cleanup, the thread sleeps this many times as long as the cleanup took. Even an empty table takes
/// milliseconds to dump, so constant Service changes would otherwise use a whole core.
const DELAY_FACTOR: u32 = 20;
/// How long a removed backend has to answer a connection that it was sent. Deleting the entry of a handshake that is
/// only under way would break the connection. This ends before the client's first retransmission.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const TASK: &str = "conntrack";
const STALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// For each frontend address to clean up, the sorted backends that may keep their flows.
type ServingBackends = HashMap<FrontendAddress, Arc<[Backend]>>;

/// A frontend's current backends.
struct Update {
    address: FrontendAddress,
    backends: Arc<[Backend]>,
    /// If not set, it only corrects a cleanup of the address that is still waiting.
    needs_cleanup: bool,
}

/// Sends work to the cleanup thread.
pub(crate) struct ConntrackCleaner(mpsc::Sender<Vec<Update>>);

impl ConntrackCleaner {
    /// Starts the thread, which sleeps at most `max_delay` between two cleanups.
    pub fn start(max_delay: Duration, tasks: &Tasks) -> io::Result<Self> {
        let socket = Socket::open()?;
        let (sender, requests) = mpsc::channel::<Vec<Update>>();
        let heartbeat = tasks.heartbeat(TASK, STALL_TIMEOUT);
        tasks.spawn_thread(TASK, move || {
            while let Ok(updates) = heartbeat.wait_blocking(|| requests.recv()) {
                let mut serving = ServingBackends::new();
                apply(&mut serving, updates);
                if serving.is_empty() {
                    continue;
                }
                let took = clean_with_retry(
                    serving,
                    &requests,
                    |serving| delete_stale_entries(&socket, serving),
                    || heartbeat.wait_blocking(|| std::thread::sleep(RETRY_INTERVAL)),
                );
                // After a full sync the map held every frontend, so return its memory to the system.
                component::memory::trim_heap();
                let delay = max_delay.min(took * DELAY_FACTOR);
                heartbeat.wait_blocking(|| std::thread::sleep(delay));
            }
            Ok(())
        })?;
        Ok(Self(sender))
    }

    /// Queues a cleanup. Call it after the rules have changed, or a deleted flow could get its old backend again.
    pub fn clean_stale_entries(&self, changes: &[FrontendChange], rewritten: &[Arc<Frontend>]) {
        // A rewritten frontend counts as new, since flows may have started while its rules were missing.
        let added: Vec<_> = rewritten.iter().map(FrontendChange::added).collect();
        let update = |change: &FrontendChange| {
            let new = change.new.as_deref();
            let backends = new.map(backends_that_keep_flows).unwrap_or_default();
            Update {
                address: change.address,
                needs_cleanup: may_leave_stale_entries(change, &backends),
                backends,
            }
        };
        let updates: Vec<_> = changes.iter().chain(&added).map(update).collect();
        if !updates.is_empty() && self.0.send(updates).is_err() {
            tracing::error!("the conntrack thread has ended");
        }
    }
}

/// Each attempt goes by the latest backends. Returns how long the one that succeeded took.
fn clean_with_retry(
    mut serving: ServingBackends,
    requests: &mpsc::Receiver<Vec<Update>>,
    mut clean: impl FnMut(&ServingBackends) -> io::Result<()>,
    pause: impl Fn(),
) -> Duration {
    loop {
        apply(&mut serving, requests.try_iter().flatten());
        let started_at = Instant::now();
        let Err(error) = clean(&serving) else {
            return started_at.elapsed();
        };
        tracing::error!(%error, "cannot clear conntrack entries, so some clients may miss their backends; retrying");
        pause();
    }
}

fn apply(serving: &mut ServingBackends, updates: impl IntoIterator<Item = Update>) {
    for update in updates {
        let is_waiting = serving.remove(&update.address).is_some();
        // A UDP frontend needs no cleanup only when it has no backends, and its flows are then kept.
        if update.needs_cleanup || (is_waiting && update.address.protocol != Protocol::Udp) {
            serving.insert(update.address, update.backends);
        }
    }
}

/// Deletes the entries of all flows to these addresses that no NAT rule has translated.
pub(crate) fn delete_without_dnat(addresses: &HashSet<FrontendAddress>) -> io::Result<()> {
    let socket = Socket::open()?;
    for (family, protocol) in dumps_for(addresses.iter()) {
        ctnetlink::delete_flows(&socket, family, protocol, Scope::All, |flow| {
            !flow.has_dnat && addresses.contains(&address_of(flow))
        })?;
    }
    Ok(())
}

fn may_leave_stale_entries(change: &FrontendChange, kept: &[Backend]) -> bool {
    if change.address.protocol == Protocol::Udp {
        // As in kube-proxy, flows outlast a Service's last endpoint, which may only have failed one readiness probe.
        return change
            .new
            .as_ref()
            .is_none_or(|new| !new.serving_backends.is_empty());
    }
    let Some(old) = &change.old else {
        return change
            .new
            .as_ref()
            .is_some_and(|new| new.kind != FrontendKind::HealthCheck);
    };
    old.kind != FrontendKind::HealthCheck
        && old
            .backends()
            .any(|backend| !contains(kept, backend.socket_addr()))
}

fn backends_that_keep_flows(frontend: &Frontend) -> Arc<[Backend]> {
    match (&frontend.target, &frontend.external_target) {
        _ if frontend.address.protocol == Protocol::Udp => frontend.serving_backends.clone(),
        (Target::Backends(backends), None) => backends.clone(),
        _ => BTreeSet::from_iter(frontend.backends().copied())
            .into_iter()
            .collect(),
    }
}

fn contains(sorted: &[Backend], address: SocketAddr) -> bool {
    sorted
        .binary_search_by_key(&address, Backend::socket_addr)
        .is_ok()
}

fn dumps_for<'a>(
    addresses: impl Iterator<Item = &'a FrontendAddress>,
) -> BTreeSet<(IpFamily, Protocol)> {
    addresses
        .map(|address| (address.family(), address.protocol))
        .collect()
}

fn delete_stale_entries(socket: &Socket, serving: &ServingBackends) -> io::Result<()> {
    let node_ips = local_addresses()?;
    let is_stale = |flow: &Flow| is_stale(flow, serving, &node_ips);
    // The IDs of the connections that a removed backend may still answer, by the dump that showed them.
    let mut awaited = HashMap::<_, HashSet<u32>>::new();
    for (family, protocol) in dumps_for(serving.keys()) {
        let scope = match protocol {
            Protocol::Udp => Scope::All,
            Protocol::Tcp | Protocol::Sctp => Scope::Unanswered,
        };
        ctnetlink::delete_flows(socket, family, protocol, scope, |flow| {
            let may_be_answered = scope == Scope::Unanswered && flow.has_dnat;
            if may_be_answered && is_stale(flow) {
                awaited
                    .entry((family, protocol))
                    .or_default()
                    .insert(flow.id);
            }
            !may_be_answered && is_stale(flow)
        })?;
    }
    if !awaited.is_empty() {
        std::thread::sleep(ANSWER_TIMEOUT);
    }
    for ((family, protocol), ids) in awaited {
        ctnetlink::delete_flows(socket, family, protocol, Scope::Unanswered, |flow| {
            ids.contains(&flow.id) && is_stale(flow)
        })?;
    }
    Ok(())
}

fn address_of(flow: &Flow) -> FrontendAddress {
    FrontendAddress {
        ip: flow.original_destination.ip(),
        port: flow.original_destination.port(),
        protocol: flow.protocol,
    }
}

fn is_stale(flow: &Flow, serving: &ServingBackends, node_ips: &[IpAddr]) -> bool {
    let backends_at = |ip| {
        serving.get(&FrontendAddress {
            ip,
            ..address_of(flow)
        })
    };
    let ip = flow.original_destination.ip();
    let node_port_backends =
        || backends_at(IpFamily::of(ip).unspecified()).filter(|_| node_ips.contains(&ip));
    let Some(backends) = backends_at(ip).or_else(node_port_backends) else {
        return false;
    };
    let is_kept = contains(backends, flow.reply_source);
    match flow.protocol {
        Protocol::Udp if backends.is_empty() => flow.reply_source != flow.original_destination,
        Protocol::Udp => !is_kept,
        Protocol::Tcp | Protocol::Sctp => !flow.has_seen_reply && !is_kept,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(
        protocol: Protocol,
        original_destination: &str,
        reply_source: &str,
        has_seen_reply: bool,
    ) -> Flow {
        Flow {
            id: 0,
            has_dnat: original_destination != reply_source,
            protocol,
            original_destination: original_destination.parse().unwrap(),
            reply_source: reply_source.parse().unwrap(),
            has_seen_reply,
        }
    }

    fn backends(ip: &str, port: u16) -> Arc<[Backend]> {
        Arc::new([Backend {
            ip: ip.parse().unwrap(),
            port,
            needs_hairpin: false,
        }])
    }

    #[test]
    fn a_connection_is_stale_only_if_it_is_unanswered_and_goes_to_no_backend() {
        let address = FrontendAddress {
            ip: "10.96.0.1".parse().unwrap(),
            port: 80,
            protocol: Protocol::Tcp,
        };
        let serving = ServingBackends::from([(address, backends("10.0.0.1", 80))]);
        let cases = [
            (Protocol::Tcp, "10.96.0.1:80", "10.96.0.1:80", false, true),
            (Protocol::Tcp, "10.96.0.1:80", "10.96.0.1:80", true, false),
            (Protocol::Tcp, "10.96.0.1:80", "10.0.0.1:80", false, false),
            (Protocol::Tcp, "10.96.0.1:80", "10.0.0.2:80", false, true),
            (Protocol::Tcp, "10.96.0.1:80", "10.0.0.2:80", true, false),
            (Protocol::Tcp, "10.96.0.1:81", "10.96.0.1:81", false, false),
            (Protocol::Sctp, "10.96.0.1:80", "10.96.0.1:80", false, false),
        ];
        for (protocol, original_destination, reply_source, is_answered, stale) in cases {
            let flow = flow(protocol, original_destination, reply_source, is_answered);
            assert_eq!(
                is_stale(&flow, &serving, &[]),
                stale,
                "{original_destination} to {reply_source}"
            );
        }
    }

    #[test]
    fn a_waiting_cleanup_learns_of_a_backend_that_was_added() {
        let update = |port, backends, needs_cleanup| Update {
            address: FrontendAddress {
                ip: "10.96.0.1".parse().unwrap(),
                port,
                protocol: Protocol::Tcp,
            },
            backends,
            needs_cleanup,
        };
        let added = backends("10.0.0.1", 80);
        let mut serving = ServingBackends::new();
        apply(
            &mut serving,
            [
                update(80, Arc::default(), true),
                update(80, added.clone(), false),
                update(81, added.clone(), false),
            ],
        );
        assert_eq!(serving.into_values().collect::<Vec<_>>(), [added]);
    }

    #[test]
    fn a_failed_cleanup_is_repeated_with_the_backends_of_that_time() {
        let address = FrontendAddress {
            ip: "10.96.0.1".parse().unwrap(),
            port: 53,
            protocol: Protocol::Udp,
        };
        let first = backends("10.0.0.1", 53);
        let second = backends("10.0.0.2", 53);
        let (sender, requests) = mpsc::channel();
        let mut attempts = Vec::new();
        let fail_once = |serving: &ServingBackends| {
            attempts.push(serving[&address].clone());
            match attempts.len() {
                1 => Err(io::ErrorKind::OutOfMemory.into()),
                _ => Ok(()),
            }
        };
        let change_backends = || {
            let update = Update {
                address,
                backends: second.clone(),
                needs_cleanup: true,
            };
            sender.send(vec![update]).unwrap();
        };
        let serving = ServingBackends::from([(address, first.clone())]);
        clean_with_retry(serving, &requests, fail_once, change_backends);
        assert_eq!(attempts, [first, second]);
    }

    #[test]
    fn a_udp_flow_is_stale_only_if_it_goes_to_no_serving_backend() {
        let address = |ip: &str, port| FrontendAddress {
            ip: ip.parse().unwrap(),
            port,
            protocol: Protocol::Udp,
        };
        let backends = backends("10.0.0.1", 53);
        let serving = ServingBackends::from([
            (address("10.96.0.1", 53), backends.clone()),
            (address("0.0.0.0", 30000), backends),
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
        for (original_destination, reply_source, stale) in cases {
            let flow = flow(Protocol::Udp, original_destination, reply_source, true);
            assert_eq!(
                is_stale(&flow, &serving, &["192.0.2.1".parse().unwrap()]),
                stale,
                "{original_destination} to {reply_source}"
            );
        }
    }
}
