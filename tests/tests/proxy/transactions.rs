//! A packet that is passing through the rules while they are rewritten or removed is still translated.
//! `ROUNDS` is how often each test rewrites them.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use blackbox::{Daemon, eventually, knob};

use crate::support::Family::V4;
use crate::support::{Mode, Rig, Service};

fn rounds() -> u16 {
    knob("ROUNDS", 5).try_into().expect("fewer rounds")
}

#[test]
fn no_packet_slips_through_a_restart_or_a_change_of_shape() {
    under_flood(|rig, service| {
        for round in 1..=rounds() {
            service.set_slice(
                &format!("extra{round}"),
                9000 + round,
                &[(&rig.near_server, "")],
            );
            let shape = format!("pick-{}-", round + 1);
            eventually("a chain of the new shape", || {
                rig.near
                    .sh("nft list map ip proxy-rs addresses")
                    .contains(&shape)
            });
            rig.near
                .sh("systemctl reset-failed kube-proxy; systemctl restart kube-proxy");
            rig.until_synced();
        }
    });
}

#[test]
fn no_packet_is_lost_with_the_rules_of_the_mode_before() {
    under_flood(|rig, _| {
        for mode in ["iptables", "nftables"].repeat(rounds().into()) {
            rig.near.sh("systemctl reset-failed kube-proxy");
            rig.configure(&format!("mode: {mode}"));
            assert_eq!(
                rig.near.try_sh("nft list table ip proxy-rs").success,
                mode == "nftables"
            );
        }
    });
}

/// Each datagram is counted and dropped after NAT, so it never makes a flow, and the next one is new again.
#[track_caller]
fn under_flood(disturbance: impl FnOnce(&Rig, &Service<'_>) + Send) {
    let rig = Rig::new(1, Daemon::Ours, Mode::Nftables);
    let service = Service::serving(&rig.test, V4, "", &[&rig.near_server]);
    let address = service.address();
    rig.pod.client.until_served_by(address, &[&rig.near_server]);
    rig.near.sh(&format!(
        "nft 'add table ip tally; add counter ip tally translated
            add chain ip tally out {{ type filter hook output priority 0; }}
            add rule ip tally out meta l4proto udp ct original ip daddr {ip} ct status dnat counter name translated
            add rule ip tally out meta l4proto udp ct original ip daddr {ip} drop'",
        ip = address.ip()
    ));
    let socket = rig
        .near
        .in_network(|| UdpSocket::bind("0.0.0.0:0"))
        .expect("a socket");
    socket.connect(address).expect("a route");

    let done = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut sent: usize = 0;
            while !done.load(Ordering::Relaxed) {
                // The rule that drops the datagram also makes the call fail.
                socket.send(b"?").ok();
                sent += 1;
            }
            sent
        });
        let outcome = scope.spawn(|| disturbance(&rig, &service)).join();
        done.store(true, Ordering::Relaxed);
        outcome.and(sender.join()).expect("both to end well")
    });
    let translated = rig
        .near
        .sh("nft list counter ip tally translated | awk '/packets/ {print $2}'");
    assert_eq!(translated, sent.to_string());
}
