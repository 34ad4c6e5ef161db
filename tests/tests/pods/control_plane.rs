//! A control plane as static pods. It is slow to start, so several checks share it, in turn.

use blackbox::*;

use crate::support::control_plane::{self, KUBECTL, api_server_is_ready};

const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

#[test]
fn kubeadm_brings_up_a_control_plane_that_survives_a_broken_manifest_and_an_upgrade() {
    let node = control_plane::init();
    let etcd = node.sh("pgrep -x etcd");
    check_broken_manifest_recovery(&node);
    check_relist_after_expired_watch(&node);
    check_kubeadm_upgrade(&node);
    assert_eq!(node.sh("pgrep -x etcd"), etcd);
}

fn check_broken_manifest_recovery(node: &Node) {
    node.sh(&format!(
        "sed -i 's/--allow-privileged=/--no-such-flag=/' {API_SERVER_MANIFEST}"
    ));
    eventually("the API server to fail on its flag", || {
        node.try_sh(
            "grep -r 'unknown flag: --no-such-flag' /var/log/pods/kube-system_kube-apiserver*",
        )
        .success
    });
    assert!(!api_server_is_ready(node));

    node.sh(&format!(
        "sed -i 's/--no-such-flag=/--allow-privileged=/' {API_SERVER_MANIFEST}"
    ));
    eventually("the API server to come back", || api_server_is_ready(node));
    control_plane::until_ready(node);
}

/// A restarted API server answers 410 to an older watch, as it does after a compaction. The kubelet must then list
/// again.
fn check_relist_after_expired_watch(node: &Node) {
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
    eventually("the API server to come back", || api_server_is_ready(node));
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
fn check_kubeadm_upgrade(node: &Node) {
    let before = node.sh("pgrep -x kube-scheduler");
    node.write(
        "/root/patches/kube-scheduler.yaml",
        "metadata: {labels: {upgraded: 'yes'}}",
    );
    node.sh(&format!(
        "kubeadm upgrade apply v{} --yes --force --patches /root/patches --etcd-upgrade=false \
         --certificate-renewal=false --ignore-preflight-errors=all --skip-phases=preflight,addon
        systemctl restart kubelet",
        lab::env_value("KUBERNETES")
    ));
    control_plane::until_ready(node);
    let upgraded = node.sh(&format!(
        "{KUBECTL} --request-timeout 2m get pods --selector upgraded --output name"
    ));
    assert_eq!(upgraded, format!("pod/kube-scheduler-{}", node.name));
    assert_ne!(node.sh("pgrep -x kube-scheduler"), before);
}
