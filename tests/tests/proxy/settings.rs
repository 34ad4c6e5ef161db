//! The configuration's effect on traffic and on the kernel, and what the proxy says about itself.

use std::io::ErrorKind;
use std::net::SocketAddr;

use blackbox::{Node, eventually, http_get, lab};

use crate::support::Client::Outside;
use crate::support::Family::V4;
use crate::support::{Mode, Rig, Service, metric};

in_every_mode!(each_setting_has_its_effect);

fn each_setting_has_its_effect(mode: Mode) {
    let rig = Rig::new(1, lab::proxy(), mode);
    let service = Service::serving(&rig.test, V4, "type: NodePort", &[&rig.near_server]);
    Outside.until_served_by(service.node_port(&rig.near), &[&rig.near_server]);
    health_and_metrics(&rig.near, mode);
    node_port_addresses(&rig, &service, mode);
    masquerading(&rig, &service, mode);
    conntrack(&rig);
}

fn health_and_metrics(node: &Node, mode: Mode) {
    let proxy_mode = node.in_network(|| http_get(([127, 0, 0, 1], 10249).into(), "/proxyMode"));
    assert_eq!(proxy_mode.expect("an answer"), mode.name(lab::proxy()));
    let health =
        |path| http_get(SocketAddr::new(node.ip(), 10256), path).map_err(|reply| reply.to_string());
    assert!(
        health("/healthz")
            .expect("a healthy proxy")
            .contains("lastUpdated")
    );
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
        eventually(name, || metric(node, &format!("kubeproxy_{name}")) > 0.0);
    }
}

fn node_port_addresses(rig: &Rig, service: &Service<'_>, mode: Mode) {
    let primary = service.node_port(&rig.near);
    let second = SocketAddr::new(rig.external_ip(V4), primary.port());
    rig.near.sh(&format!("ip addr add {} dev lo", second.ip()));
    if mode == Mode::Nftables {
        Outside.until_refused(second);
    } else {
        Outside.until_served_by(second, &[&rig.near_server]);
    }
    for (ranges, served, refused) in [
        (format!("{}/32", second.ip()), second, primary),
        ("primary".into(), primary, second),
    ] {
        rig.configure(&format!("nodePortAddresses: [{ranges}]"));
        Outside.until_served_by(served, &[&rig.near_server]);
        Outside.until_refused(refused);
        assert!(rig.host.client.fails_with(
            ([127, 0, 0, 1], primary.port()).into(),
            ErrorKind::ConnectionRefused
        ));
    }
}

/// Through UDP, which no mode balances in the socket.
fn masquerading(rig: &Rig, service: &Service<'_>, mode: Mode) {
    let route = rig.near.sh(&format!("ip -o route get {}", rig.pod.ip(V4)));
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
                mode.section()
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
        rig.configure(&fields);
        let source = if masqueraded {
            V4.gateway(&rig.near)
        } else {
            rig.pod.ip(V4)
        };
        let reply = || rig.pod.client.flow(service.address()).exchange(20);
        eventually(&format!("the source {source} with {fields}"), || {
            reply().is_ok_and(|reply| reply.client == source)
        });
    }
}

/// These settings belong to the node's own network namespace.
fn conntrack(rig: &Rig) {
    rig.configure("conntrack: {maxPerCore: 0, tcpBeLiberal: true, tcpEstablishedTimeout: 2h, udpTimeout: 45s, udpStreamTimeout: 3m}");
    let names = "{tcp_be_liberal,tcp_timeout_established,tcp_timeout_close_wait,udp_timeout,udp_timeout_stream}";
    assert_eq!(
        rig.near.sh(&format!(
            "echo $(sysctl -n net.netfilter.nf_conntrack_{names})"
        )),
        "1 7200 3600 45 180"
    );
}
