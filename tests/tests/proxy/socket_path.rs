//! Which connections `ebpf` mode balances in the socket, and which it leaves to the table. Conntrack tells them apart.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use blackbox::{Daemon, eventually, lab, wait_for};
use rustix::net::sockopt::socket_cookie;
use rustix::net::{self, SocketType};

use crate::support::Family::{self, V4};
use crate::support::{Client, Mode, Rig, Server, Service, metric};

#[test]
fn each_connection_takes_its_path() {
    let rig = Rig::new(1, Daemon::Ours, Mode::Ebpf);
    check_every_path(&rig);
    check_rivals_for_a_seat(&rig);

    rig.configure("nftables: {masqueradeAll: true}");
    check_all_is_translated(&rig);
    rig.near.sh("sed -i 's/^ExecStart=.*/& --ebpf-max-backends=1/' /usr/lib/systemd/system/kube-proxy.service");
    rig.near.sh("systemctl daemon-reload");
    rig.configure("{}");
    check_all_is_translated(&rig);
    assert!(metric(&rig.near, "kubeproxy_ebpf_frontends_left_out") >= 1.0);

    for (flag, cause) in [
        ("--bpffs=/tmp", "no BPF file system is mounted at /tmp"),
        ("--cgroup-root=/tmp", "no cgroup v2"),
    ] {
        let run = rig.near.try_sh(&format!(
            "timeout 60 kube-proxy --config=/etc/kubernetes/kube-proxy.yaml {flag}"
        ));
        assert!(
            !run.success && run.stderr.contains(cause) && run.stderr.contains("mode nftables"),
            "{run:?}"
        );
    }
}

/// Two sockets whose cookies pick the same entry of the map that `getpeername` reads, with one backend between them.
fn check_rivals_for_a_seat(rig: &Rig) {
    const SEAT_COUNT: u64 = 8192;
    let client = &rig.pod.client;
    let cookie = |socket: &dyn AsFd| socket_cookie(socket).expect("a cookie");
    let seat = |socket: &dyn AsFd| cookie(socket) % SEAT_COUNT;
    let services = [(); 2].map(|()| Service::serving(&rig.test, V4, "", &[&rig.near_server]));
    let addresses = services.each_ref().map(Service::address);
    addresses
        .iter()
        .for_each(|address| client.until_translated(&rig.near, *address, false));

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
        assert!(!Client::is_translated(&rig.near, stream));
        assert_eq!(stream.peer_addr().ok(), Some(address));
    }

    let is_held_by = |cookie| {
        rig.near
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

pub fn check_all_is_translated(rig: &Rig) {
    let both = [&rig.near_server, &rig.far_server];
    let service = Service::serving(&rig.test, V4, "", &both);
    rig.pod.client.until_served_by(service.address(), &both);
    assert!(Client::is_translated(
        &rig.near,
        &rig.pod
            .client
            .connect(service.address())
            .expect("a connection")
    ));
}

pub fn check_every_path(rig: &Rig) {
    // This pod is newer than the proxy, and the rig's may be older.
    let [meshed] = Server::start(&rig.test, [("meshed", &rig.near)]);
    for family in Family::all() {
        let service = Service::serving(&rig.test, family, "", &[&rig.near_server]);
        for server in [&rig.pod, &rig.host, &meshed] {
            server
                .client
                .until_translated(&rig.near, service.address(), false);
        }
        check_odd_sockets(rig, &service);
        check_local_address(rig, &service);
        check_sidecar(rig, &meshed, &service);

        rig.pod
            .client
            .flow(service.address())
            .until_served_by(&rig.near_server);
        assert_ne!(
            rig.near.sh(&format!(
                "conntrack -L -p udp --orig-dst {}",
                service.address().ip()
            )),
            ""
        );
        service.patch("sessionAffinity: ClientIP");
        rig.pod
            .client
            .until_translated(&rig.near, service.address(), true);
        service.patch("sessionAffinity: None");
        rig.pod
            .client
            .until_translated(&rig.near, service.address(), false);
        service.serve_from(&[]);
        rig.pod.client.until_refused(service.address());
        assert!((0..50).all(|_| {
            rig.pod
                .client
                .fails_with(service.address(), ErrorKind::ConnectionRefused)
        }));
    }
    check_foreign_namespace(rig);
}

fn check_odd_sockets(rig: &Rig, service: &Service<'_>) {
    const MPTCP: u8 = 255;
    let address = service.address();
    let client = &rig.pod.client;
    let connect = |socket| Client::connect_socket(socket, address).expect("a connection");
    let bound = client.socket(address.ip(), SocketType::STREAM, 0);
    net::bind(&bound, &SocketAddr::new(rig.pod.ip(service.family), 0))
        .expect("the pod's own address");
    assert!(Client::is_translated(&rig.near, &connect(bound)));
    // Each subflow of an MPTCP connection is a TCP socket of the kernel's own, as an NFS client's is.
    assert!(Client::is_translated(
        &rig.near,
        &connect(client.socket(address.ip(), SocketType::STREAM, MPTCP))
    ));

    if let (IpAddr::V4(ip), true) = (address.ip(), lab::dual_stack()) {
        let mapped = SocketAddr::from((ip.to_ipv6_mapped(), address.port()));
        let stream = client.connect(mapped).expect("a connection");
        assert!(!Client::is_translated(&rig.near, &stream));
        assert_eq!(stream.peer_addr().ok(), Some(mapped));
    }
}

fn check_local_address(rig: &Rig, service: &Service<'_>) {
    for (verb, translated) in [("add", true), ("del", false)] {
        rig.near
            .sh(&format!("ip addr {verb} {} dev lo", service.address().ip()));
        rig.pod
            .client
            .until_translated(&rig.near, service.address(), translated);
    }
}

/// The pod's own server stands for the sidecar.
fn check_sidecar(rig: &Rig, meshed: &Server, service: &Service<'_>) {
    let program = service.family.choose("iptables", "ip6tables");
    let ip = service.address().ip();
    meshed.in_network(&format!(
        "{program} -t nat -A OUTPUT -p tcp -d {ip} -j REDIRECT --to-ports 9000"
    ));
    assert_eq!(
        meshed
            .client
            .ask(service.address())
            .expect("an answer")
            .server,
        meshed.name
    );
    meshed.in_network(&format!("{program} -t nat -F OUTPUT"));
    meshed
        .client
        .until_translated(&rig.near, service.address(), true);
}

/// In a nested cluster, the same address may be another Service.
fn check_foreign_namespace(rig: &Rig) {
    let node = &rig.near;
    node.write(
        "/usr/local/bin/testserver",
        std::fs::read(lab::built("testserver")).expect("the test server"),
    );
    node.sh("chmod +x /usr/local/bin/testserver
        ip netns add nested
        ip link add nested up type veth peer name eth0 netns nested
        ip addr add 192.0.2.1/24 dev nested
        ip -n nested link set eth0 up
        ip -n nested addr add 192.0.2.2/24 dev eth0
        ip -n nested route add default via 192.0.2.1
        systemd-run -q -E SOCKETS=/run/nested.sock nsenter --net=/run/netns/nested testserver");
    let service = Service::serving(&rig.test, V4, "", &[&rig.near_server]);
    let client = Client::At(node.path("/run/nested.sock"));
    rig.pod
        .client
        .until_translated(node, service.address(), false);
    eventually("the nested client to be served", || {
        client.ask(service.address()).is_ok()
    });
    assert!(Client::is_translated(
        node,
        &client.connect(service.address()).expect("a connection")
    ));
}
