//! The units that a release has installed beside k3s.

use blackbox::{K3sNode, ObjectExt, Test};

use crate::build::{CURRENT, RELEASES};

const OUR_FILES: &str = "find /etc /usr/local/lib -name '*kubelet-rs*' -printf '%f\n' | sort";

#[test]
fn they_are_upgraded_with_no_restart_of_k3s_and_can_be_removed() {
    for release in RELEASES.iter() {
        let test = Test::new();
        let node = K3sNode::agent();
        release.install_kubelet(&node);
        let pod = test.pod("steady", node.spec(""));
        let before = pod.until_ready();
        let k3s_run = || node.sh("systemctl show -P InvocationID k3s-agent");
        let first_run = k3s_run();

        CURRENT.install_kubelet(&node);
        assert_eq!(k3s_run(), first_run);
        assert_eq!(
            node.sh("ls /etc/rancher/k3s/config.yaml.d"),
            "zz-kubelet-rs.yaml"
        );
        node.restart_with("timeout 120 systemctl restart k3s-agent; kubelet-rs pods");
        assert_eq!(pod.get().container_id("main"), before.container_id("main"));

        node.restart_with("kubelet-rs uninstall");
        assert_eq!(node.sh(OUR_FILES), "");
    }
}

#[test]
fn they_can_be_removed_without_an_upgrade() {
    for release in RELEASES.iter() {
        let test = Test::new();
        let node = K3sNode::agent();
        release.install_kubelet(&node);
        node.install("kubelet-rs");
        node.sh("journalctl --rotate; journalctl --vacuum-size=1; /usr/local/bin/kubelet-rs install --dry-run");

        node.sh("/usr/local/bin/kubelet-rs uninstall");

        assert_eq!(node.sh(OUR_FILES), "");
        test.pod("later", node.spec("")).until_ready();
    }
}
