//! Deletes stale conntrack entries, which would keep clients from their Service's current backends. Upstream does this
//! in `CleanStaleEntries`.
//!
//! A UDP flow keeps its entry, and so its backend, for as long as it sends. A connection that starts before its Service
//! has rules leaves an untranslated entry for minutes. Its retransmissions use that entry, and so does the next
//! connection from the same port. Dumping the kernel's table is slow, so the cleanup runs on its own thread.

mod ctnetlink;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use component::Tasks;
use ctnetlink::Flow;
pub(crate) use ctnetlink::load_module;

use crate::frontends::{Backend, Frontend, FrontendAddress, FrontendChange};
use crate::metrics::METRICS;
use crate::model::{IpFamily, Protocol};
use crate::netlink::Socket;
use crate::network::local_addresses;

/// After a cleanup, the thread sleeps this many times as long as the cleanup took. Even an empty table takes
/// milliseconds to dump, so constant Service changes would otherwise use a whole core.
const DELAY_FACTOR: u32 = 20;
const TASK: &str = "conntrack";
const STALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// For each frontend address to clean up, the sorted backends that may keep their flows.
type ServingBackends = HashMap<FrontendAddress, Arc<[Backend]>>;

/// Sends work to the cleanup thread.
pub(crate) struct ConntrackCleaner(mpsc::Sender<ServingBackends>);

impl ConntrackCleaner {
    /// Starts the thread, which sleeps at most `max_delay` between two cleanups.
    pub fn start(max_delay: Duration, tasks: &Tasks) -> io::Result<Self> {
        let socket = Socket::open()?;
        let (sender, requests) = mpsc::channel::<ServingBackends>();
        let heartbeat = tasks.heartbeat(TASK, STALL_TIMEOUT);
        tasks.spawn_thread(TASK, move || {
            while let Ok(mut serving) = heartbeat.wait_blocking(|| requests.recv()) {
                serving.extend(requests.try_iter().flatten());
                let started_at = Instant::now();
                if let Err(error) = delete_stale_entries(&socket, serving) {
                    tracing::error!(%error, "cannot clear conntrack entries; some clients may miss their backends");
                }
                // After a full sync the map held every frontend, so return its memory to the system.
                component::memory::trim_heap();
                let delay = max_delay.min(started_at.elapsed() * DELAY_FACTOR);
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
        let mut serving = ServingBackends::new();
        for change in changes.iter().chain(&added) {
            if may_leave_stale_entries(change) {
                let backends = change.new.as_ref().map(|new| new.serving_backends.clone());
                serving.insert(change.address, backends.unwrap_or_default());
            }
        }
        if !serving.is_empty() && self.0.send(serving).is_err() {
            tracing::error!("the conntrack thread has ended");
        }
    }
}

fn may_leave_stale_entries(change: &FrontendChange) -> bool {
    if change.address.protocol == Protocol::Udp {
        return true;
    }
    // The node resets a connection to a node port that has no rules, which ends the entry.
    change.old.is_none() && !change.address.is_node_port()
}

fn delete_stale_entries(socket: &Socket, serving: ServingBackends) -> io::Result<()> {
    let node_ips = local_addresses()?;
    let dumps: BTreeSet<_> = serving
        .keys()
        .map(|address| (address.family(), address.protocol))
        .collect();
    for (family, protocol) in dumps {
        let count_deletion = || {
            let deletions = &METRICS.conntrack_deleted_entries;
            deletions.with_label_values(&[family.to_string()]).inc();
        };
        let is_stale = |flow: &Flow| is_stale(flow, &serving, &node_ips);
        ctnetlink::delete_flows(socket, family, protocol, is_stale, count_deletion)?;
    }
    Ok(())
}

fn is_stale(flow: &Flow, serving: &ServingBackends, node_ips: &[IpAddr]) -> bool {
    let backends_at = |ip| {
        serving.get(&FrontendAddress {
            ip,
            port: flow.original_destination.port(),
            protocol: flow.protocol,
        })
    };
    let ip = flow.original_destination.ip();
    let node_port_backends =
        || backends_at(IpFamily::of(ip).unspecified()).filter(|_| node_ips.contains(&ip));
    let Some(backends) = backends_at(ip).or_else(node_port_backends) else {
        return false;
    };
    let is_translated = flow.reply_source != flow.original_destination;
    if flow.protocol != Protocol::Udp {
        return !flow.has_seen_reply && !is_translated;
    }
    if backends.is_empty() {
        return is_translated;
    }
    backends
        .binary_search_by_key(&flow.reply_source, Backend::socket_addr)
        .is_err()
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
            protocol,
            original_destination: original_destination.parse().unwrap(),
            reply_source: reply_source.parse().unwrap(),
            has_seen_reply,
        }
    }

    #[test]
    fn a_connection_is_stale_only_if_untranslated_and_unreplied() {
        let address = FrontendAddress {
            ip: "10.96.0.1".parse().unwrap(),
            port: 80,
            protocol: Protocol::Tcp,
        };
        let is_stale = |flow: Flow| {
            is_stale(
                &flow,
                &ServingBackends::from([(address, Arc::default())]),
                &[],
            )
        };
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
    fn a_udp_flow_is_stale_only_if_it_goes_to_no_serving_backend() {
        let address = |ip: &str, port| FrontendAddress {
            ip: ip.parse().unwrap(),
            port,
            protocol: Protocol::Udp,
        };
        let backends: Arc<[_]> = [Backend {
            ip: "10.0.0.1".parse().unwrap(),
            port: 53,
            needs_hairpin: false,
        }]
        .into();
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
