//! The algorithms that a Service's annotation chooses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, UdpSocket};

use blackbox::{Daemon, Node, ObjectExt, api, eventually, json, lab, upstream_proxy_fails};

use crate::support::Client::External;
use crate::support::IpFamily::{self, V4};
use crate::support::{ProxyCluster, ProxyMode, Service};

const NO_ANNOTATION: &str = "it has no such annotation";
/// The hub has all of these addresses, to send from.
const CLIENT_RANGE: &str = "100.64.0.0/22";
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
/// Nothing answers at the addresses that begin so. Conntrack shows which of them a datagram was sent to.
const BACKEND_PREFIX: &str = "100.65.0.";

pub fn round_robin_takes_each_services_backends_in_turn(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let servers = [&cluster.local_backend, &cluster.remote_backend];
    upstream_proxy_fails(NO_ANNOTATION, || {
        for family in IpFamily::all() {
            // If the two shared a counter, each would always get the same backend.
            let services = [(); 2].map(|()| {
                Service::with_backends(&cluster.test, family, "type: NodePort", &servers)
            });
            services
                .iter()
                .for_each(|service| service.set_algorithm("round-robin"));
            for (client, addresses) in [
                (
                    &cluster.client_pod.client,
                    services.each_ref().map(Service::address),
                ),
                (
                    &External,
                    services
                        .each_ref()
                        .map(|service| service.node_port(&cluster.local_node)),
                ),
            ] {
                eventually(&format!("{client:?} to be served in turn"), || {
                    let ask = |_| {
                        addresses
                            .map(|address| client.request(address).ok().map(|reply| reply.server))
                    };
                    let answers: Vec<_> = (0..16).map(ask).collect();
                    let differ = |(before, after): (&Option<_>, &Option<_>)| {
                        before.is_some() && after.is_some() && before != after
                    };
                    answers
                        .windows(2)
                        .all(|pair| pair[0].iter().zip(&pair[1]).all(differ))
                });
            }
        }

        let wide = Wide::new(&cluster, "round-robin");
        let backends = wide.choices(&cluster.local_node, &Vec::from_iter(1..=40), 80);
        assert_eq!(
            backends,
            [Vec::from_iter(1..=40), Vec::from_iter(1..=40)].concat()
        );
    });
}

pub fn source_hash_agrees_on_all_nodes_and_moves_few_clients(mode: ProxyMode) {
    const CLIENTS: u32 = 1000;
    let cluster = ProxyCluster::shared(mode);
    upstream_proxy_fails(NO_ANNOTATION, || {
        let wide = Wide::new(&cluster, "source-hash");
        let ten = Vec::from_iter(1..=10);
        let before = wide.choices(&cluster.local_node, &ten, CLIENTS);
        assert_eq!(before, wide.choices(&cluster.remote_node, &ten, CLIENTS));
        // Nodes with another mode or release must agree too.
        assert_eq!(before[..12], [10, 2, 7, 9, 10, 6, 6, 6, 1, 3, 2, 1]);
        for backend in &ten {
            let share = before.iter().filter(|chosen| *chosen == backend).count();
            assert!((70..130).contains(&share), "{backend} has {share} clients");
        }
        let changes = [
            Vec::from_iter(1..=9),
            Vec::from_iter(2..=10),
            Vec::from_iter(1..=11),
        ];
        for backends in changes {
            let after = wide.choices(&cluster.local_node, &backends, CLIENTS);
            let moved = before
                .iter()
                .zip(&after)
                .filter(|(old, new)| old != new)
                .count();
            println!("{moved} of {CLIENTS} clients moved for {backends:?}");
            assert!(moved <= 2 * CLIENTS as usize / backends.len().max(ten.len()));
        }
        let forty = Vec::from_iter(1..=40);
        let used = BTreeSet::from_iter(wide.choices(&cluster.local_node, &forty, CLIENTS));
        assert_eq!(Vec::from_iter(used), forty);

        for family in IpFamily::all() {
            let both = [&cluster.local_backend, &cluster.remote_backend];
            let service = Service::with_backends(&cluster.test, family, "", &both);
            service.set_algorithm("source-hash");
            eventually("a pod to keep its backend", || {
                let ask = |_| cluster.client_pod.client.request(service.address()).ok();
                let answers: BTreeSet<_> = (0..30)
                    .map(ask)
                    .map(|reply| reply.map(|reply| reply.server))
                    .collect();
                answers.len() == 1 && !answers.contains(&None)
            });
        }
        let (_, report) = cluster
            .local_node
            .run_json(&format!("kube-proxy explain {}", wide.service.address()));
        assert_eq!(
            report["frontends"][0]["algorithm"], "source-hash",
            "{report}"
        );
        eventually("the kernel to hold just what is wanted", || {
            cluster.local_node.run_json("kube-proxy verify").0 == 0
        });
    });
    if lab::proxy() == Daemon::Ours && mode != ProxyMode::Iptables {
        check_nft_restores_its_listing(&cluster);
    }
}

/// People save `nft list ruleset` as the firewall for the next boot. One rule that does not parse would lose it all.
fn check_nft_restores_its_listing(cluster: &ProxyCluster) {
    let both = [&cluster.local_backend, &cluster.remote_backend];
    let _services = [
        ("round-robin", "None"),
        ("source-hash", "None"),
        ("source-hash", "ClientIP"),
    ]
    .map(|(algorithm, affinity)| {
        let service = Service::with_backends(
            &cluster.test,
            V4,
            &format!("sessionAffinity: {affinity}"),
            &both,
        );
        service.set_algorithm(algorithm);
        service
    });
    cluster.until_caught_up(&cluster.local_node);
    cluster
        .local_node
        .sh("nft list table ip proxy-rs | unshare --net nft -f -");
}

pub fn a_wrong_algorithm_is_an_event_and_the_default_applies(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let both = [&cluster.local_backend, &cluster.remote_backend];
    let service = Service::with_backends(&cluster.test, V4, "", &both);
    service.set_algorithm("least-connections");
    upstream_proxy_fails(NO_ANNOTATION, || {
        eventually("an event that quotes the value", || {
            api::list("Event", &cluster.test.namespace, "")
                .iter()
                .any(|event| {
                    event["involvedObject"]["name"] == service.object.name()
                        && event["reportingInstance"] == *cluster.local_node.name
                        && event["reason"] == "InvalidAlgorithm"
                        && event["message"].text().contains("\"least-connections\"")
                })
        });
    });
    cluster
        .client_pod
        .client
        .until_served_by(service.address(), &both);
}

/// A UDP Service with many backends and many clients.
struct Wide<'a> {
    cluster: &'a ProxyCluster,
    service: Service<'a>,
}

impl<'a> Wide<'a> {
    fn new(cluster: &'a ProxyCluster, algorithm: &str) -> Self {
        lab::run_script(&[
            "run",
            "ip",
            "route",
            "replace",
            "local",
            CLIENT_RANGE,
            "dev",
            "lo",
        ])
        .ok();
        let fields = "type: NodePort, ports: [{name: udp, port: 80, protocol: UDP}]";
        let service = Service::new(&cluster.test, V4, fields);
        service.set_algorithm(algorithm);
        Self { cluster, service }
    }

    /// Sets the backends, sends a datagram from each client in order, and returns the backend that each was given.
    fn choices(&self, node: &Node, backends: &[u8], clients: u32) -> Vec<u8> {
        let endpoints = backends
            .iter()
            .map(|host| json!({"addresses": [format!("{BACKEND_PREFIX}{host}")]}));
        self.service.write_slice("main", 9000, endpoints.collect());
        self.cluster.until_caught_up(node);
        let address = self.service.node_port(node);
        let flows = format!("-p udp --dport {}", address.port());
        node.try_sh(&format!("conntrack -D {flows}"));

        lab::enter_network();
        let clients: Vec<_> = (0..clients)
            .map(|index| Ipv4Addr::from_bits(FIRST_CLIENT.to_bits() + index))
            .collect();
        for client in &clients {
            let socket = UdpSocket::bind((*client, 0)).expect("an address of the hub");
            socket.send_to(b"?", address).expect("a route");
        }
        let entries = node.sh(&format!("conntrack -L {flows}"));
        let chosen: BTreeMap<_, _> = entries.lines().filter_map(client_and_backend).collect();
        let choice = |client| {
            blackbox::assert_that(
                chosen.contains_key(client),
                format!("{client} was not translated"),
            );
            chosen[client]
        };
        clients.iter().map(choice).collect()
    }
}

/// A conntrack entry has the source of the original direction, and then that of the reply.
fn client_and_backend(entry: &str) -> Option<(Ipv4Addr, u8)> {
    let mut sources = entry
        .split(' ')
        .filter_map(|word| word.strip_prefix("src="));
    let client = sources.next()?.parse().ok()?;
    Some((
        client,
        sources.next()?.strip_prefix(BACKEND_PREFIX)?.parse().ok()?,
    ))
}
