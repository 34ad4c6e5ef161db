//! Which endpoint a connection gets.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread::sleep;

use blackbox::{Daemon, eventually, json, lab, seconds};

use super::policies::DRAINING;
use crate::support::Client::Outside;
use crate::support::Family::{self, V4};
use crate::support::{Mode, Rig, Server, Service, greet};

pub fn terminating_endpoints_are_the_last_resort(mode: Mode) {
    let rig = Rig::shared(mode);
    let service = Service::new(&rig.test, V4, "");
    service.set_endpoints(&[(&rig.near_server, DRAINING), (&rig.far_server, "")]);
    rig.pod
        .client
        .until_served_by(service.address(), &[&rig.far_server]);
    service.set_endpoints(&[
        (&rig.near_server, DRAINING),
        (&rig.far_server, "conditions: {ready: false}"),
    ]);
    rig.pod
        .client
        .until_served_by(service.address(), &[&rig.near_server]);
    service.set_endpoints(&[(
        &rig.near_server,
        "conditions: {ready: false, serving: false, terminating: true}",
    )]);
    rig.pod.client.until_refused(service.address());
}

pub fn hints_apply_only_when_every_endpoint_has_one(mode: Mode) {
    let rig = Rig::shared(mode);
    let service = Service::new(&rig.test, V4, "");
    let near = &rig.near_server;
    let far = &rig.far_server;
    // Each node is a zone of its own name.
    let hint = |zone: &str, node: &str| {
        format!("hints: {{forZones: [{{name: {zone}}}], forNodes: [{node}]}}")
    };
    let here = rig.near.name.as_str();
    let there = rig.far.name.as_str();
    let for_here = format!("{{name: {here}}}");
    let for_there = format!("{{name: {there}}}");
    let cases = [
        (hint(there, ""), hint(here, ""), vec![far]),
        (String::new(), hint(here, ""), vec![near, far]),
        (hint(there, &for_here), hint(here, &for_there), vec![near]),
        (hint(there, ""), hint(there, ""), vec![near, far]),
    ];
    for (near_hint, far_hint, expected) in cases {
        service.set_endpoints(&[(near, &near_hint), (far, &far_hint)]);
        rig.pod.client.until_served_by(service.address(), &expected);
    }
}

pub fn ports_may_differ_between_slices(mode: Mode) {
    let rig = Rig::shared(mode);
    let service = Service::new(&rig.test, V4, "");
    for copy in ["a", "b", "c", "d", "e"] {
        service.set_slice(copy, 9000, &[(&rig.far_server, "")]);
    }
    service.set_slice("host", 19000, &[(&rig.host, "")]);
    rig.pod
        .client
        .until_served_by(service.address(), &[&rig.far_server, &rig.host]);
    // Counted once, the repeated endpoint gets 150, give or take 9. Counted five times, it would get 250.
    let is_far = |_: &u32| {
        rig.pod
            .client
            .ask(service.address())
            .expect("an answer")
            .server
            == "far"
    };
    let share = (0..300).filter(is_far).count();
    assert!((100..=200).contains(&share), "{share} of 300");
}

pub fn affinity_holds_across_frontends_until_the_backend_goes(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let client = &rig.pod.client;
        let both = [&rig.near_server, &rig.far_server];
        let service = Service::serving(
            &rig.test,
            family,
            "type: NodePort, sessionAffinity: ClientIP",
            &[both[0]],
        );
        let frontends = [service.address(), service.node_port(&rig.near)];
        for [kept, other] in [both, [both[1], both[0]]] {
            service.serve_from(&[kept]);
            client.until_served_by(frontends[0], &[kept]);
            // Another Service's later change shows that this one has been seen.
            service.serve_from(&[other, kept]);
            let witness = Service::serving(&rig.test, family, "", &[other]);
            client.until_served_by(witness.address(), &[other]);
            for frontend in frontends.repeat(20) {
                assert_eq!(
                    client.ask(frontend).expect("an answer").server,
                    kept.name,
                    "{frontend}"
                );
            }
        }
    }
}

pub fn affinity_ends_after_its_timeout(mode: Mode) {
    let rig = Rig::shared(mode);
    let fields = "type: NodePort, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 1}}";
    let service = Service::serving(&rig.test, V4, fields, &[&rig.near_server, &rig.far_server]);
    let clients = [
        &Outside,
        &rig.pod.client,
        &rig.host.client,
        &rig.far_server.client,
    ];
    let choices = || {
        clients.map(|client| {
            client
                .ask(service.node_port(&rig.near))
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

/// Each mode lays out many backends in another way than a few.
pub fn a_wide_service_uses_every_backend_alike_as_it_shrinks(mode: Mode) {
    let rig = Rig::shared(mode);
    let [server] = Server::start(&rig.test, [("wide", &rig.near)]);
    let range = format!("10.244.{}.192/26", rig.near.number());
    server.in_network(&format!("ip route add local {range} dev lo"));
    let ip = server.ip(V4);
    rig.near.sh(&format!(
        "ip route add {range} via {ip} dev $(ip -o route get {ip} | cut -d' ' -f3)"
    ));
    let service = Service::new(&rig.test, V4, "");
    for hosts in [200..240, 204..240, 210..222, 230..233] {
        let backends: Vec<_> = hosts
            .map(|host| format!("10.244.{}.{host}", rig.near.number()))
            .collect();
        service.write_slice(
            "main",
            9000,
            backends
                .iter()
                .map(|ip| json!({"addresses": [ip]}))
                .collect(),
        );
        let witness = Service::serving(&rig.test, V4, "", &[&server]);
        rig.pod
            .client
            .until_served_by(witness.address(), &[&server]);

        let mut shares = BTreeMap::<_, usize>::new();
        for _ in 0..backends.len().div_ceil(4) {
            let connect = |_| {
                rig.pod
                    .client
                    .connect(service.address())
                    .expect("a connection")
            };
            let streams: Vec<_> = (0..100).map(connect).collect();
            for stream in &streams {
                greet(stream).expect("an answer");
            }
            let sockets = server.in_network("ss -Htn state established sport 9000");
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
            rig.near.ask("kube-proxy verify").0 == 0
        });
    }
}
