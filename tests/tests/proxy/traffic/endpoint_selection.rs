//! Which endpoint a connection gets.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread::sleep;

use blackbox::{Daemon, eventually, json, lab, seconds};

use super::policies::TERMINATING_SERVING;
use crate::support::Client::External;
use crate::support::IpFamily::{self, V4};
use crate::support::{ProxyCluster, ProxyMode, Service, TestServer, read_greeting};

pub fn terminating_endpoints_are_the_last_resort(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let service = Service::new(&cluster.test, V4, "");
    service.set_endpoints(&[
        (&cluster.local_backend, TERMINATING_SERVING),
        (&cluster.remote_backend, ""),
    ]);
    cluster
        .client_pod
        .client
        .until_served_by(service.address(), &[&cluster.remote_backend]);
    service.set_endpoints(&[
        (&cluster.local_backend, TERMINATING_SERVING),
        (&cluster.remote_backend, "conditions: {ready: false}"),
    ]);
    cluster
        .client_pod
        .client
        .until_served_by(service.address(), &[&cluster.local_backend]);
    service.set_endpoints(&[(
        &cluster.local_backend,
        "conditions: {ready: false, serving: false, terminating: true}",
    )]);
    cluster.client_pod.client.until_refused(service.address());
}

pub fn hints_apply_only_when_every_endpoint_has_one(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let service = Service::new(&cluster.test, V4, "");
    let local = &cluster.local_backend;
    let remote = &cluster.remote_backend;
    // Each node's zone label is its own name.
    let hint = |zone: &str, node: &str| {
        format!("hints: {{forZones: [{{name: {zone}}}], forNodes: [{node}]}}")
    };
    let here = cluster.local_node.name.as_str();
    let there = cluster.remote_node.name.as_str();
    let for_here = format!("{{name: {here}}}");
    let for_there = format!("{{name: {there}}}");
    let cases = [
        (hint(there, ""), hint(here, ""), vec![remote]),
        (String::new(), hint(here, ""), vec![local, remote]),
        (hint(there, &for_here), hint(here, &for_there), vec![local]),
        (hint(there, ""), hint(there, ""), vec![local, remote]),
    ];
    for (near_hint, far_hint, expected) in cases {
        service.set_endpoints(&[(local, &near_hint), (remote, &far_hint)]);
        cluster
            .client_pod
            .client
            .until_served_by(service.address(), &expected);
    }
}

pub fn ports_may_differ_between_slices(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let service = Service::new(&cluster.test, V4, "");
    for copy in ["a", "b", "c", "d", "e"] {
        service.set_slice(copy, 9000, &[(&cluster.remote_backend, "")]);
    }
    service.set_slice("host", 19000, &[(&cluster.host_network_pod, "")]);
    cluster.client_pod.client.until_served_by(
        service.address(),
        &[&cluster.remote_backend, &cluster.host_network_pod],
    );
    // Counted once, the repeated endpoint gets 150, give or take 9. Counted five times, it would get 250.
    let is_far = |_: &u32| {
        cluster
            .client_pod
            .client
            .request(service.address())
            .expect("an answer")
            .server
            == "far"
    };
    let share = (0..300).filter(is_far).count();
    assert!((100..=200).contains(&share), "{share} of 300");
}

pub fn affinity_holds_across_frontends_until_the_backend_goes(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    for family in IpFamily::all() {
        let client = &cluster.client_pod.client;
        let both = [&cluster.local_backend, &cluster.remote_backend];
        let service = Service::with_backends(
            &cluster.test,
            family,
            "type: NodePort, sessionAffinity: ClientIP",
            &[both[0]],
        );
        let frontends = [service.address(), service.node_port(&cluster.local_node)];
        for [kept, other] in [both, [both[1], both[0]]] {
            service.set_backends(&[kept]);
            client.until_served_by(frontends[0], &[kept]);
            // The proxy handles changes in order, so once a later Service works, it has seen this change.
            service.set_backends(&[other, kept]);
            let witness = Service::with_backends(&cluster.test, family, "", &[other]);
            client.until_served_by(witness.address(), &[other]);
            for frontend in frontends.repeat(20) {
                assert_eq!(
                    client.request(frontend).expect("an answer").server,
                    kept.name,
                    "{frontend}"
                );
            }
        }
    }
}

pub fn affinity_ends_after_its_timeout(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let fields = "type: NodePort, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 1}}";
    let service = Service::with_backends(
        &cluster.test,
        V4,
        fields,
        &[&cluster.local_backend, &cluster.remote_backend],
    );
    let clients = [
        &External,
        &cluster.client_pod.client,
        &cluster.host_network_pod.client,
        &cluster.remote_backend.client,
    ];
    let choices = || {
        clients.map(|client| {
            client
                .request(service.node_port(&cluster.local_node))
                .ok()
                .map(|reply| reply.server)
        })
    };
    eventually("every client to be served", || {
        choices().iter().all(Option::is_some)
    });
    let first = choices();
    eventually("a client to get another backend", || {
        sleep(seconds(2));
        choices()
            .iter()
            .zip(&first)
            .any(|(now, then)| now.is_some() && now != then)
    });
}

/// Each mode uses a different rule layout for many backends than for a few.
pub fn a_large_service_balances_evenly_as_it_shrinks(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let [server] = TestServer::start(&cluster.test, [("wide", &cluster.local_node)]);
    let range = format!("10.244.{}.192/26", cluster.local_node.number());
    server.in_netns(&format!("ip route add local {range} dev lo"));
    let ip = server.ip(V4);
    cluster.local_node.sh(&format!(
        "ip route add {range} via {ip} dev $(ip -o route get {ip} | cut -d' ' -f3)"
    ));
    let service = Service::new(&cluster.test, V4, "");
    for hosts in [200..240, 204..240, 210..222, 230..233] {
        let backends: Vec<_> = hosts
            .map(|host| format!("10.244.{}.{host}", cluster.local_node.number()))
            .collect();
        service.write_slice(
            "main",
            9000,
            backends
                .iter()
                .map(|ip| json!({"addresses": [ip]}))
                .collect(),
        );
        let witness = Service::with_backends(&cluster.test, V4, "", &[&server]);
        cluster
            .client_pod
            .client
            .until_served_by(witness.address(), &[&server]);

        let mut shares = BTreeMap::<_, usize>::new();
        for _ in 0..backends.len().div_ceil(4) {
            let connect = |_| {
                cluster
                    .client_pod
                    .client
                    .connect(service.address())
                    .expect("a connection")
            };
            let streams: Vec<_> = (0..100).map(connect).collect();
            for stream in &streams {
                read_greeting(stream).expect("an answer");
            }
            let sockets = server.in_netns("ss -Htn state established sport 9000");
            for local in sockets
                .lines()
                .filter_map(|line| line.split_whitespace().nth(2))
            {
                *shares
                    .entry(
                        local
                            .parse::<SocketAddr>()
                            .expect("an address")
                            .ip()
                            .to_canonical()
                            .to_string(),
                    )
                    .or_default() += 1;
            }
        }
        assert_eq!(shares.keys().cloned().collect::<Vec<_>>(), backends);
        // About 25 each, give or take 5.
        assert!(shares.values().all(|share| *share < 70), "{shares:?}");
    }
    if lab::proxy() == Daemon::Ours {
        eventually("the kernel to hold just what is wanted", || {
            cluster.local_node.run_json("kube-proxy verify").0 == 0
        });
    }
}
