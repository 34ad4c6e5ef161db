//! From kube-proxy through each of our modes and back, with no request lost and no one else's rule touched.

use blackbox::{Daemon, Node, eventually, lab};

use crate::support::Client::Outside;
use crate::support::Family::V4;
use crate::support::{Mode, Rig, Service, under_load};

/// What a proxy may leave on a node, and a command that succeeds if it has.
const TRACES: [(&str, &str); 6] = [
    (
        "their chains",
        "iptables-save | grep -E 'KUBE-(SERVICES|SVC|SEP|FORWARD|POSTROUTING)'",
    ),
    ("their table", "nft list chain ip kube-proxy services"),
    // Calico looks for this.
    (
        "their table's name",
        "nft list table ip kube-proxy | grep chain",
    ),
    ("our chains", "iptables-save | grep PROXY-RS"),
    ("our table", "nft list table ip proxy-rs"),
    ("our pins", "ls /sys/fs/bpf/proxy-rs"),
];

#[track_caller]
fn until_traces(node: &Node, expected: &[&str]) {
    eventually(&format!("just {expected:?} on the node"), || {
        let found = TRACES
            .iter()
            .filter(|(_, probe)| node.try_sh(probe).success);
        found.map(|(name, _)| name).eq(expected)
    });
}

/// Our own unit stops kube-proxy's, and has started when the rules are in place.
fn start_ours(node: &Node, mode: &str) {
    node.sh(&format!(
        "sed 's/^mode: .*/mode: {mode}/' /etc/kubernetes/kube-proxy.yaml >/etc/kubernetes/proxy-rs.yaml
        systemctl restart proxy-rs"
    ));
}

fn go_back(node: &Node, mode: &str, is_serving: &str) {
    node.sh(&format!("sed -i 's/^mode: .*/mode: {mode}/' /etc/kubernetes/kube-proxy.yaml; systemctl start kube-proxy"));
    eventually("kube-proxy to write its rules", || {
        node.try_sh(is_serving).success
    });
    node.sh("proxy-rs --cleanup; proxy-rs --cleanup");
}

#[test]
fn no_switch_loses_a_request() {
    let rig = Rig::new(1, Daemon::Upstream, Mode::Iptables);
    let node = &rig.near;
    node.write(
        "/usr/bin/proxy-rs",
        std::fs::read(lab::built("proxy-rs")).expect("our proxy"),
    );
    node.write(
        "/etc/systemd/system/proxy-rs.service",
        include_str!("../../../systemd/proxy-rs.service"),
    );
    node.sh("chmod +x /usr/bin/proxy-rs; systemctl daemon-reload
        iptables -w -t nat -N NEIGHBOUR; iptables -w -t nat -A NEIGHBOUR -j KUBE-MARK-MASQ
        iptables -w -t nat -A PREROUTING -d 192.0.2.1 -j NEIGHBOUR
        nft 'add table ip neighbour; add chain ip neighbour theirs'");
    let others = || {
        node.sh("iptables-save | grep -E 'NEIGHBOUR|^-A KUBE-FIREWALL|HINT' | sort; nft list table ip neighbour")
    };
    let before = others();

    let service = Service::serving(&rig.test, V4, "type: NodePort", &[&rig.near_server]);
    let routes = [
        (&rig.pod.client, service.address()),
        (&Outside, service.node_port(node)),
    ];
    routes
        .iter()
        .for_each(|(client, address)| client.until_served_by(*address, &[&rig.near_server]));
    let mut servers = [&rig.far_server, &rig.near_server].into_iter().cycle();
    // Rules that were left behind would go on leading to the old backend.
    let mut settles = |traces: &[&str]| {
        until_traces(node, traces);
        let server = servers.next().expect("an endless list");
        service.serve_from(&[server]);
        routes
            .iter()
            .for_each(|(client, address)| client.until_served_by(*address, &[server]));
    };
    let is_listed = |rules| format!("{rules} | grep -F {}", service.address().ip());
    under_load(node, &routes, || {
        start_ours(node, "nftables");
        settles(&["their table's name", "our table"]);
        start_ours(node, "iptables");
        settles(&["our chains"]);
        go_back(node, "nftables", &is_listed("nft list table ip kube-proxy"));
        settles(&["their table", "their table's name"]);
        start_ours(node, "ebpf");
        settles(&["their table's name", "our table", "our pins"]);
        start_ours(node, "iptables");
        settles(&["our chains"]);
        start_ours(node, "ebpf");
        settles(&["our table", "our pins"]);
        go_back(node, "iptables", &is_listed("iptables-save"));
        settles(&["their chains"]);
    });
    assert_eq!(others(), before);
}
