//! Which connections `ebpf` mode balances in the socket, and which it leaves to nftables' NAT. Conntrack tells them
//! apart.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use blackbox::{Daemon, eventually, lab, wait_for};
use rustix::net::sockopt::socket_cookie;
use rustix::net::{self, SocketType};

use crate::support::IpFamily::{self, V4};
use crate::support::{
    Client, ProxyCluster, ProxyMode, Service, TestServer, proxy_metric, until_node_event,
};

#[test]
fn each_connection_takes_the_socket_path_or_falls_back_to_nat() {
    let cluster = ProxyCluster::new(1, Daemon::Ours, ProxyMode::Ebpf);
    check_every_path(&cluster);
    check_cookie_collision(&cluster);
    check_other_routes(&cluster);
    check_removed_programs(&cluster);

    cluster.configure("nftables: {masqueradeAll: true}");
    check_all_is_translated(&cluster);
    cluster.local_node.sh("sed -i 's/^ExecStart=.*/& --ebpf-max-backends=1/' /usr/lib/systemd/system/kube-proxy.service");
    cluster.local_node.sh("systemctl daemon-reload");
    cluster.configure("{}");
    check_all_is_translated(&cluster);
    assert!(proxy_metric(&cluster.local_node, "kubeproxy_ebpf_frontends_left_out") >= 1.0);
    check_loopback_node_port(&cluster);

    let node = &cluster.local_node;
    node.sh("mount -t tmpfs tmpfs /sys/kernel/btf");
    cluster.configure("{}");
    check_all_is_translated(&cluster);
    until_node_event(node, "SocketProgramsUnavailable", "CONFIG_DEBUG_INFO_BTF");
    assert_eq!(
        proxy_metric(node, "kubeproxy_ebpf_programs_unavailable"),
        1.0
    );
    assert!(!node.exists("/sys/fs/bpf/proxy-rs"));

    node.sh("umount /sys/kernel/btf
        echo 'CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW' >>/usr/lib/systemd/system/kube-proxy.service
        systemctl daemon-reload");
    cluster.configure("{}");
    check_all_is_translated(&cluster);
    until_node_event(node, "SocketProgramsUnavailable", "CAP_BPF");

    node.sh("umount /sys/fs/bpf");
    cluster.configure("{}");
    check_all_is_translated(&cluster);
    until_node_event(
        node,
        "SocketProgramsUnavailable",
        "no BPF file system is mounted",
    );
}

fn check_loopback_node_port(cluster: &ProxyCluster) {
    let both = [&cluster.local_backend, &cluster.remote_backend];
    let service = Service::with_backends(&cluster.test, V4, "type: NodePort", &both);
    let loopback = SocketAddr::from((
        [127, 0, 0, 1],
        service.node_port(&cluster.local_node).port(),
    ));
    let client = &cluster.host_network_pod.client;
    client.until_served_by(loopback, &both);
    assert_eq!(
        client
            .connect(loopback)
            .expect("a connection")
            .peer_addr()
            .ok(),
        Some(loopback)
    );
}

/// The short cut is not taken where the packets might go another way.
fn check_other_routes(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    let [pod] = TestServer::start(&cluster.test, [("multus", node)]);
    let service = Service::with_backends(&cluster.test, V4, "", &[&cluster.local_backend]);
    pod.client.until_translated(node, service.address(), false);
    for (verb, translated) in [
        ("add cilium_host type bridge", true),
        ("del cilium_host", false),
    ] {
        node.sh(&format!("ip link {verb}"));
        pod.client
            .until_translated(node, service.address(), translated);
    }

    // A CNI may give routes only to Services and to the node's own pods.
    for family in IpFamily::all() {
        let service = Service::with_backends(&cluster.test, family, "", &[&cluster.local_backend]);
        let ip = family.choose("ip -4 route", "ip -6 route");
        let gateway = family.gateway(node);
        pod.client.until_translated(node, service.address(), false);
        pod.in_netns(&format!(
            "{ip} add {} via {gateway}",
            service.address().ip()
        ));
        pod.in_netns(&format!("{ip} del default"));
        pod.client.until_translated(node, service.address(), true);
        pod.in_netns(&format!("{ip} add default via {gateway}"));
        pod.client.until_translated(node, service.address(), false);
    }

    // Only Services are left on the first network, so the API server's own address is out of reach.
    pod.in_netns(&format!(
        "sh -ec 'ip link add net1 up type veth peer name net1-peer
        ip route add 10.96.0.0/16 via {}
        ip route replace default dev net1'",
        V4.gateway(node)
    ));
    let api_server = SocketAddr::from(([10, 96, 0, 1], 443));
    eventually("kubernetes.default to answer", || {
        pod.client.connect(api_server).is_ok()
    });
}

fn check_removed_programs(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    cluster.configure("nftables: {syncPeriod: 1s}");
    let service = Service::with_backends(&cluster.test, V4, "", &[&cluster.local_backend]);
    let client = &cluster.client_pod.client;
    client.until_translated(node, service.address(), false);
    // An earlier run's link is kept aside, and then takes the place of this run's, as if a second proxy had run.
    node.sh("mv /sys/fs/bpf/proxy-rs /sys/fs/bpf/older");
    cluster.configure("nftables: {syncPeriod: 1s}");
    for (repairs, damage) in [
        (1.0, "mv older/connect4 proxy-rs/connect4; rm -r older"),
        (2.0, "mv proxy-rs gone; rm -r gone"),
    ] {
        node.sh(&format!("cd /sys/fs/bpf; {damage}"));
        eventually("a repair", || {
            proxy_metric(node, "kubeproxy_rule_repairs_total") >= repairs
        });
        client.until_translated(node, service.address(), false);
    }
}

/// Two sockets whose cookies select the same entry (seat) of the map that `getpeername` reads must each see their own
/// Service's address, though both Services have the same backend.
fn check_cookie_collision(cluster: &ProxyCluster) {
    const SEAT_COUNT: u64 = 8192;
    let client = &cluster.client_pod.client;
    let cookie = |socket: &dyn AsFd| socket_cookie(socket).expect("a cookie");
    let seat = |socket: &dyn AsFd| cookie(socket) % SEAT_COUNT;
    let services =
        [(); 2].map(|()| Service::with_backends(&cluster.test, V4, "", &[&cluster.local_backend]));
    let addresses = services.each_ref().map(Service::address);
    addresses
        .iter()
        .for_each(|address| client.until_translated(&cluster.local_node, *address, false));

    let first = client.connect(addresses[0]).expect("a connection");
    // Each processor hands out cookies in sequence, when they are first asked for.
    let second = wait_for("a cookie that picks the same seat", || {
        let socket = client.socket(addresses[1].ip(), SocketType::STREAM, 0);
        (0..20_000).find(|_| {
            (seat(&UnixDatagram::unbound().expect("a socket")) + 1) % SEAT_COUNT == seat(&first)
        })?;
        (seat(&socket) == seat(&first)).then_some(socket)
    });
    let second = Client::connect_socket(second, addresses[1]).expect("a connection");
    for (stream, address) in [&first, &second].into_iter().zip(addresses) {
        assert!(!Client::is_translated(&cluster.local_node, stream));
        assert_eq!(stream.peer_addr().ok(), Some(address));
    }

    let is_held_by = |cookie| {
        cluster
            .local_node
            .sh(&format!(
                "grep '^{}:' /sys/fs/bpf/proxy-rs/seats_v1",
                seat(&second)
            ))
            .contains(&format!(": {{{cookie},"))
    };
    assert!(is_held_by(cookie(&first)));
    drop(first);
    eventually("the seat to be given up", || is_held_by(0));
    assert_eq!(second.peer_addr().ok(), Some(addresses[1]));
}

pub fn check_all_is_translated(cluster: &ProxyCluster) {
    let both = [&cluster.local_backend, &cluster.remote_backend];
    let service = Service::with_backends(&cluster.test, V4, "", &both);
    cluster
        .client_pod
        .client
        .until_served_by(service.address(), &both);
    assert!(Client::is_translated(
        &cluster.local_node,
        &cluster
            .client_pod
            .client
            .connect(service.address())
            .expect("a connection")
    ));
}

pub fn check_every_path(cluster: &ProxyCluster) {
    // Start a pod after the proxy, since the cluster's other pods may be older than it.
    let [meshed] = TestServer::start(&cluster.test, [("meshed", &cluster.local_node)]);
    for family in IpFamily::all() {
        let service = Service::with_backends(&cluster.test, family, "", &[&cluster.local_backend]);
        for server in [&cluster.client_pod, &cluster.host_network_pod, &meshed] {
            server
                .client
                .until_translated(&cluster.local_node, service.address(), false);
        }
        check_special_sockets(cluster, &service);
        check_local_address(cluster, &service);
        check_sidecar(cluster, &meshed, &service);

        cluster
            .client_pod
            .client
            .udp_flow(service.address())
            .until_served_by(&cluster.local_backend);
        assert_ne!(
            cluster.local_node.sh(&format!(
                "conntrack -L -p udp --orig-dst {}",
                service.address().ip()
            )),
            ""
        );
        service.patch("sessionAffinity: ClientIP");
        cluster
            .client_pod
            .client
            .until_translated(&cluster.local_node, service.address(), true);
        service.patch("sessionAffinity: None");
        cluster
            .client_pod
            .client
            .until_translated(&cluster.local_node, service.address(), false);
        service.set_backends(&[]);
        cluster.client_pod.client.until_refused(service.address());
        assert!((0..50).all(|_| {
            cluster
                .client_pod
                .client
                .fails_with(service.address(), ErrorKind::ConnectionRefused)
        }));
    }
    check_foreign_namespace(cluster);
}

fn check_special_sockets(cluster: &ProxyCluster, service: &Service<'_>) {
    const MPTCP: u8 = 255;
    let address = service.address();
    let client = &cluster.client_pod.client;
    let connect = |socket| Client::connect_socket(socket, address).expect("a connection");
    let bound = client.socket(address.ip(), SocketType::STREAM, 0);
    net::bind(
        &bound,
        &SocketAddr::new(cluster.client_pod.ip(service.family), 0),
    )
    .expect("the pod's own address");
    assert!(Client::is_translated(&cluster.local_node, &connect(bound)));
    // Each subflow of an MPTCP connection is a TCP socket of the kernel's own, as an NFS client's is.
    assert!(Client::is_translated(
        &cluster.local_node,
        &connect(client.socket(address.ip(), SocketType::STREAM, MPTCP))
    ));

    if let (IpAddr::V4(ip), true) = (address.ip(), lab::dual_stack()) {
        let mapped = SocketAddr::from((ip.to_ipv6_mapped(), address.port()));
        let stream = client.connect(mapped).expect("a connection");
        assert!(!Client::is_translated(&cluster.local_node, &stream));
        assert_eq!(stream.peer_addr().ok(), Some(mapped));
    }
}

fn check_local_address(cluster: &ProxyCluster, service: &Service<'_>) {
    for (verb, translated) in [("add", true), ("del", false)] {
        cluster
            .local_node
            .sh(&format!("ip addr {verb} {} dev lo", service.address().ip()));
        cluster.client_pod.client.until_translated(
            &cluster.local_node,
            service.address(),
            translated,
        );
    }
}

/// A pod's own REDIRECT rule must see the cluster IP. The pod's test server stands in for a mesh sidecar.
fn check_sidecar(cluster: &ProxyCluster, meshed: &TestServer, service: &Service<'_>) {
    let program = service.family.choose("iptables", "ip6tables");
    let ip = service.address().ip();
    meshed.in_netns(&format!(
        "{program} -t nat -A OUTPUT -p tcp -d {ip} -j REDIRECT --to-ports 9000"
    ));
    assert_eq!(
        meshed
            .client
            .request(service.address())
            .expect("an answer")
            .server,
        meshed.name
    );
    meshed.in_netns(&format!("{program} -t nat -F OUTPUT"));
    meshed
        .client
        .until_translated(&cluster.local_node, service.address(), true);
}

/// Sockets in a nested network namespace are left alone, since in a nested cluster the same address may be another
/// Service.
fn check_foreign_namespace(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    node.write(
        "/usr/local/bin/testserver",
        std::fs::read(lab::build_path("testserver")).expect("the test server"),
    );
    node.sh("chmod +x /usr/local/bin/testserver
        ip netns add nested
        ip link add nested up type veth peer name eth0 netns nested
        ip addr add 192.0.2.1/24 dev nested
        ip -n nested link set eth0 up
        ip -n nested addr add 192.0.2.2/24 dev eth0
        ip -n nested route add default via 192.0.2.1
        systemd-run -q -E SOCKETS=/run/nested.sock nsenter --net=/run/netns/nested testserver");
    let service = Service::with_backends(&cluster.test, V4, "", &[&cluster.local_backend]);
    let client = Client::ViaTestServer(node.path_on_host("/run/nested.sock"));
    cluster
        .client_pod
        .client
        .until_translated(node, service.address(), false);
    eventually("the nested client to be served", || {
        client.request(service.address()).is_ok()
    });
    assert!(Client::is_translated(
        node,
        &client.connect(service.address()).expect("a connection")
    ));
}
