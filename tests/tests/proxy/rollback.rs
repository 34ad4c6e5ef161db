//! kube-proxy comes back, after proxy-rs or beside it. The stale rules of whichever has ended must not serve.

use std::net::SocketAddr;

use blackbox::Daemon::Upstream;
use blackbox::{Node, Throwaway, eventually};

use crate::mode_switch::{install_our_unit, switch_to_ours, switch_to_upstream, until_artifacts};
use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service};

/// Services that have changed in ways that leave kube-proxy nothing to translate, so that stale rules would show.
struct Withdrawn<'a> {
    cluster: &'a ProxyCluster,
    emptied: Service<'a>,
    narrowed: Service<'a>,
    deleted: Option<Service<'a>>,
    node_port: SocketAddr,
    balancer: SocketAddr,
}

impl<'a> Withdrawn<'a> {
    fn create(cluster: &'a ProxyCluster) -> Self {
        let service =
            |fields| Service::with_backends(&cluster.test, V4, fields, &[&cluster.local_backend]);
        let deleted = service("type: NodePort");
        let narrowed = service("type: LoadBalancer");
        Self {
            cluster,
            emptied: service(""),
            node_port: deleted.node_port(&cluster.local_node),
            balancer: narrowed.set_load_balancer_ingress(cluster.external_ip(V4), "VIP"),
            deleted: Some(deleted),
            narrowed,
        }
    }

    fn withdraw(&mut self) {
        self.emptied.set_backends(&[]);
        self.narrowed
            .patch("loadBalancerSourceRanges: [192.0.2.0/24]");
        self.deleted = None;
    }

    #[track_caller]
    fn until_served(&self) {
        let backends = [&self.cluster.local_backend];
        for pod in [&self.cluster.client_pod, &self.cluster.host_network_pod] {
            pod.client
                .until_served_by(self.emptied.address(), &backends);
        }
        External.until_served_by(self.node_port, &backends);
        External.until_served_by(self.balancer, &backends);
    }

    #[track_caller]
    fn until_closed(&self) {
        for pod in [&self.cluster.client_pod, &self.cluster.host_network_pod] {
            pod.client.until_refused(self.emptied.address());
        }
        External.until_refused(self.node_port);
        External.until_dropped(self.balancer);
    }
}

/// No code of ours runs after the kill, as with a pod that crashes and is then deleted, and nobody cleans up.
#[test]
fn the_rules_of_a_killed_proxy_serve_until_kube_proxy_has_its_own_and_no_longer() {
    let cluster = ProxyCluster::new(1, Upstream, ProxyMode::Iptables);
    let node = &cluster.local_node;
    install_our_unit(node);
    for (ours, theirs) in [
        ("ebpf", "iptables"),
        ("nftables", "nftables"),
        ("ipvs", "iptables"),
        ("ipvs", "nftables"),
        ("iptables", "iptables"),
    ] {
        println!("from {ours} to kube-proxy's {theirs}");
        let mut services = Withdrawn::create(&cluster);
        switch_to_ours(node, ours);
        node.sh("kill -KILL $(systemctl show -P MainPID proxy-rs); systemctl stop proxy-rs");
        services.withdraw();
        services.until_served();
        switch_to_upstream(node, theirs, "true");
        services.until_closed();
    }
}

const HAS_SYNCED: &str = "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID kube-proxy) | grep 'SyncProxyRules complete.*IPv4'";

/// Starts a cluster whose node lets both units run at once, and whose kube-proxy logs its syncs.
fn cluster_for_both_proxies(sync_period: &str) -> ProxyCluster {
    let cluster = ProxyCluster::new(1, Upstream, ProxyMode::Iptables);
    install_our_unit(&cluster.local_node);
    cluster.local_node.sh(&format!(
        "sed -i /^Conflicts=/d /etc/systemd/system/proxy-rs.service; systemctl daemon-reload
        echo 'logging: {{verbosity: 2}}' >>/etc/kubernetes/kube-proxy.yaml
        printf '%s: {{syncPeriod: {sync_period}}}\\n' iptables nftables ipvs >>/etc/kubernetes/kube-proxy.yaml"
    ));
    cluster
}

/// That happens when kube-proxy's DaemonSet is restored before ours is removed, or by `kubeadm upgrade`.
#[test]
fn of_two_proxies_that_have_run_side_by_side_the_one_that_is_left_serves() {
    let cluster = cluster_for_both_proxies("2s");
    let node = &cluster.local_node;
    for (ours, theirs, stopped) in [
        ("iptables", "iptables", "kube-proxy"),
        ("iptables", "iptables", "proxy-rs"),
        ("ebpf", "iptables", "proxy-rs"),
        ("nftables", "nftables", "proxy-rs"),
    ] {
        println!("{ours} beside kube-proxy's {theirs}, until {stopped} stops");
        node.sh("systemctl stop kube-proxy");
        let mut services = Withdrawn::create(&cluster);
        switch_to_ours(node, ours);
        switch_to_upstream(node, theirs, HAS_SYNCED);
        services.until_served();
        node.sh(&format!("systemctl stop {stopped}"));
        services.withdraw();
        services.until_closed();
    }
}

#[test]
fn a_kube_proxy_that_runs_beside_us_keeps_its_rules_for_the_moment_when_we_go() {
    let cluster = cluster_for_both_proxies("3s");
    let node = &cluster.local_node;
    let services = Withdrawn::create(&cluster);
    node.sh("systemctl stop kube-proxy");
    switch_to_ours(node, "ebpf");
    switch_to_upstream(node, "iptables", HAS_SYNCED);
    // The third time shows that we have waited longer than for a kube-proxy that has ended.
    eventually("kube-proxy to miss its canary three times", || {
        let missed = node.sh("journalctl -o cat -u kube-proxy | grep 'canary deleted' || true");
        // Each IP family logs it.
        missed.lines().count() >= 2 * 3
    });
    assert!(
        !node
            .sh("journalctl -o cat -u proxy-rs")
            .contains("removing the rules of a kube-proxy")
    );
    node.sh("systemctl kill --signal STOP kube-proxy; systemctl stop proxy-rs; proxy-rs --cleanup");
    services.until_served();
    node.sh("systemctl kill --signal CONT kube-proxy");
}

#[test]
fn a_kube_proxy_that_has_come_and_gone_does_not_serve_during_our_restart() {
    let cluster = cluster_for_both_proxies("2s");
    let node = &cluster.local_node;
    for ours in ["ebpf", "ipvs", "iptables"] {
        println!("in {ours} mode");
        node.sh("systemctl stop kube-proxy");
        switch_to_ours(node, ours);
        switch_to_upstream(node, "iptables", HAS_SYNCED);
        node.sh("systemctl stop kube-proxy");
        let services = Withdrawn::create(&cluster);
        services.until_served();
        eventually("our rule to be back in its chain", || {
            node.sh("iptables -w -t nat -S KUBE-SERVICES || true")
                .contains("proxy-rs")
        });
        node.sh("systemctl stop proxy-rs");
        services.until_served();
    }
}

/// With a long sync period, only a notification can make the proxy look.
#[test]
fn changes_to_the_chains_that_we_share_with_kube_proxy_are_noticed_at_once() {
    let cluster = cluster_for_both_proxies("1h");
    let node = &cluster.local_node;
    node.sh("systemctl stop kube-proxy");
    let mut services = Withdrawn::create(&cluster);
    switch_to_ours(node, "iptables");
    services.until_served();
    // The check that follows the first sync would hide a missed notification.
    node.sh("sleep 1; iptables -w -t nat -F KUBE-SERVICES");
    services.until_served();

    switch_to_ours(node, "ipvs");
    // kube-proxy deletes our marker at its start. This holds its sync back until we have set that again.
    hold_back(node, "nft", "nat-prerouting");
    switch_to_upstream(node, "nftables", "test -e /run/held");
    until_artifacts(node, &["our rules in their chains", "our table"]);
    node.sh("sleep 1; touch /run/released");
    until_artifacts(node, &["their table", "their table's name", "our table"]);
    node.sh("systemctl stop proxy-rs");
    services.withdraw();
    services.until_closed();
}

/// Makes a program's input that has this word wait for `/run/released`, as the first sync of a large cluster waits.
fn hold_back(node: &Node, program: &str, word: &str) {
    node.write(
        &format!("/usr/local/sbin/{program}"),
        format!(
            r#"#!/bin/sh
            case " $* " in *" --noflush "* | *" -f - "*) ;; *) exec /usr/sbin/{program} "$@" ;; esac
            input=$(cat)
            case $input in *{word}*) touch /run/held; until [ -e /run/released ]; do sleep 0.1; done; esac
            printf '%s\n' "$input" | /usr/sbin/{program} "$@""#
        ),
    );
    node.sh(&format!(
        "chmod +x /usr/local/sbin/{program}; rm -f /run/held /run/released"
    ));
}

#[test]
fn a_clean_up_during_the_first_sync_of_kube_proxy_leaves_it_its_jumps() {
    let cluster = ProxyCluster::new(1, Upstream, ProxyMode::Iptables);
    let node = &cluster.local_node;
    install_our_unit(node);
    let services = Withdrawn::create(&cluster);
    for ours in ["nftables", "iptables"] {
        println!("after {ours} mode");
        switch_to_ours(node, ours);
        hold_back(node, "iptables-restore", "KUBE-SVC-");
        switch_to_upstream(node, "iptables", "test -e /run/held");
        node.sh("proxy-rs --cleanup; touch /run/released");
        services.until_served();
        until_artifacts(node, &["their chains"]);
    }
}

/// Nothing else of ours or the kubelet's creates the `filter` table there.
#[test]
fn the_clean_up_finds_a_marker_in_a_legacy_back_end_that_has_only_nat() {
    let node = Throwaway::boot();
    node.install("proxy-rs");
    node.sh("ip6tables-legacy -w -t nat -N KUBE-SERVICES
        ip6tables-legacy -w -t nat -A KUBE-SERVICES -m comment --comment proxy-rs -j CONNMARK --set-xmark 0x8000/0x8000");
    assert_eq!(node.sh("cat /proc/net/ip6_tables_names"), "nat");
    node.sh("proxy-rs --cleanup");
    assert!(!node.sh("ip6tables-legacy-save").contains("KUBE"));
}
