//! A live node goes from each release to the present build, with nothing restarted or lost. `make test-upgrade` runs it.

mod build;
mod k3s;
mod snapshot;
#[path = "../proxy/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the proxy's tests use the rest")]
mod support;
mod traffic;
mod udp;
mod workloads;

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{Daemon, Node, Test, Throwaway, lab, run};

use crate::build::{Build, CURRENT, RELEASES};
use crate::snapshot::Snapshot;
use crate::support::ProxyMode;
use crate::traffic::Traffic;
use crate::workloads::Workloads;

#[test]
fn ebpf_mode_loses_nothing() {
    upgrade_from_each_release(ProxyMode::Ebpf);
}

#[test]
fn nftables_mode_loses_nothing() {
    upgrade_from_each_release(ProxyMode::Nftables);
}

#[test]
fn iptables_mode_loses_nothing() {
    upgrade_from_each_release(ProxyMode::Iptables);
}

fn upgrade_from_each_release(mode: ProxyMode) {
    assert!(!RELEASES.is_empty(), "no release is listed");
    for release in RELEASES.iter() {
        upgrade(release, mode);
    }
}

fn upgrade(release: &Build, mode: ProxyMode) {
    CURRENT.assert_differs_from(release);
    let test = Test::new();
    // It joins on upstream's kubelet, so that the present build has written nothing on it.
    let node = Throwaway::with_kubelet(Daemon::Upstream, "");
    configure_proxy(&node, mode);
    release.install(&node);

    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let workloads = Workloads::start(&test, &node, &driver);
    let traffic = Traffic::start(&test, &node, mode);
    let snapshot = Snapshot::take(&test, &node);
    release.assert_running(&node);

    let check = |stage: &str| {
        println!("checking the node when {stage}");
        CURRENT.assert_running(&node);
        traffic.assert_kept();
        traffic.check_endpoint_change();
        workloads.check_served(stage);
        snapshot.assert_unchanged();
    };
    traffic.without_failures(|| {
        CURRENT.install(&node);
        check("upgraded");
        // The first start may have migrated what the release left. The second finds only the result.
        node.sh("systemctl restart kubelet proxy-rs");
        check("restarted");
    });

    workloads.check_probes_and_restarts();
    workloads.tear_down();
}

/// Has the lab write its kubeconfig and configuration for a proxy, and starts none.
fn configure_proxy(node: &Node, mode: ProxyMode) {
    let mut command = lab::command();
    command.args(["proxy", &node.name, "upstream", mode.name(Daemon::Ours)]);
    run(command.env("NO_START", "1"), b"").ok();
    node.sh("cp /etc/kubernetes/kube-proxy.yaml /etc/kubernetes/proxy-rs.yaml");
}
