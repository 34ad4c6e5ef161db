//! Which release of Kubernetes kubelet-rs stands in for.

use blackbox::*;

use crate::{installed_files, refusal, until_served_by, upstream_node};

const DAEMON_FLAGS: &str = "tr '\\0' ' ' </proc/$(systemctl show -P MainPID kubelet)/cmdline";

/// As an upgrade of the kubelet's package does. The program only has to say its version.
fn upgrade_package(node: &Node, program: &str, output: &str) {
    node.write("/root/version.sh", format!("#!/bin/sh\necho {output}\n"));
    node.sh(&format!(
        "rm /usr/bin/{program}; install /root/version.sh /usr/bin/{program}"
    ));
}

fn reported_version(node: &Node) -> String {
    node.get()["status"]["nodeInfo"]["kubeletVersion"]
        .text()
        .to_owned()
}

#[test]
fn it_follows_the_nodes_packages_and_is_never_ahead_of_the_api_server() {
    let test = Test::new();
    let node = upstream_node();
    let cluster = lab::env_value("MINOR_VERSION");
    let report = node.sh("kubelet-rs install");
    assert!(report.contains("this build knows 1.34 to 1.37"), "{report}");
    assert!(
        report.contains(&format!("will run as {cluster}")),
        "{report}"
    );
    assert!(
        node.sh(DAEMON_FLAGS)
            .contains(&format!("--emulated-version={cluster} "))
    );

    let restart_and_run = |name: &str| {
        node.sh("systemctl restart kubelet");
        test.pod(name, node.spec("")).until_ready();
        assert!(node.sh(DAEMON_FLAGS).contains("--emulated-version=1.37 "));
        eventually("the API server's release", || {
            reported_version(&node).starts_with(&format!("v{cluster}."))
        });
        until_served_by(&node, Daemon::Ours);
        assert_eq!(node.sh("systemctl show -P NRestarts kubelet"), "0");
    };
    upgrade_package(&node, "kubelet", "Kubernetes v1.37.2");
    restart_and_run("after-the-kubelet");

    node.sh("ln -sf /usr/local/lib/kubelet-rs/kubelet /usr/bin/kubelet");
    upgrade_package(&node, "kubeadm", "v1.38.0");
    restart_and_run("after-kubeadm");

    let restarts = || node.journal("kubelet").matches("start again as").count();
    assert_eq!(
        restarts(),
        0,
        "it has known the API server since the install"
    );
    node.sh("rm /var/lib/kubelet/kubelet-rs-api-server-release");
    restart_and_run("with-no-record");
    assert_eq!(restarts(), usize::from(cluster != "1.37"));
}

#[test]
fn a_release_that_is_newer_than_this_build_is_refused() {
    let node = upstream_node();
    node.sh("systemctl stop kubelet; rm /usr/bin/kubelet");
    upgrade_package(&node, "kubeadm", "v1.38.0");
    let message = refusal(&node, "kubelet-rs install");
    assert!(
        message.contains("kubeadm is Kubernetes 1.38, and this build knows 1.34 to 1.37"),
        "{message}"
    );
    assert_eq!(installed_files(&node), "");
}

#[test]
fn the_proxy_is_never_ahead_of_the_api_server() {
    let node = Throwaway::ready("");
    let drop_in = "[Service]\nEnvironment=PROXY_RS_EMULATED_VERSION=1.37\n";
    node.write("/etc/systemd/system/kube-proxy.service.d/new.conf", drop_in);
    node.sh("systemctl daemon-reload");
    node.switch_proxy(Daemon::Ours, "");
    let version = format!("git_version=\"v{}.", lab::env_value("MINOR_VERSION"));
    eventually("the API server's release", || {
        let metrics = node.try_sh("curl -fs 127.0.0.1:10249/metrics");
        metrics.stdout.contains(&version)
    });
    node.sh("curl -fsk -m5 https://10.96.0.1/livez");
    assert_eq!(node.sh("systemctl show -P NRestarts kube-proxy"), "0");
}
