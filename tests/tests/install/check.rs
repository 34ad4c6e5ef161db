//! `kubelet-rs check` names what blocks an installation, and a failed installation rolls back.

use blackbox::*;

use crate::{until_served_by, upstream_node};

fn blocking_findings(node: &Node) -> String {
    let (code, report) = node.run_json("kubelet-rs check");
    let blocking = report["findings"]
        .items()
        .iter()
        .filter(|finding| finding["outcome"] == "blocks");
    let blocking_findings: String = blocking
        .map(|finding| format!("{}: {}\n", finding["subject"], finding["detail"]))
        .collect();
    assert_eq!(code, u8::from(!blocking_findings.is_empty()), "{report}");
    blocking_findings
}

#[test]
fn the_check_names_each_obstacle_and_the_installer_then_changes_nothing() {
    let test = Test::new();
    let node = upstream_node();
    test.pod("plain", node.spec("")).until_ready();
    let state = || {
        node.sh("systemctl show -P MainPID kubelet; find /etc/systemd /usr/local /var/lib/kubelet | sort")
    };
    let before = state();
    assert_eq!(blocking_findings(&node), "");
    assert_eq!(state(), before);

    test.pod(
        "old",
        node.spec(storage::with_volume("flexVolume: {driver: a/b}", "")),
    );
    node.sh(
        "sed -i '/^cpuManagerPolicy/d; $a cpuManagerPolicy: static' /var/lib/kubelet/config.yaml",
    );
    node.write("/etc/kubernetes/manifests/broken.yaml", "kind: [");
    let found = blocking_findings(&node);
    for word in ["flexVolume", "cpuManagerPolicy", "broken.yaml"] {
        assert!(found.contains(word), "{word} in {found}");
    }
    assert!(
        node.try_sh("kubelet-rs install")
            .stderr
            .contains("nothing was changed")
    );
    assert_eq!(
        node.sh("find /etc/systemd /usr/local/lib -name '*kubelet-rs*'"),
        ""
    );
}

#[test]
fn an_installation_that_does_not_get_ready_rolls_back() {
    let test = Test::new();
    let node = upstream_node();
    let pod = test.pod("plain", node.spec(""));
    let before = pod.until_ready();
    // This fails the unit's start only while our drop-in exists, which `check` cannot detect.
    let sabotage = "[Service]\nExecStartPre=sh -c '! test -e /etc/systemd/system/kubelet.service.d/zz-kubelet-rs.conf'\n";
    node.write(
        "/etc/systemd/system/kubelet.service.d/sabotage.conf",
        sabotage,
    );
    let attempt = node.try_sh("READY_WITHIN=4 kubelet-rs install");
    assert!(
        !attempt.success && attempt.stderr.contains("has gone back"),
        "{attempt:?}"
    );
    eventually("upstream's kubelet", || {
        node.try_sh("pgrep -f '^/usr/bin/kubelet '").success
    });
    until_served_by(&node, Daemon::Upstream);
    test.pod("later", node.spec("")).until_ready();
    assert_eq!(pod.get().container_id("main"), before.container_id("main"));
}
