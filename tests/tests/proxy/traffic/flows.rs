//! What happens to traffic that is under way, and to protocols other than TCP.

use std::io::{Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;

use blackbox::{View, eventually, json, patience, seconds, upstream_proxy_fails, within};
use rustix::net::SocketType;

use super::policies::DRAINING;
use crate::support::Client::Outside;
use crate::support::Family::{self, V4};
use crate::support::{Client, Mode, Rig, Server, Service, greet, under_load};

pub fn udp_flows_follow_their_backends(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let near = &rig.near_server;
        let far = &rig.far_server;
        let external = SocketAddr::new(rig.external_ip(family), 80);
        let early = Outside.flow(external);
        assert!(early.exchange(20).is_err());
        let service = Service::new(
            &rig.test,
            family,
            &format!("type: NodePort, externalIPs: ['{}']", external.ip()),
        );
        let flows = [
            early,
            rig.pod.client.flow(service.address()),
            Outside.flow(service.node_port_of(1, &rig.near)),
        ];
        assert!(flows.iter().all(|flow| flow.exchange(20).is_err()));
        for server in [near, far] {
            service.serve_from(&[server]);
            flows.iter().for_each(|flow| flow.until_served_by(server));
        }

        service.set_endpoints(&[(near, ""), (far, DRAINING)]);
        rig.pod.client.until_served_by(service.address(), &[near]);
        flows.iter().for_each(|flow| flow.until_served_by(far));
        service.serve_from(&[near]);
        flows.iter().for_each(|flow| flow.until_served_by(near));
    }
}

/// Conntrack keeps what it decided for a first packet, and applies it to every retransmission.
pub fn a_connection_that_came_before_its_service_gets_through_later(mode: Mode) {
    let rig = Rig::shared(mode);
    let label = "service.kubernetes.io/service-proxy-name";
    for family in Family::all() {
        let service = Service::labelled(&rig.test, family, &format!("{label}: other"), "");
        service.serve_from(&[&rig.near_server]);
        let connects = |client: &Server| {
            let socket = client
                .client
                .socket(client.ip(family), SocketType::STREAM, 0);
            // Below the ports that the kernel picks, which tests that run beside this one may hold.
            rustix::net::bind(&socket, &SocketAddr::new(client.ip(family), 20_000))
                .expect("a free port");
            Client::connect_socket(socket, service.address()).is_ok()
        };
        assert!(!connects(&rig.pod) && !connects(&rig.host));
        rig.test.patch(
            "Service",
            service.object.name(),
            json!({"metadata": {"labels": {label: null}}}),
        );
        rig.pod
            .client
            .until_served_by(service.address(), &[&rig.near_server]);
        let get_through = || {
            for client in [&rig.pod, &rig.host] {
                // The entry would expire by itself after two minutes.
                within(
                    patience().min(seconds(90)),
                    &format!("{} to connect from the same port", client.name),
                    || connects(client),
                );
            }
        };
        if mode == Mode::Nftables {
            get_through();
        } else {
            upstream_proxy_fails(
                "its iptables mode leaves the untranslated entry for two minutes",
                get_through,
            );
        }
    }
}

pub fn connections_outlive_every_update(mode: Mode) {
    let rig = Rig::shared(mode);
    let near = &rig.near_server;
    let far = &rig.far_server;
    let client = &rig.pod.client;
    let service = Service::serving(&rig.test, V4, "type: NodePort", &[near]);
    let routes = [
        (client, service.address()),
        (&Outside, service.node_port(&rig.near)),
    ];
    client.until_served_by(service.address(), &[near]);
    Outside.until_served_by(routes[1].1, &[near]);
    let streams = routes.map(|(client, address)| client.connect(address).expect("a connection"));
    under_load(&rig.near, &routes, || {
        for servers in [&[near, far][..], &[far], &[near]].repeat(2) {
            service.serve_from(servers);
            client.until_served_by(service.address(), servers);
        }
    });
    service.serve_from(&[]);
    client.until_refused(service.address());
    for mut stream in streams {
        assert_eq!(greet(&stream).expect("a greeting").server, "near");
        stream
            .write_all(b"?")
            .and_then(|()| stream.read_exact(&mut [0]))
            .expect("an echo");
    }
}

/// The lab's kernel may have no SCTP sockets, but it tracks and translates the packets.
pub fn sctp_packets_are_translated(mode: Mode) {
    const SCTP: u8 = 132;
    // A raw socket also returns the 20 bytes of the IPv4 header.
    const DESTINATION_PORT_BYTES: Range<usize> = 22..24;
    let rig = Rig::shared(mode);
    let fields = "type: NodePort, ports: [{name: sctp, port: 80, protocol: SCTP}]";
    let service = Service::serving(&rig.test, V4, fields, &[&rig.far_server]);
    let raw =
        |client: &Client| UdpSocket::from(client.socket(rig.near.ip(), SocketType::RAW, SCTP));
    let listener = raw(&rig.far_server.client);
    listener
        .set_read_timeout(Some(seconds(1)))
        .expect("a timeout");
    let cases = [
        (&rig.pod.client, service.address(), rig.pod.ip(V4)),
        (&Outside, service.node_port(&rig.near), rig.near.ip()),
    ];
    for (client, address, source) in cases {
        eventually(
            &format!("an INIT to {address} to come from {source}"),
            || {
                raw(client)
                    .send_to(&sctp_init(address.port()), (address.ip(), 0))
                    .expect("a route");
                let mut packet = [0; 100];
                let is_expected = |(_, from): (usize, SocketAddr)| from.ip() == source;
                listener.recv_from(&mut packet).is_ok_and(is_expected)
                    && packet[DESTINATION_PORT_BYTES] == 9000u16.to_be_bytes()
            },
        );
    }
}

/// An SCTP packet with one INIT chunk, from a random port.
fn sctp_init(port: u16) -> Vec<u8> {
    const CRC32C_POLYNOMIAL: u32 = 0x82f6_3b78;
    const CHECKSUM_BYTES: Range<usize> = 8..12;
    // Type 1, 20 bytes long, tag 7, a window of 64 KiB, one stream each way, and a first sequence number of 1.
    let chunk = [1, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
    let mut packet = [
        &fastrand::u16(1024..).to_be_bytes()[..],
        &port.to_be_bytes(),
        &[0; 8],
        &chunk,
    ]
    .concat();
    let shift = |crc: u32, _| (crc >> 1) ^ (CRC32C_POLYNOMIAL * (crc & 1));
    let crc32c = !packet
        .iter()
        .fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift));
    packet[CHECKSUM_BYTES].copy_from_slice(&crc32c.to_le_bytes());
    packet
}
