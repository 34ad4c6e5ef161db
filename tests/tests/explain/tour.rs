//! Applies each file of `examples/`, and checks that it does what it says.

use std::net::SocketAddr;
use std::path::Path;

use blackbox::*;

fn example(name: &str) -> String {
    format!("{}/examples/{name}", lab::repository().display())
}

fn applied(names: &[&str]) -> Test {
    let test = Test::new();
    for name in names {
        eventually(name, || {
            test.kubectl(&["apply", "--filename", &example(name)])
                .success
        });
    }
    test
}

#[track_caller]
fn until_logs(test: &Test, of: &[&str], expected: &str) {
    eventually(&format!("the log {expected:?}"), || {
        test.kubectl(&[&["logs"], of].concat()).stdout.trim() == expected
    });
}

#[track_caller]
fn until_page(client: &Pod, host: &str, expected: &str) {
    eventually(host, || {
        client
            .try_sh("main", &format!("timeout 3 wget -qO- http://{host}"))
            .stdout
            .trim()
            == expected
    });
}

fn node_port(test: &Test, service: &str) -> SocketAddr {
    let port = test.get("Service", service)["spec"]["ports"][0]["nodePort"]
        .as_u64()
        .expect("a node port");
    SocketAddr::new(Node::named("node2").ip(), port as u16)
}

#[test]
fn a_deployment_rolls_forward_and_back() {
    let test = applied(&["deployment.yaml"]);
    let client = test.pod("client", "");
    until_page(&client, "web", "one");
    for (command, version) in [
        (["set", "env", "VERSION=two"], "two"),
        (["rollout", "undo", "--to-revision=1"], "one"),
    ] {
        test.kubectl(&[command[0], command[1], "deployment/web", command[2]])
            .ok();
        test.kubectl(&["rollout", "status", "deployment/web", "--timeout=2m"])
            .ok();
        until_page(&client, "web", version);
    }
}

#[test]
fn each_type_of_service_and_an_ingress_reach_the_deployment() {
    lab::push_program(
        &Path::new(lab::env_value("TRAEFIK")).join("bin/traefik"),
        "library/traefik:v3",
    );
    let test = applied(&["deployment.yaml", "services.yaml", "ingress.yaml"]);
    test.patch(
        "Service",
        "balancer/status",
        "status: {loadBalancer: {ingress: [{ip: 198.19.2.1}]}}",
    );
    let client = test.pod("client", "");
    ["web", "headless:8080", "198.19.2.1"]
        .iter()
        .for_each(|host| until_page(&client, host, "one"));
    eventually("the alias to lead to the API server", || {
        client.try_sh("main", "nc -w 3 alias 443 -e true").success
    });
    for service in ["node-port", "traefik"] {
        eventually(service, || {
            http_get(node_port(&test, service), "/").is_ok_and(|page| page == "one\n")
        });
    }
}

#[test]
fn jobs_and_a_pod_with_a_sidecar_complete() {
    let test = applied(&["sidecar.yaml", "jobs.yaml"]);
    test.pod_named("sidecar").until_phase("Succeeded");
    until_logs(&test, &["sidecar", "--container=shipper"], "work is done");
    until_logs(
        &test,
        &["--selector=batch.kubernetes.io/job-completion-index=2"],
        "part 2",
    );
    let helm = [
        "run",
        "helm",
        "install",
        "--namespace",
        &test.namespace,
        "greeter",
        &example("chart"),
        "--set=greeting=hi",
    ];
    lab::run_script(&helm).ok();
    until_logs(&test, &["job/greeter"], "hi");
    test.until("CronJob", "clock", "a run", |clock| {
        clock["status"]["lastSuccessfulTime"].is_string()
    });
}

#[test]
fn a_stateful_set_keeps_its_data_and_a_daemon_set_is_on_each_node() {
    let test = applied(&["statefulset.yaml", "daemonset.yaml"]);
    let mut volume = storage::local_volume_spec("node1", &Node::named("node1").sh("mktemp -d"));
    volume["claimRef"] = json!({"namespace": test.namespace, "name": "data-diary-0"});
    let spec = storage::merged(
        volume,
        "{accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}}",
    );
    test.apply(
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": test.namespace}, "spec": spec}),
    );
    until_logs(&test, &["diary-0"], "1");
    test.pod_named("diary-0").delete();
    until_logs(&test, &["diary-0"], "2");
    test.ready_pods("app=agent", Node::shared().len())
        .iter()
        .for_each(|pod| until_logs(&test, &[&pod.name], &pod.node().name));
}

#[test]
fn pods_get_their_configuration_security_context_and_rbac() {
    lab::push_program(
        &Path::new(lab::env_value("TOOLS")).join("bin/kubectl"),
        "rancher/kubectl:v1.34.1",
    );
    let test = applied(&[
        "configuration.yaml",
        "locked-down.yaml",
        "custom-resource.yaml",
    ]);
    assert_eq!(
        test.pod_named("configured")
            .sh("echo $(cat /settings/colour) $PASSWORD"),
        "green example"
    );
    let script = "echo $(id -u) $(awk '/^(CapBnd|NoNewPrivs|Seccomp):/ {print $2 + 0}' /proc/1/status); ! touch /tmp/file";
    assert_eq!(test.pod_named("locked-down").sh(script), "1000 0 1 2");
    assert_eq!(
        test.get("Pod", "locked-down")["status"]["qosClass"],
        "Guaranteed"
    );
    until_logs(&test, &["reader"], "good morning");
}

#[test]
fn a_firewall_rule_on_pod_ips_applies_through_a_service_in_every_mode() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let server = test.pod(
        "server",
        node.spec("{metadata: {labels: {app: web}}, containers: [{image: server}]}"),
    );
    let [friend, stranger] = ["friend", "stranger"].map(|name| test.pod(name, node.spec("")));
    let fetch = format!("timeout 3 wget -qO- http://{}", test.expose("web", 8080));
    node.write(
        "/root/firewall",
        std::fs::read(example("firewall")).unwrap(),
    );
    node.sh(&format!(
        "sh /root/firewall {} {}",
        server.ip(),
        friend.ip()
    ));
    for mode in ["ebpf", "nftables", "iptables"] {
        node.switch_proxy(Daemon::Ours, mode);
        eventually("the friend to get through", || {
            friend.try_sh("main", &fetch).success
        });
        assert_eq!(
            stranger.sh(&format!("{fetch} || echo kept out")),
            "kept out",
            "{mode}"
        );
    }
}
