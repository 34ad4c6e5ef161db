//! Switches from kube-proxy through each of our modes and back. No request may fail, and no other program's rule may
//! change.

use blackbox::Daemon::{self, Ours, Upstream};
use blackbox::{Node, eventually};

use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service, under_load};

/// What a proxy may leave on a node, and a command that succeeds if it has.
const PROXY_ARTIFACTS: [(&str, &str); 7] = [
    (
        "their chains",
        "iptables-save | grep -E 'KUBE-(SVC|SEP|FORWARD|POSTROUTING)'",
    ),
    ("their table", "nft list chain ip kube-proxy services"),
    // Calico detects nftables mode by a table of this name that has a chain.
    (
        "their table's name",
        "nft list table ip kube-proxy | grep chain",
    ),
    (
        "our rules in their chains",
        "iptables-save | grep -- '--comment .\\?proxy-rs'",
    ),
    ("our chains", "iptables-save | grep PROXY-RS"),
    ("our table", "nft list table ip proxy-rs"),
    ("our pins", "ls /sys/fs/bpf/proxy-rs"),
];

#[track_caller]
pub fn until_artifacts(node: &Node, expected: &[&str]) {
    eventually(&format!("just {expected:?} on the node"), || {
        let found = PROXY_ARTIFACTS
            .iter()
            .filter(|(_, probe)| node.try_sh(probe).success);
        found.map(|(name, _)| name).eq(expected)
    });
}

pub fn install_our_unit(node: &Node) {
    node.install("proxy-rs");
    let unit = include_str!("../../../systemd/proxy-rs.service");
    node.write(
        "/etc/systemd/system/proxy-rs.service",
        unit.replace("/usr/bin/", ""),
    );
    node.sh("systemctl daemon-reload");
}

/// Starting our unit stops kube-proxy's, and returns once our rules are in place.
pub fn switch_to_ours(node: &Node, mode: &str) {
    node.sh(&format!(
        "sed 's/^mode: .*/mode: {mode}/' /etc/kubernetes/kube-proxy.yaml >/etc/kubernetes/proxy-rs.yaml
        systemctl restart proxy-rs"
    ));
}

pub fn switch_to_upstream(node: &Node, mode: &str, is_serving: &str) {
    node.sh(&format!("sed -i 's/^mode: .*/mode: {mode}/' /etc/kubernetes/kube-proxy.yaml; systemctl start kube-proxy"));
    eventually("kube-proxy to write its rules", || {
        node.try_sh(is_serving).success
    });
}

#[test]
fn no_switch_of_proxy_or_mode_loses_a_request() {
    let cluster = ProxyCluster::new(1, Upstream, ProxyMode::Iptables);
    let node = &cluster.local_node;
    install_our_unit(node);
    node.sh(
        "iptables -w -t nat -N NEIGHBOUR; iptables -w -t nat -A NEIGHBOUR -j KUBE-MARK-MASQ
        iptables -w -t nat -A PREROUTING -d 192.0.2.1 -j NEIGHBOUR
        nft 'add table ip neighbour; add chain ip neighbour theirs'",
    );
    let others = || {
        node.sh("iptables-save | grep -E 'NEIGHBOUR|^-A KUBE-FIREWALL|HINT' | sort; nft list table ip neighbour")
    };
    let before = others();

    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: NodePort",
        &[&cluster.local_backend],
    );
    let routes = [
        (&cluster.client_pod.client, service.address()),
        (&External, service.node_port(node)),
    ];
    routes
        .iter()
        .for_each(|(client, address)| client.until_served_by(*address, &[&cluster.local_backend]));
    let mut servers = [&cluster.remote_backend, &cluster.local_backend]
        .into_iter()
        .cycle();
    // Rules that were left behind would go on leading to the old backend.
    let mut follows = || {
        let server = servers.next().expect("an endless list");
        service.set_backends(&[server]);
        routes
            .iter()
            .for_each(|(client, address)| client.until_served_by(*address, &[server]));
    };
    let mut switch = |daemon: Daemon, mode: &str, artifacts: &[&str]| {
        if daemon == Ours {
            switch_to_ours(node, mode);
        } else {
            let rules = match mode {
                "iptables" => "iptables-save | grep KUBE-",
                _ => "nft list table ip kube-proxy",
            };
            switch_to_upstream(
                node,
                mode,
                &format!("{rules} | grep -F {}", service.address().ip()),
            );
            // kube-proxy must win while our stale rules are still there.
            follows();
            node.sh("proxy-rs --cleanup; proxy-rs --cleanup");
        }
        until_artifacts(node, artifacts);
        follows();
    };
    let their_table = ["their table", "their table's name"];
    let entries = "our rules in their chains";
    let our_chains = [entries, "our chains"];
    let our_table = ["their table's name", entries, "our table"];
    let our_programs = ["their table's name", entries, "our table", "our pins"];
    under_load(node, &routes, || {
        switch(Ours, "ebpf", &our_programs);
        switch(Ours, "nftables", &our_table);
        switch(Ours, "iptables", &our_chains);
        switch(Upstream, "nftables", &their_table);
        switch(Ours, "ebpf", &our_programs);
        switch(Ours, "iptables", &our_chains);
        switch(Upstream, "iptables", &["their chains"]);
        switch(Ours, "nftables", &our_table);
        node.sh("kill -KILL $(systemctl show -P MainPID proxy-rs)");
        switch(Upstream, "nftables", &their_table);
        switch(Ours, "iptables", &our_chains);
        switch(Ours, "ebpf", &our_programs);
        switch(Upstream, "iptables", &["their chains"]);
    });
    assert_eq!(others(), before);
}
