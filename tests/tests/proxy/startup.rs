//! What the proxy does when it finds the node taken, its files changed, or kube-proxy's `ipvs` mode configured.

use std::io::{ErrorKind, Read};
use std::net::TcpListener;

use blackbox::{Daemon, Node, eventually, http_get, lab};

use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, ProxyMode, Service, read_greeting, until_node_event};

const RUN_ANOTHER: &str = "kube-proxy --config=/etc/kubernetes/kube-proxy.yaml";

#[test]
fn the_proxy_is_the_only_writer_follows_its_files_and_replaces_ipvs() {
    let cluster = ProxyCluster::new(1, Daemon::Ours, ProxyMode::Ebpf);
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: NodePort",
        &[&cluster.local_backend],
    );
    for mode in ["nftables", "iptables", "ebpf"] {
        a_held_health_port(&cluster, &service, mode);
        a_second_proxy(&cluster, &service);
    }
    the_placeholder_needs_no_history(&cluster.local_node);
    settings_that_fail_only_warn(&cluster.local_node);
    an_edit_of_the_configuration(&cluster);
    a_renewed_certificate(&cluster, &service);
    ipvs_mode(&cluster, &service);
    a_kubeconfig_with_no_server(&cluster, &service);
    if lab::dual_stack() {
        no_ipv6_rules(&cluster);
    }
}

#[track_caller]
fn until_logged(node: &Node, unit: &str, words: &str) {
    let log = format!(
        "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID {unit})"
    );
    eventually(&format!("{unit} to log {words:?}"), || {
        node.sh(&log).contains(words)
    });
}

#[track_caller]
fn follows_changes(cluster: &ProxyCluster, service: &Service<'_>) {
    for server in [&cluster.remote_backend, &cluster.local_backend] {
        service.set_backends(&[server]);
        cluster
            .client_pod
            .client
            .until_served_by(service.address(), &[server]);
    }
}

/// A k3s agent's kube-proxy holds the port on loopback.
fn a_held_health_port(cluster: &ProxyCluster, service: &Service<'_>, mode: &str) {
    let node = &cluster.local_node;
    node.sh(&format!(
        "systemctl stop kube-proxy; kube-proxy --cleanup
        sed -i 's/^mode: .*/mode: {mode}/' /etc/kubernetes/kube-proxy.yaml"
    ));
    let port = node
        .in_netns(|| TcpListener::bind("127.0.0.1:10256"))
        .expect("a free port");
    node.sh("systemctl start kube-proxy");
    until_logged(node, "kube-proxy", "holds the health port 10256");
    until_node_event(node, "FailedToStartProxierHealthcheck", "Writing no rules");
    let rules = node.sh("nft list ruleset; ls /sys/fs/bpf").to_lowercase();
    assert!(!rules.contains("proxy-rs"), "{rules}");
    drop(port);
    cluster
        .client_pod
        .client
        .until_served_by(service.address(), &[&cluster.local_backend]);
}

fn a_second_proxy(cluster: &ProxyCluster, service: &Service<'_>) {
    let node = &cluster.local_node;
    node.sh(&format!(
        "systemd-run --quiet --collect --unit=second {RUN_ANOTHER}"
    ));
    until_logged(node, "second", "another proxy-rs is running");
    let cleanup = node.try_sh("kube-proxy --cleanup");
    assert!(
        !cleanup.success && cleanup.stderr.contains("another proxy-rs is running"),
        "{cleanup:?}"
    );
    node.sh("systemctl stop second");
    follows_changes(cluster, service);
}

/// No kube-proxy has ever run on this node, which is also how it looks after a reboot.
fn the_placeholder_needs_no_history(node: &Node) {
    let placeholder = "nft list chain ip kube-proxy nat-prerouting";
    node.sh(placeholder);
    node.sh("nft delete table ip kube-proxy; nft delete table ip proxy-rs");
    eventually("the placeholder to come back", || {
        node.try_sh(placeholder).success
    });
}

/// As on kind, the node shares its host's conntrack table and cannot raise the limit.
fn settings_that_fail_only_warn(node: &Node) {
    let init = node.try_sh("kube-proxy --init-only --conntrack-min=2000000000");
    assert!(
        init.success && init.stderr.contains("nf_conntrack_max"),
        "{init:?}"
    );
    assert!(!init.stderr.contains("hashsize"), "{init:?}");
}

fn an_edit_of_the_configuration(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    node.sh("echo 'logging: {verbosity: 4}' >>/etc/kubernetes/kube-proxy.yaml");
    until_logged(node, "kube-proxy", "DEBUG");
    assert!(
        node.journal("kube-proxy")
            .contains("the configuration file has changed")
    );
}

/// The proxy starts with the kubelet's certificate, with which it may not list EndpointSlices.
fn a_renewed_certificate(cluster: &ProxyCluster, service: &Service<'_>) {
    let node = &cluster.local_node;
    node.sh("cd /etc/kubernetes
        sed -n 's/^ *client-.*-data: //p' proxy.conf | while read -r part; do base64 -d <<<$part; done >renewed.pem
        cp /var/lib/kubelet/pki/kubelet-client-current.pem proxy.pem
        sed -i -E 's/(client-(certificate|key))-data: .*/\\1: proxy.pem/' proxy.conf
        systemctl restart kube-proxy");
    until_logged(node, "kube-proxy", "forbidden");
    let health = http_get((node.ip(), 10256).into(), "/healthz");
    assert!(health.is_err_and(|reply| reply.to_string().contains(" 503 ")));
    let process = || node.sh("systemctl show -P MainPID kube-proxy");
    let before = process();
    node.sh("mv /etc/kubernetes/{renewed,proxy}.pem");
    follows_changes(cluster, service);
    assert_eq!(process(), before);
}

/// The lab's kernel may have no IPVS. `make test-vm` switches from and to the real one.
fn ipvs_mode(cluster: &ProxyCluster, service: &Service<'_>) {
    let node = &cluster.local_node;
    node.sh(&format!(
        "ip link add kube-ipvs0 type bridge; ip addr add {} dev kube-ipvs0
        iptables -w -N KUBE-IPVS-FILTER; iptables -w -A INPUT -j KUBE-IPVS-FILTER",
        service.address().ip()
    ));
    cluster
        .host_network_pod
        .client
        .until_translated(node, service.address(), true);
    let mut open = cluster
        .host_network_pod
        .client
        .connect(service.address())
        .expect("a connection");
    read_greeting(&open).expect("a greeting");
    assert_eq!(
        open.local_addr().expect("an address").ip(),
        service.address().ip()
    );
    cluster.configure("{mode: ipvs, ipvs: {scheduler: lc, strictARP: true}}");
    until_logged(
        node,
        "kube-proxy",
        "the IPVS scheduler \"lc\" has no equivalent",
    );
    let aborted = open.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(aborted, Err(ErrorKind::ConnectionAborted));
    let leftovers = node.sh("ip -o link; iptables-save; ls /sys/fs/bpf; nft list tables");
    for leftover in ["kube-ipvs0", "KUBE-IPVS", "table ip kube-proxy"] {
        assert!(!leftovers.contains(leftover), "{leftover} in {leftovers}");
    }
    assert_eq!(
        node.sh("echo $(sysctl -n net.ipv4.conf.all.arp_{ignore,announce})"),
        "1 2"
    );
    let both = [&cluster.local_backend, &cluster.remote_backend];
    service.set_backends(&both);
    let address = service.node_port(node);
    External.until_served_by(address, &both);
    let ask = |_| External.request(address).expect("an answer").server;
    let servers: Vec<_> = (0..20).map(ask).collect();
    assert!(
        servers.windows(2).all(|pair| pair[0] != pair[1]),
        "{servers:?}"
    );
}

fn a_kubeconfig_with_no_server(cluster: &ProxyCluster, service: &Service<'_>) {
    cluster.local_node.sh(&format!(
        "sed -i '/^ *server:/d' /etc/kubernetes/proxy.conf
        sed -i 's|^ExecStart=.*|& --master=https://{}:6443|' /usr/lib/systemd/system/kube-proxy.service
        systemctl daemon-reload; systemctl restart kube-proxy",
        lab::HUB_IP
    ));
    follows_changes(cluster, service);
}

/// The IPv4 half of a dual-stack Service must still be served.
fn no_ipv6_rules(cluster: &ProxyCluster) {
    let node = &cluster.local_node;
    node.sh("rm /usr/sbin/ip6tables*");
    cluster.configure("mode: iptables");
    until_logged(node, "kube-proxy", "serving only IPv4");
    let backends = [&cluster.local_backend];
    let service = Service::new(&cluster.test, V4, "");
    service.patch("ipFamilyPolicy: RequireDualStack, ipFamilies: [IPv4, IPv6]");
    service.set_backends(&backends);
    let client = &cluster.client_pod.client;
    client.until_served_by(service.address(), &backends);
}
