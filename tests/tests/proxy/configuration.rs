//! The configuration's effect on traffic and on the kernel, and what the proxy says about itself.

use std::io::ErrorKind;
use std::net::SocketAddr;

use blackbox::{Daemon, Node, eventually, http_get, lab, upstream_proxy_fails, yaml};

use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service, proxy_metric};

in_every_mode!(each_setting_has_its_effect);

fn each_setting_has_its_effect(mode: ProxyMode) {
    let cluster = ProxyCluster::new(1, lab::proxy(), mode);
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: NodePort",
        &[&cluster.local_backend],
    );
    External.until_served_by(
        service.node_port(&cluster.local_node),
        &[&cluster.local_backend],
    );
    health_and_metrics(&cluster.local_node, mode);
    node_port_addresses(&cluster, &service, mode);
    masquerading(&cluster, &service, mode);
    conntrack(&cluster);
}

fn health_and_metrics(node: &Node, mode: ProxyMode) {
    let proxy_mode = node.in_netns(|| http_get(([127, 0, 0, 1], 10249).into(), "/proxyMode"));
    assert_eq!(proxy_mode.expect("an answer"), mode.name(lab::proxy()));
    let health =
        |path| http_get(SocketAddr::new(node.ip(), 10256), path).map_err(|reply| reply.to_string());
    let body = yaml(&health("/healthz").expect("a healthy proxy"));
    for part in [&body, &body["status"]["IPv4"]] {
        assert!(
            part["healthy"] == true && part["lastUpdated"].is_string(),
            "{body}"
        );
    }
    assert!(
        body["nodeEligible"] == true && body["currentTime"].is_string(),
        "{body}"
    );
    // Some load balancers check with other methods than GET.
    for method in ["OPTIONS", "POST"] {
        let reply = node.sh(&format!("curl -fsi -X {method} 127.0.0.1:10256/livez"));
        assert!(
            reply.contains("nosniff") && !reply.contains("nodeEligible"),
            "{reply}"
        );
    }
    node.patch("spec: {taints: [{key: lab/throwaway, effect: NoSchedule}, {key: ToBeDeletedByClusterAutoscaler, effect: NoSchedule}]}");
    eventually("a leaving node to be unhealthy", || {
        health("/healthz").is_err_and(|reply| reply.contains(" 503 "))
    });
    health("/livez").expect("a live proxy");
    for name in [
        "sync_proxy_rules_duration_seconds_count",
        "sync_full_proxy_rules_duration_seconds_count",
        "sync_proxy_rules_last_queued_timestamp_seconds",
        "sync_proxy_rules_service_changes_total",
        "sync_proxy_rules_endpoint_changes_total",
        "proxy_healthz_total",
        "proxy_livez_total",
    ] {
        eventually(name, || {
            proxy_metric(node, &format!("kubeproxy_{name}")) > 0.0
        });
    }
}

fn node_port_addresses(cluster: &ProxyCluster, service: &Service<'_>, mode: ProxyMode) {
    let primary = service.node_port(&cluster.local_node);
    let second = SocketAddr::new(cluster.external_ip(V4), primary.port());
    cluster
        .local_node
        .sh(&format!("ip addr add {} dev lo", second.ip()));
    if mode == ProxyMode::Nftables {
        External.until_refused(second);
    } else {
        External.until_served_by(second, &[&cluster.local_backend]);
    }
    for (ranges, served, refused) in [
        (format!("{}/32", second.ip()), second, primary),
        ("primary".into(), primary, second),
    ] {
        cluster.configure(&format!("nodePortAddresses: [{ranges}]"));
        External.until_served_by(served, &[&cluster.local_backend]);
        External.until_refused(refused);
        assert!(cluster.host_network_pod.client.fails_with(
            ([127, 0, 0, 1], primary.port()).into(),
            ErrorKind::ConnectionRefused
        ));
    }
    if lab::proxy() == Daemon::Ours || lab::env_value("MINOR_VERSION") >= "1.37" {
        node_port_words(cluster, [primary, second], mode);
    } else {
        upstream_proxy_fails("it takes only a lone `primary` before 1.37", || {
            let start = "timeout 60 kube-proxy --init-only --nodeport-addresses=primary,localhost --conntrack-max-per-core=0";
            let log = cluster.local_node.try_sh(start).stderr;
            assert!(!log.contains("NodePortAddresses"));
        });
    }
}

fn node_port_words(cluster: &ProxyCluster, [primary, second]: [SocketAddr; 2], mode: ProxyMode) {
    let backends = [&cluster.local_backend];
    let from_node = &cluster.host_network_pod.client;
    let localhost = ([127, 0, 0, 1], primary.port()).into();
    cluster.configure("nodePortAddresses: [primary, localhost, 192.0.2.0/24]");
    External.until_served_by(primary, &backends);
    External.until_refused(second);
    if mode == ProxyMode::Nftables {
        from_node.until_refused(localhost);
    } else {
        from_node.until_served_by(localhost, &backends);
    }
    cluster.configure("nodePortAddresses: [primary, all]");
    External.until_served_by(second, &backends);
}

/// Uses UDP, since no mode balances it in the socket.
fn masquerading(cluster: &ProxyCluster, service: &Service<'_>, mode: ProxyMode) {
    let route = cluster
        .local_node
        .sh(&format!("ip -o route get {}", cluster.client_pod.ip(V4)));
    let interface = route.split(' ').nth(2).expect("the pod's interface");
    let by_name = |name| {
        format!("{{detectLocalMode: BridgeInterface, detectLocal: {{bridgeInterface: {name}}}}}")
    };
    let by_prefix = |name| {
        format!(
            "{{detectLocalMode: InterfaceNamePrefix, detectLocal: {{interfaceNamePrefix: {name}}}}}"
        )
    };
    let cases = [
        (
            format!(
                "{}: {{masqueradeAll: true, masqueradeBit: 20}}",
                mode.config_section()
            ),
            true,
        ),
        ("clusterCIDR: ''".into(), false),
        ("clusterCIDR: 10.1.0.0/16".into(), true),
        (
            "{clusterCIDR: 10.1.0.0/16, detectLocalMode: NodeCIDR}".into(),
            false,
        ),
        (by_name("veth"), true),
        (by_name(interface), false),
        (by_prefix("cali"), true),
        (by_prefix("veth"), false),
    ];
    for (fields, masqueraded) in cases {
        cluster.configure(&fields);
        let source = if masqueraded {
            V4.gateway(&cluster.local_node)
        } else {
            cluster.client_pod.ip(V4)
        };
        let reply = || {
            cluster
                .client_pod
                .client
                .udp_flow(service.address())
                .exchange(20)
        };
        eventually(&format!("the source {source} with {fields}"), || {
            reply().is_ok_and(|reply| reply.client == source)
        });
    }
}

/// These settings belong to the node's own network namespace.
fn conntrack(cluster: &ProxyCluster) {
    cluster.configure("conntrack: {maxPerCore: 0, tcpBeLiberal: true, tcpEstablishedTimeout: 2h, udpTimeout: 45s, udpStreamTimeout: 3m}");
    let names = "{tcp_be_liberal,tcp_timeout_established,tcp_timeout_close_wait,udp_timeout,udp_timeout_stream}";
    assert_eq!(
        cluster.local_node.sh(&format!(
            "echo $(sysctl -n net.netfilter.nf_conntrack_{names})"
        )),
        "1 7200 3600 45 180"
    );
}
