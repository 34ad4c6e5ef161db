//! k3s agents and servers, with the stand-in of `tests/k3s`.

use std::time::Instant;

use blackbox::*;

use crate::{installed_files, refusal, until_served_by, version_label};

const DAEMON: &str = "/proc/$(systemctl show -P MainPID kubelet-rs)";

fn switched(node: K3sNode) -> K3sNode {
    node.install("kubelet-rs");
    node.restart_with("kubelet-rs check; kubelet-rs install");
    until_served_by(&node, Daemon::Ours);
    node
}

fn until_k3s_is_ready(node: &K3sNode) {
    let unit = node.unit;
    eventually("k3s's network", || {
        node.try_sh(&format!("systemctl is-active {unit}")).success
    });
}

fn daemon_flags(node: &Node) -> String {
    node.try_sh(&format!("tr '\\0' ' ' <{DAEMON}/cmdline"))
        .stdout
}

#[test]
fn an_agent_keeps_its_pods_through_install_restart_and_uninstall() {
    let test = Test::new();
    let node = K3sNode::agent();
    let balancer = "{securityContext: {sysctls: [{name: net.ipv4.ip_forward, value: '1'}]}, containers: [{idle: echo up}]}";
    let pod = test.pod("balancer", node.spec(balancer));
    let before = pod.until_ready();
    let works = |step: &str, kubelet: Daemon, node: &K3sNode| {
        until_served_by(node, kubelet);
        until_k3s_is_ready(node);
        test.pod(step, node.spec("")).until_ready();
        eventually("its logs", || {
            test.kubectl(&["logs", "balancer"]).stdout == "up\n"
        });
        let id = pod.until_ready().container_id("main").to_owned();
        assert_eq!(id, before.container_id("main"), "{step}");
    };

    let node = switched(node);
    works("installed", Daemon::Ours, &node);
    let variables = node.sh(&format!("tr '\\0' '\\n' <{DAEMON}/environ"));
    assert!(variables.contains("CLOUD_REGION=north") && !variables.contains("K3S_TOKEN"));

    // An upgrade restarts only our daemon, which finds its flags even though the journal has lost them.
    let agent_run = || node.sh("systemctl show -P InvocationID k3s-agent");
    let first_run = agent_run();
    node.sh("journalctl --rotate; journalctl --vacuum-size=1; kubelet-rs install");
    assert_eq!(agent_run(), first_run);

    node.restart_with("systemctl kill --kill-whom=main --signal=KILL k3s-agent");
    eventually("another run", || agent_run() != first_run);
    works("crashed", Daemon::Ours, &node);
    assert_eq!(
        node.sh("systemctl show -P OOMScoreAdjust k3s-agent"),
        "-999"
    );

    node.restart_with("kubelet-rs uninstall; kubelet-rs uninstall");
    works("uninstalled", Daemon::Upstream, &node);
    assert_eq!([installed_files(&node), version_label(&node)], ["", ""]);
}

#[test]
fn a_restarted_agent_gets_its_heartbeat_and_its_deleted_node_back() {
    let node = switched(K3sNode::agent());
    until_k3s_is_ready(&node);
    let restart = |what: &str| {
        let began = Instant::now();
        node.restart_with("systemctl restart --no-block k3s-agent; while systemctl is-active k3s-agent; do sleep 0.1; done");
        until_k3s_is_ready(&node);
        println!("{what}: ready after {:?}", began.elapsed());
    };

    // Our first status is then older than the controller that waits for one.
    node.write("/etc/default/k3s-agent", "FLANNEL_SECONDS=3\n");
    restart("a plain restart");
    api::delete("Node", "", &node.name, None);
    restart("with no Node");
    until_served_by(&node, Daemon::Ours);
}

#[test]
fn each_start_has_the_flags_of_that_run_and_needs_our_lock() {
    let test = Test::new();
    let node = switched(K3sNode::agent());
    let old = node.ip();

    // A reboot empties /run.
    node.restart_with(&format!(
        "systemctl stop k3s-agent; rm -rf /run/kubelet-rs*
        ip address del {old}/24 dev eth0; ip address add 172.30.0.253/24 dev eth0
        systemctl start --no-block k3s-agent"
    ));
    node.until("the new address", |node| {
        node["metadata"]["annotations"]["alpha.kubernetes.io/provided-node-ip"] == "172.30.0.253"
    });
    assert!(daemon_flags(&node).contains("--node-ip=172.30.0.253"));
    test.pod("moved", node.spec("")).until_ready();

    let later = "/etc/rancher/k3s/config.yaml.d/zzz.yaml";
    node.write(later, "kubelet-arg: [max-pods=50]\n");
    node.restart_with("systemctl restart --no-block k3s-agent");
    until_served_by(&node, Daemon::Upstream);
    eventually("our refusal", || {
        node.try_sh("systemctl is-failed kubelet-rs").success
    });
    assert!(node.journal("kubelet-rs").contains("`kubelet-arg+`"));
    node.restore_devices_cgroups();
    assert!(refusal(&node, "kubelet-rs install").contains("without --lock-file"));

    node.write(later, "kubelet-arg+: [max-pods=50]\n");
    until_k3s_is_ready(&node);
    node.restart_with("kubelet-rs install");
    assert!(daemon_flags(&node).contains("--max-pods=50"));
}

#[test]
fn a_renamed_server_is_switched_and_we_go_with_its_uninstall_script() {
    let test = Test::new();
    let node = K3sNode::new("k3s-edge", "server --config /srv/edge.yaml", |node| {
        node.write("/srv/edge.yaml", "log: /var/log/edge.log\n");
        node.write("/srv/edge.yaml.d/pods.yaml", "kubelet-arg: [max-pods=50]\n");
    });
    let node = switched(node);
    test.pod("plain", node.spec("")).until_ready();
    assert!(daemon_flags(&node).contains("--max-pods=50"));

    node.sh("k3s-install --uninstall k3s-edge");
    eventually("our units to stop", || {
        !node
            .try_sh("systemctl is-active kubelet-rs kubelet-rs-lock")
            .success
    });
    // A package upgrade does this, and must not take the machine for one that waits for kubeadm.
    assert!(refusal(&node, "kubelet-rs install").contains("uninstall` first"));
    let removal = node.sh("kubelet-rs uninstall 2>&1");
    assert!(removal.ends_with("uninstalled"), "{removal}");
    assert_eq!(installed_files(&node), "");
    assert_eq!(node.sh("ls /srv/edge.yaml.d"), "pods.yaml");
}
