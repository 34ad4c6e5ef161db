//! Services beside CNI plugins, NetworkPolicy engines, a closed firewall and an overlay with a small MTU.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::thread;

use blackbox::{Node, eventually, lab, upstream_proxy_fails};

use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service, read_greeting};

in_every_mode!(services_work_beside_other_network_software);

fn services_work_beside_other_network_software(mode: ProxyMode) {
    let cluster = ProxyCluster::new(2, lab::proxy(), mode);
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: NodePort",
        &[&cluster.remote_backend],
    );
    overlay(&cluster.local_node, &cluster.remote_node);
    overlay(&cluster.remote_node, &cluster.local_node);
    large_packets(&cluster, &service);
    host_ports(&cluster, mode);
    local_dns_cache(&cluster);
    policy_engine(&cluster, &service, mode);
    closed_forward_chain(&cluster, &service, mode);
}

/// Moves the pods' traffic into a VXLAN tunnel, as flannel does. Its MTU is smaller than that of the pods' links.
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

fn large_packets(cluster: &ProxyCluster, service: &Service<'_>) {
    let routes = [
        (
            &cluster.client_pod.client,
            service.address(),
            service.address(),
        ),
        (
            &cluster.host_network_pod.client,
            service.address(),
            service.address(),
        ),
        (
            &External,
            service.node_port(&cluster.local_node),
            service.node_port_of(1, &cluster.local_node),
        ),
    ];
    for (client, tcp, udp) in routes {
        client.until_served_by(tcp, &[&cluster.remote_backend]);
        let stream = client.connect(tcp).expect("a connection");
        let sent = vec![7; 500_000];
        read_greeting(&stream).expect("a greeting");
        let mut echoed = vec![0; sent.len()];
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all(&sent).expect("room to send"));
            (&stream).read_exact(&mut echoed).expect("the whole echo");
        });
        assert!(echoed == sent);
        let flow = client.udp_flow(udp);
        eventually("a fragmented datagram to come back", || {
            flow.exchange(9000).is_ok()
        });
    }
    // If the VXLAN packet had inherited the masquerade mark, conntrack would show source NAT for the tunnel.
    let tunnels = cluster
        .local_node
        .sh("conntrack -L -p udp --orig-port-dst 8472 --src-nat");
    assert_eq!(tunnels, "");
}

/// A load balancer IP must win over a host port on the same address and port. k3s's load balancer has both.
fn host_ports(cluster: &ProxyCluster, mode: ProxyMode) {
    let address = SocketAddr::new(cluster.local_node.ip(), 80);
    let pod = cluster.test.pod(
        "host-port",
        cluster
            .local_node
            .spec("containers: [{image: server, ports: [{containerPort: 9000, hostPort: 80}]}]"),
    );
    pod.until_ready();
    eventually("the host port to answer", || {
        External
            .request(address)
            .is_ok_and(|reply| reply.server == "host-port")
    });
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: LoadBalancer",
        &[&cluster.remote_backend],
    );
    service.set_load_balancer_ingress(address.ip(), "VIP");
    let service_wins = || {
        eventually("the Service to come first", || {
            External
                .request(address)
                .is_ok_and(|reply| reply.server == "far")
        })
    };
    if mode == ProxyMode::Nftables {
        upstream_proxy_fails(
            "its hook has the same priority as portmap's, and the later one wins",
            service_wins,
        );
    } else {
        service_wins();
    }
}

/// NodeLocal DNSCache takes a cluster IP for itself, and keeps its packets from conntrack.
fn local_dns_cache(cluster: &ProxyCluster) {
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "ports: [{name: tcp, port: 19000}]",
        &[&cluster.remote_backend],
    );
    let address = service.address();
    let ip = service.address().ip();
    cluster
        .client_pod
        .client
        .until_served_by(address, &[&cluster.remote_backend]);
    cluster.local_node.sh(&format!(
        "ip addr add {ip} dev lo
        iptables -w -t raw -A PREROUTING -d {ip} -j NOTRACK
        iptables -w -t raw -A OUTPUT -s {ip} -j NOTRACK"
    ));
    cluster
        .client_pod
        .client
        .until_served_by(address, &[&cluster.host_network_pod]);
}

/// A NetworkPolicy engine inserts its jump at the top of FORWARD, and drops packets by pod IP.
fn policy_engine(cluster: &ProxyCluster, service: &Service<'_>, mode: ProxyMode) {
    let client = cluster.client_pod.ip(V4);
    let server = cluster.remote_backend.ip(V4);
    cluster.local_node.sh(&format!(
        "iptables -w -N ENGINE
        iptables -w -A ENGINE -s {client} -d {server} -j DROP
        iptables -w -I FORWARD -j ENGINE"
    ));
    cluster.configure(&format!("{}: {{syncPeriod: 5s}}", mode.config_section()));
    assert_eq!(
        cluster.local_node.sh("iptables -w -S FORWARD 1"),
        "-A FORWARD -j ENGINE"
    );
    for address in [service.address(), service.node_port(&cluster.local_node)] {
        assert!(
            cluster
                .client_pod
                .client
                .fails_with(address, ErrorKind::TimedOut)
        );
        cluster
            .local_backend
            .client
            .until_served_by(address, &[&cluster.remote_backend]);
    }
}

/// Docker sets FORWARD's policy to DROP. Node ports must work, and the policy engine's rule must still apply.
fn closed_forward_chain(cluster: &ProxyCluster, service: &Service<'_>, mode: ProxyMode) {
    let address = service.node_port(&cluster.local_node);
    cluster.local_node.sh("iptables -w -P FORWARD DROP");
    let is_served = || {
        eventually("a node port to answer", || {
            External.request(address).is_ok()
        })
    };
    if mode == ProxyMode::Nftables {
        upstream_proxy_fails("its nftables mode adds no iptables rule", is_served);
    } else {
        is_served();
    }
    assert!(
        cluster
            .client_pod
            .client
            .fails_with(address, ErrorKind::TimedOut)
    );
}
