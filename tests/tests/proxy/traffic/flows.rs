//! What happens to traffic that is under way, and to protocols other than TCP.

use std::io::{Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;

use blackbox::{
    ObjectExt, default_timeout, eventually, json, seconds, upstream_proxy_fails, within,
};
use rustix::net::SocketType;

use super::policies::TERMINATING_SERVING;
use crate::support::Client::External;
use crate::support::IpFamily::{self, V4};
use crate::support::{
    Client, ProxyCluster, ProxyMode, Service, TestServer, read_greeting, under_load,
};

pub fn udp_flows_follow_their_backends(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    for family in IpFamily::all() {
        let local = &cluster.local_backend;
        let remote = &cluster.remote_backend;
        let external = SocketAddr::new(cluster.external_ip(family), 80);
        let early = External.udp_flow(external);
        assert!(early.exchange(20).is_err());
        let service = Service::new(
            &cluster.test,
            family,
            &format!("type: NodePort, externalIPs: ['{}']", external.ip()),
        );
        let flows = [
            early,
            cluster.client_pod.client.udp_flow(service.address()),
            External.udp_flow(service.node_port_of(1, &cluster.local_node)),
        ];
        assert!(flows.iter().all(|flow| flow.exchange(20).is_err()));
        for server in [local, remote] {
            service.set_backends(&[server]);
            flows.iter().for_each(|flow| flow.until_served_by(server));
        }

        service.set_endpoints(&[(local, ""), (remote, TERMINATING_SERVING)]);
        cluster
            .client_pod
            .client
            .until_served_by(service.address(), &[local]);
        flows.iter().for_each(|flow| flow.until_served_by(remote));
        service.set_backends(&[local]);
        flows.iter().for_each(|flow| flow.until_served_by(local));

        // Cleanups run in order, so a later one shows that none is waiting for this Service.
        service.set_backends(&[]);
        cluster.client_pod.client.until_refused(service.address());
        let witness = Service::with_backends(&cluster.test, family, "", &[local]);
        let later = cluster.client_pod.client.udp_flow(witness.address());
        later.until_served_by(local);
        witness.set_backends(&[remote]);
        later.until_served_by(remote);
        flows.iter().for_each(|flow| flow.until_served_by(local));
    }
}

/// Conntrack applies the first packet's NAT decision to every retransmission, so the proxy must delete that entry.
pub fn a_connection_that_came_before_its_service_gets_through_later(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let label = "service.kubernetes.io/service-proxy-name";
    for family in IpFamily::all() {
        let service = Service::labelled(&cluster.test, family, &format!("{label}: other"), "");
        service.set_backends(&[&cluster.local_backend]);
        let connects = |client: &TestServer| {
            let source = SocketAddr::new(client.ip(family), 20_000);
            client.client.connects_from(source, service.address())
        };
        assert!(!connects(&cluster.client_pod) && !connects(&cluster.host_network_pod));
        cluster.test.patch(
            "Service",
            service.object.name(),
            json!({"metadata": {"labels": {label: null}}}),
        );
        cluster
            .client_pod
            .client
            .until_served_by(service.address(), &[&cluster.local_backend]);
        let get_through = || {
            for client in [&cluster.client_pod, &cluster.host_network_pod] {
                // The entry would expire by itself after two minutes.
                within(
                    default_timeout().min(seconds(90)),
                    &format!("{} to connect from the same port", client.name),
                    || connects(client),
                );
            }
        };
        if mode == ProxyMode::Nftables {
            get_through();
        } else {
            upstream_proxy_fails(
                "its iptables mode leaves the untranslated entry for two minutes",
                get_through,
            );
        }
    }
}

/// Each attempt from the same port would use the first attempt's conntrack entry, and so its backend.
pub fn a_client_with_a_fixed_port_leaves_its_dead_backend(mode: ProxyMode) {
    const DEAD_BACKEND: &str = "100.65.1.1";
    let cluster = ProxyCluster::shared(mode);
    let client = &cluster.client_pod;
    let service = Service::new(&cluster.test, V4, "");
    service.write_slice("main", 9000, vec![json!({"addresses": [DEAD_BACKEND]})]);
    cluster.until_caught_up(&cluster.local_node);
    let source = SocketAddr::new(client.ip(V4), 20_001);
    let connects = || client.client.connects_from(source, service.address());
    assert!(!connects());
    let entries = cluster.local_node.sh("conntrack -L -p tcp --sport 20001");
    assert!(entries.contains(DEAD_BACKEND), "{entries}");
    service.set_backends(&[&cluster.local_backend]);
    upstream_proxy_fails("it removes only UDP entries", || {
        // The entry would expire by itself after two minutes.
        within(
            default_timeout().min(seconds(90)),
            "a connection from the same port",
            connects,
        );
    });
}

pub fn connections_outlive_every_update(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    let local = &cluster.local_backend;
    let remote = &cluster.remote_backend;
    let client = &cluster.client_pod.client;
    let service = Service::with_backends(&cluster.test, V4, "type: NodePort", &[local]);
    let routes = [
        (client, service.address()),
        (&External, service.node_port(&cluster.local_node)),
    ];
    client.until_served_by(service.address(), &[local]);
    External.until_served_by(routes[1].1, &[local]);
    let streams = routes.map(|(client, address)| client.connect(address).expect("a connection"));
    under_load(&cluster.local_node, &routes, || {
        for servers in [&[local, remote][..], &[remote], &[local]].repeat(2) {
            service.set_backends(servers);
            client.until_served_by(service.address(), servers);
        }
    });
    service.set_backends(&[]);
    client.until_refused(service.address());
    for mut stream in streams {
        assert_eq!(read_greeting(&stream).expect("a greeting").server, "near");
        stream
            .write_all(b"?")
            .and_then(|()| stream.read_exact(&mut [0]))
            .expect("an echo");
    }
}

/// The lab's kernel may have no SCTP sockets, but it tracks and translates the packets.
pub fn sctp_packets_are_translated(mode: ProxyMode) {
    const SCTP: u8 = 132;
    // A raw socket also returns the 20 bytes of the IPv4 header.
    const DESTINATION_PORT_BYTES: Range<usize> = 22..24;
    let cluster = ProxyCluster::shared(mode);
    let fields = "type: NodePort, ports: [{name: sctp, port: 80, protocol: SCTP}]";
    let service = Service::with_backends(&cluster.test, V4, fields, &[&cluster.remote_backend]);
    let raw = |client: &Client| {
        UdpSocket::from(client.socket(cluster.local_node.ip(), SocketType::RAW, SCTP))
    };
    let listener = raw(&cluster.remote_backend.client);
    listener
        .set_read_timeout(Some(seconds(1)))
        .expect("a timeout");
    let cases = [
        (
            &cluster.client_pod.client,
            service.address(),
            cluster.client_pod.ip(V4),
        ),
        (
            &External,
            service.node_port(&cluster.local_node),
            cluster.local_node.ip(),
        ),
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
