//! What changes under a running kubelet, or between two of its starts.

use blackbox::*;

fn internal_ip(node: &Value) -> Option<&str> {
    let mut addresses = node["status"]["addresses"].items().iter();
    Some(addresses.find(|address| address["type"] == "InternalIP")?["address"].text())
}

fn until_node_event(node: &Node, reason: &str) {
    eventually(&format!("the Node's event {reason}"), || {
        let events = api::list("Event", "default", "");
        events
            .iter()
            .any(|event| event["reason"] == reason && event["involvedObject"]["name"] == *node.name)
    });
}

fn put_manifest(test: &Test, node: &Node, name: &str, uid: &str) -> Pod {
    let mut manifest = pod_manifest(name, "hostNetwork: true");
    manifest["metadata"]["namespace"] = test.namespace.as_str().into();
    manifest["metadata"]["uid"] = uid.into();
    node.write(
        &format!("/etc/kubernetes/manifests/{name}.json"),
        manifest.to_string(),
    );
    test.pod_named(&format!("{name}-{}", node.name))
}

#[test]
fn the_nodes_address_is_followed_and_may_come_late() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let address = |host: u8| format!("192.0.2.{host}");
    let restart_with = |flag: &str| {
        node.add_kubelet_flags(flag);
        node.sh("systemctl restart kubelet");
    };
    restart_with(&format!("--node-ip={}", address(1)));
    put_manifest(&test, &node, "early", "").until_ready();
    node.sh(&format!("ip address add {}/32 dev eth0", address(1)));
    node.until("the given address", |node| {
        internal_ip(node) == Some(&address(1))
    });

    let take = |host| {
        node.sh(&format!(
            "ip address add {0}/32 dev eth0; echo {0} {1} >/etc/hosts",
            address(host),
            node.name
        ))
    };
    take(2);
    restart_with("--node-ip=0.0.0.0");
    node.until("its name's address", |node| {
        internal_ip(node) == Some(&address(2))
    });
    take(3);
    node.until("the new address", |node| {
        internal_ip(node) == Some(&address(3))
    });
}

#[test]
fn the_node_object_is_reconciled_after_outside_edits() {
    let node = Throwaway::ready("");
    let patch_status =
        |change: &str| api::patch("Node", "", &format!("{}/status", node.name), &yaml(change));
    let licences = |node: &Value| node["status"]["allocatable"]["example.com/licence"].clone();
    patch_status("status: {capacity: {example.com/licence: '2'}}");
    node.until("the resource", |node| licences(node) == "2");
    patch_status("status: {capacity: {example.com/licence: null, pods: '1'}}");
    node.patch("{metadata: {labels: {kubernetes.io/os: null}}, spec: {unschedulable: true}}");
    node.until("all as it should be", |node| {
        licences(node).is_null()
            && node["status"]["capacity"]["pods"] == "110"
            && node["metadata"]["labels"]["kubernetes.io/os"] == "linux"
    });
    until_node_event(&node, "NodeNotSchedulable");

    node.add_kubelet_flags("--node-labels=topology.kubernetes.io/zone=new,example.com/other=new");
    node.sh("systemctl restart kubelet");
    let moved = node.until("the new zone", |node| {
        node["metadata"]["labels"]["topology.kubernetes.io/zone"] == "new"
    });
    assert_eq!(
        moved["metadata"]["labels"]["example.com/other"],
        Value::Null
    );
}

#[test]
fn a_file_that_is_no_pod_is_ignored_and_a_manifests_uid_is_used() {
    let test = Test::new();
    let node = Throwaway::ready("");
    node.write("/etc/kubernetes/manifests/README", "Manifests go here.\n");
    let uid = format!("given-{}", node.name);
    let mirror = put_manifest(&test, &node, "web", &uid);
    mirror.until_ready();
    assert!(node.exists(&format!("/var/lib/kubelet/pods/{uid}")));
    node.sh("systemctl stop kubelet; rm /etc/kubernetes/manifests/web.json; mkdir /var/lib/kubelet/pods/leftover; systemctl start kubelet");
    mirror.until_gone();
    node.until_pods_cleaned_up(&[&uid, "leftover"]);
}

#[test]
fn the_node_gets_events_for_bad_dns_settings() {
    let test = Test::new();
    let node = Throwaway::boot();
    let domains: String = (0..30).map(|index| format!(" d{index}.test")).collect();
    node.write(
        "/etc/long.conf",
        format!("nameserver 192.0.2.1\nsearch{domains}\n"),
    );
    node.join("{clusterDNS: [], resolvConf: /etc/long.conf}");
    until_node_event(&node, "CheckLimitsForResolvConf");
    test.pod("plain", node.spec(""))
        .until_event("MissingClusterDNS", "Falling back");
    until_node_event(&node, "MissingClusterDNS");
}
