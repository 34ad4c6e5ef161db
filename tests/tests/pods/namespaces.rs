//! Which namespaces a pod shares, and host ports.

use std::net::SocketAddr;

use blackbox::*;

use crate::support::{output_lines, run_once_pod};

#[test]
fn a_pod_shares_only_the_host_namespaces_that_it_asks_for() {
    let test = Test::new();
    let script = "for kind in net pid ipc; do readlink /proc/self/ns/$kind; done";
    let host = Node::named("node1").sh(script);
    let cases = [
        ("automountServiceAccountToken", ""),
        ("hostNetwork", "net"),
        ("hostPID", "pid"),
        ("hostIPC", "ipc"),
    ];
    let pods = cases.map(|(field, _)| {
        run_once_pod(
            &test,
            &field.to_lowercase(),
            json!({field: true, "containers": [{"sh": script}]}),
        )
    });
    for (pod, (field, expected)) in pods.iter().zip(cases) {
        let shared: String = output_lines(pod)
            .iter()
            .filter(|link| host.contains(*link))
            .map(|link| &link[..3])
            .collect();
        assert_eq!(shared, expected, "{field}");
    }
}

#[test]
fn a_host_network_pod_has_the_nodes_addresses_and_name() {
    let test = Test::new();
    let pod = test.pod("resident", "hostNetwork: true");
    let status = pod.until_ready()["status"].take();
    assert_eq!(status["podIP"], json!(pod.node().ip()));
    assert_eq!(
        (&status["podIP"], &status["podIPs"]),
        (&status["hostIP"], &status["hostIPs"])
    );
    assert_eq!(pod.sh("hostname"), "node1");
    assert!(pod.sh("cat /etc/hosts").contains("172.30.0.11 node1"));
}

#[test]
fn containers_see_each_others_processes_on_request() {
    let test = Test::new();
    let pods = [true, false].map(|shared| {
        test.pod(
            &format!("shared-{shared}"),
            json!({"shareProcessNamespace": shared, "containers": [{}, {"name": "other", "image": "server"}]}),
        )
    });
    for (pod, shared) in pods.iter().zip([true, false]) {
        pod.http("/");
        let processes = pod.sh("ps");
        assert_eq!(
            (
                processes.contains("testserver"),
                processes.contains("/pause")
            ),
            (shared, shared),
            "{processes}"
        );
    }
}

#[test]
fn a_host_port_leads_to_its_pod_until_the_pod_is_deleted() {
    let test = Test::new();
    let pod = test.pod(
        "exposed",
        "containers: [{image: server, ports: [{containerPort: 8080, hostPort: 20081}]}]",
    );
    let address = SocketAddr::new(pod.node().ip(), 20081);
    eventually("an answer", || {
        http_get(address, "/").is_ok_and(|answer| answer.starts_with("exposed "))
    });
    let node = pod.node();
    pod.delete();
    pod.until_gone();
    eventually("its rules to go", || {
        !node.sh("iptables-save -t nat").contains("20081")
    });
}
