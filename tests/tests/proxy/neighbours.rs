//! Living beside CNI plugins, policy engines and a closed firewall, on a network that is not kind.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::thread;

use blackbox::{Node, eventually, lab, upstream_proxy_fails};

use crate::support::Client::Outside;
use crate::support::Family::V4;
use crate::support::{Mode, Rig, Service, greet};

in_every_mode!(services_work_beside_other_network_software);

fn services_work_beside_other_network_software(mode: Mode) {
    let rig = Rig::new(2, lab::proxy(), mode);
    let service = Service::serving(&rig.test, V4, "type: NodePort", &[&rig.far_server]);
    overlay(&rig.near, &rig.far);
    overlay(&rig.far, &rig.near);
    large_packets(&rig, &service);
    host_ports(&rig, mode);
    local_dns_cache(&rig);
    policy_engine(&rig, &service, mode);
    closed_forward_chain(&rig, &service, mode);
}

/// Moves the pods' traffic into a VXLAN tunnel, as flannel does, which is narrower than the pods' own links.
fn overlay(node: &Node, peer: &Node) {
    let own = node.number();
    let other = peer.number();
    node.sh(&format!(
        "ip link add overlay up mtu 1300 type vxlan id 1 dstport 8472 remote {} dev eth0 udpcsum
        ip addr add 10.244.{own}.0/32 dev overlay
        ip route replace 10.244.{other}.0/24 via 10.244.{other}.0 dev overlay onlink",
        peer.ip()
    ));
}

fn large_packets(rig: &Rig, service: &Service<'_>) {
    let routes = [
        (&rig.pod.client, service.address(), service.address()),
        (&rig.host.client, service.address(), service.address()),
        (
            &Outside,
            service.node_port(&rig.near),
            service.node_port_of(1, &rig.near),
        ),
    ];
    for (client, tcp, udp) in routes {
        client.until_served_by(tcp, &[&rig.far_server]);
        let stream = client.connect(tcp).expect("a connection");
        let sent = vec![7; 500_000];
        greet(&stream).expect("a greeting");
        let mut echoed = vec![0; sent.len()];
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all(&sent).expect("room to send"));
            (&stream).read_exact(&mut echoed).expect("the whole echo");
        });
        assert!(echoed == sent);
        let flow = client.flow(udp);
        eventually("a fragmented datagram to come back", || {
            flow.exchange(9000).is_ok()
        });
    }
    // An outer packet that kept the mark would have been given a random source port.
    let tunnels = rig
        .near
        .sh("conntrack -L -p udp --orig-port-dst 8472 --src-nat");
    assert_eq!(tunnels, "");
}

/// k3s's load balancer addresses are the nodes' own, where host ports have the same numbers.
fn host_ports(rig: &Rig, mode: Mode) {
    let address = SocketAddr::new(rig.near.ip(), 80);
    let pod = rig.test.pod(
        "host-port",
        rig.near
            .spec("containers: [{image: server, ports: [{containerPort: 9000, hostPort: 80}]}]"),
    );
    pod.until_ready();
    eventually("the host port to answer", || {
        Outside
            .ask(address)
            .is_ok_and(|reply| reply.server == "host-port")
    });
    let service = Service::serving(&rig.test, V4, "type: LoadBalancer", &[&rig.far_server]);
    service.set_balancer(address.ip(), "VIP");
    let service_wins = || {
        eventually("the Service to come first", || {
            Outside
                .ask(address)
                .is_ok_and(|reply| reply.server == "far")
        })
    };
    if mode == Mode::Nftables {
        upstream_proxy_fails(
            "its hook has the same priority as portmap's, and the later one wins",
            service_wins,
        );
    } else {
        service_wins();
    }
}

/// NodeLocal DNSCache takes a cluster IP for itself, and keeps its packets from conntrack.
fn local_dns_cache(rig: &Rig) {
    let service = Service::serving(
        &rig.test,
        V4,
        "ports: [{name: tcp, port: 19000}]",
        &[&rig.far_server],
    );
    let address = service.address();
    let ip = service.address().ip();
    rig.pod.client.until_served_by(address, &[&rig.far_server]);
    rig.near.sh(&format!(
        "ip addr add {ip} dev lo
        iptables -w -t raw -A PREROUTING -d {ip} -j NOTRACK
        iptables -w -t raw -A OUTPUT -s {ip} -j NOTRACK"
    ));
    rig.pod.client.until_served_by(address, &[&rig.host]);
}

/// An engine puts its jump first, and drops by the addresses of pods.
fn policy_engine(rig: &Rig, service: &Service<'_>, mode: Mode) {
    let client = rig.pod.ip(V4);
    let server = rig.far_server.ip(V4);
    rig.near.sh(&format!(
        "iptables -w -N ENGINE
        iptables -w -A ENGINE -s {client} -d {server} -j DROP
        iptables -w -I FORWARD -j ENGINE"
    ));
    rig.configure(&format!("{}: {{syncPeriod: 5s}}", mode.section()));
    assert_eq!(
        rig.near.sh("iptables -w -S FORWARD 1"),
        "-A FORWARD -j ENGINE"
    );
    for address in [service.address(), service.node_port(&rig.near)] {
        assert!(rig.pod.client.fails_with(address, ErrorKind::TimedOut));
        rig.near_server
            .client
            .until_served_by(address, &[&rig.far_server]);
    }
}

/// Docker leaves the policy so. The engine's drop must still hold.
fn closed_forward_chain(rig: &Rig, service: &Service<'_>, mode: Mode) {
    let address = service.node_port(&rig.near);
    rig.near.sh("iptables -w -P FORWARD DROP");
    let is_served = || eventually("a node port to answer", || Outside.ask(address).is_ok());
    if mode == Mode::Nftables {
        upstream_proxy_fails("its nftables mode adds no iptables rule", is_served);
    } else {
        is_served();
    }
    assert!(rig.pod.client.fails_with(address, ErrorKind::TimedOut));
}
