//! A control plane as static pods. It is slow to start, so several checks share it, in turn.

use blackbox::*;

use crate::support::control_plane::{self, KUBECTL, serves};

const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

#[test]
fn kubeadm_brings_up_a_control_plane_that_survives_a_broken_manifest_and_an_upgrade() {
    let node = control_plane::init();
    let etcd = node.sh("pgrep -x etcd");
    a_broken_manifest_is_mended(&node);
    a_kubelet_whose_place_in_history_is_gone_catches_up(&node);
    kubeadm_upgrades_it(&node);
    assert_eq!(node.sh("pgrep -x etcd"), etcd);
}

fn a_broken_manifest_is_mended(node: &Node) {
    node.sh(&format!(
        "sed -i 's/--allow-privileged=/--no-such-flag=/' {API_SERVER}"
    ));
    eventually("the API server to fail on its flag", || {
        node.try_sh(
            "grep -r 'unknown flag: --no-such-flag' /var/log/pods/kube-system_kube-apiserver*",
        )
        .success
    });
    assert!(!serves(node));

    node.sh(&format!(
        "sed -i 's/--no-such-flag=/--allow-privileged=/' {API_SERVER}"
    ));
    eventually("the API server to come back", || serves(node));
    control_plane::until_ready(node);
}

/// An API server that has restarted answers 410 to a watch from before, as one does that has compacted its history.
fn a_kubelet_whose_place_in_history_is_gone_catches_up(node: &Node) {
    let create = |seconds: &str| {
        let spec = node.spec(json!({"containers": [{"command": ["sleep", seconds]}]}));
        node.write(
            "/root/pod",
            pod_manifest(&format!("sleep-{seconds}"), &spec.to_string()).to_string(),
        );
        eventually("the pod to be accepted", || {
            node.try_sh(&format!("{KUBECTL} apply -f /root/pod"))
                .success
        });
    };
    let process = |seconds| node.try_sh(&format!("pgrep -fx 'sleep {seconds}'")).stdout;
    ["1001", "1002"].into_iter().for_each(create);
    eventually("both pods to run", || {
        !process("1001").is_empty() && !process("1002").is_empty()
    });
    let kept = process("1001");

    let rule = format!(
        "OUTPUT -d {} -p tcp --dport 6443 -j REJECT --reject-with tcp-reset",
        node.ip()
    );
    node.sh(&format!(
        "iptables -w -A {rule}; ss --kill dst {}:6443",
        node.ip()
    ));
    node.sh(&format!(
        "{KUBECTL} --request-timeout 2m delete pod sleep-1002 --force"
    ));
    create("1003");
    node.sh("pkill -KILL -x kube-apiserver");
    eventually("the API server to come back", || serves(node));
    assert!(
        !process("1002").is_empty() && process("1003").is_empty(),
        "the kubelet was not cut off"
    );
    node.sh(&format!("iptables -w -D {rule}"));

    eventually("the kubelet to catch up", || {
        process("1002").is_empty() && !process("1003").is_empty()
    });
    assert_eq!(process("1001"), kept);
    control_plane::until_ready(node);
}

/// The lab has one version, so a patch makes the manifests differ. kubeadm waits for each new mirror pod.
fn kubeadm_upgrades_it(node: &Node) {
    let before = node.sh("pgrep -x kube-scheduler");
    node.write(
        "/root/patches/kube-scheduler.yaml",
        "metadata: {labels: {upgraded: 'yes'}}",
    );
    node.sh(&format!(
        "kubeadm upgrade apply v{} --yes --force --patches /root/patches --etcd-upgrade=false \
         --certificate-renewal=false --ignore-preflight-errors=all --skip-phases=preflight,addon
        systemctl restart kubelet",
        lab::setting("KUBERNETES")
    ));
    control_plane::until_ready(node);
    let upgraded = node.sh(&format!(
        "{KUBECTL} --request-timeout 2m get pods --selector upgraded --output name"
    ));
    assert_eq!(upgraded, format!("pod/kube-scheduler-{}", node.name));
    assert_ne!(node.sh("pgrep -x kube-scheduler"), before);
}
