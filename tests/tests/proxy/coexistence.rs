//! Services beside CNI plugins, NetworkPolicy engines, a closed firewall and an overlay with a small MTU.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::thread;

use blackbox::{Daemon, Node, eventually, http_get, lab, upstream_proxy_fails};

use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service, read_greeting};

const LOCAL_LOAD_BALANCER: &str = "type: LoadBalancer, externalTrafficPolicy: Local";

in_every_mode!(services_work_beside_other_network_software);

fn services_work_beside_other_network_software(mode: ProxyMode) {
    let cluster = ProxyCluster::with(2, |node| {
        // kube-proxy's nftables mode has no such chain, so no host port would work with it.
        if lab::proxy() == Daemon::Ours || mode != ProxyMode::Nftables {
            node.sh(r#"sed -i 's/"type": "portmap"/&, "externalSetMarkChain": "KUBE-MARK-MASQ"/' /etc/cni/net.d/10-lab.conflist"#);
        }
        node.switch_proxy(lab::proxy(), mode.name(lab::proxy()));
    });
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
    marks_of_other_programs(&cluster);
    policy_engine(&cluster, &service, mode);
    closed_forward_chain(&cluster, &service, mode);
    closed_input_chain(&cluster, mode);
    pods_reach_a_local_load_balancer_with_no_cluster_cidr(&cluster);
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
    // The pod can answer this only if it is masqueraded, which portmap asks for with the mark.
    let loopback = SocketAddr::from(([127, 0, 0, 1], 80));
    cluster
        .host_network_pod
        .client
        .request(loopback)
        .expect("an answer");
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

/// WireGuard's kill switch rejects all that lacks its mark, and multi-WAN routers take any conntrack mark for their own.
fn marks_of_other_programs(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    let server = SocketAddr::new(cluster.remote_backend.ip(V4), 9000);
    node.sh(&format!(
        "iptables -w -t mangle -A OUTPUT -d {0} -j MARK --set-mark 0xca6c
        iptables -w -A OUTPUT -d {0} -m conntrack --ctstate NEW -m mark ! --mark 0xca6c -j REJECT",
        server.ip()
    ));
    let client = &cluster.host_network_pod.client;
    client.until_served_by(server, &[&cluster.remote_backend]);
    node.sh("iptables -w -t mangle -F OUTPUT; iptables -w -D OUTPUT $(iptables -w -S OUTPUT | grep -c '^-A')");
    // These include the connections to the host port.
    let marked = node.sh("conntrack -L -p tcp | grep -v ' mark=0 ' || true");
    assert_eq!(marked, "");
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

/// Docker sets FORWARD's policy to DROP, and Red Hat's firewall ends in a rule that rejects everything. Node ports must
/// work, and the policy engine's rule must still apply.
fn closed_forward_chain(cluster: &ProxyCluster, service: &Service<'_>, mode: ProxyMode) {
    let address = service.node_port(&cluster.local_node);
    // The second also puts its rule before whatever the first made the proxy append.
    for closure in [
        "-P FORWARD DROP",
        "-I FORWARD $(iptables -w -S FORWARD | grep -v PROXY-RS-ACCEPT | wc -l) -j REJECT",
    ] {
        cluster.local_node.sh(&format!("iptables -w {closure}"));
        with_iptables_rules(mode, || {
            eventually("a node port to answer", || {
                External.request(address).is_ok()
            })
        });
        assert!(
            cluster
                .client_pod
                .client
                .fails_with(address, ErrorKind::TimedOut)
        );
    }
    // An engine that appends its jump must get before the proxy's accept too.
    cluster.local_node.sh("iptables -w -D FORWARD -j REJECT; iptables -w -D FORWARD -j ENGINE; iptables -w -A FORWARD -j ENGINE");
    let policy_holds = || cluster.client_pod.client.until_dropped(address);
    if mode == ProxyMode::Nftables {
        policy_holds();
    } else {
        upstream_proxy_fails("its accept stays first", policy_holds);
    }
    cluster
        .local_node
        .sh("iptables -w -P FORWARD ACCEPT; iptables -w -F ENGINE");
}

/// The firewall has no rule for established connections, so every packet of a health check needs the proxy's accept.
fn closed_input_chain(cluster: &ProxyCluster, mode: ProxyMode) {
    let node = &cluster.local_node;
    node.sh("iptables -w -A INPUT -p tcp --sport 6443 -j ACCEPT; iptables -w -A INPUT -i lo -j ACCEPT; iptables -w -P INPUT DROP");
    let service = Service::with_backends(
        &cluster.test,
        V4,
        LOCAL_LOAD_BALANCER,
        &[&cluster.local_backend],
    );
    let address = service.health_check_node_port(node);
    with_iptables_rules(mode, || {
        eventually("the health check to answer", || {
            External.connect(address).is_ok() && http_get(address, "/").is_ok()
        });
    });
    drop(service);
    External.until_dropped(address);
    node.sh("iptables -w -P INPUT ACCEPT");
}

fn with_iptables_rules(mode: ProxyMode, check: impl Fn()) {
    if mode == ProxyMode::Nftables {
        upstream_proxy_fails("its nftables mode adds no iptables rule", check);
    } else {
        check();
    }
}

/// That is the chart's default, where it finds no configuration of kube-proxy.
fn pods_reach_a_local_load_balancer_with_no_cluster_cidr(cluster: &ProxyCluster) {
    cluster.configure("clusterCIDR: ''");
    let remote = &cluster.remote_backend;
    let service = Service::with_backends(&cluster.test, V4, LOCAL_LOAD_BALANCER, &[remote]);
    let address = service.set_load_balancer_ingress(cluster.external_ip(V4), "VIP");
    upstream_proxy_fails("it takes every pod for an outside client", || {
        let client = &cluster.client_pod;
        assert_eq!(
            client.client.source_ip_seen_by(address, remote),
            client.ip(V4)
        );
    });
    External.until_dropped(address);
}
