//! The whole path on the shared nodes: selectors, real slices, cluster DNS, and the proxy that the lab started.

use blackbox::{Node, Test, eventually, lab, upstream_proxy_fails};

use crate::support::{Client, IpFamily, TestServer};

#[test]
fn a_pod_finds_a_service_by_name_and_is_refused_once_it_is_empty() {
    let test = Test::new();
    let [client, web] = TestServer::start(
        &test,
        [
            ("client", &Node::named("node1")),
            ("web", &Node::named("node2")),
        ],
    );
    let address = test.expose("web", 9000);
    assert_eq!(
        client.client.source_ip_seen_by(address, &web),
        client.ip(IpFamily::V4)
    );
    let pod = test.pod_named("client");
    eventually("the name to lead to the pod", || {
        pod.try_sh("main", "nc -w 2 web 80 </dev/null")
            .stdout
            .starts_with("web ")
    });
    test.pod_named("web").delete();
    client.client.until_refused(address);
}

#[test]
fn only_a_pod_with_nat_rules_of_its_own_is_translated() {
    let test = Test::new();
    let node = Node::named("node1");
    let [plain, meshed, host, web] = TestServer::start(
        &test,
        ["plain", "meshed", "host", "web"].map(|name| (name, &node)),
    );
    let address = test.expose("web", 9000);
    meshed.in_netns("iptables -w -t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT");
    let is_translated = |client: &Client| {
        client.until_served_by(address, &[&web]);
        Client::is_translated(&node, &client.connect(address).expect("a connection"))
    };
    assert!(is_translated(&meshed.client));
    upstream_proxy_fails("it has no socket programs", || {
        assert!(!is_translated(&plain.client) && !is_translated(&host.client));
        // Run curl through systemd, since only then is it in the node's cgroup, where the socket programs are attached.
        let port = node
            .sh("systemd-run -qP curl -sk -o /dev/null -w '%{local_port}' https://10.96.0.1/livez");
        let entries = node.sh(&format!(
            "conntrack -L -p tcp --orig-src {} --orig-port-src {port}",
            node.ip()
        ));
        assert!(
            entries.contains(&format!("dst={} sport={port} dport=6443", lab::HUB_IP)),
            "{entries}"
        );
    });
}
