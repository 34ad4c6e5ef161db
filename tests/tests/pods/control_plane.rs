//! A control plane as static pods.

use blackbox::*;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 5s --namespace kube-system";
const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

fn kubeadm_config(node: &Node) -> String {
    format!(
        "
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {}}}
nodeRegistration: {{ignorePreflightErrors: [all]}}
skipPhases: [addon]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v{}
etcd: {{local: {{imageTag: lab}}}}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupRoot: /kubelet
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {{nodefs.available: 0%}}
",
        node.ip(),
        lab::setting("KUBERNETES")
    )
}

#[test]
fn kubeadm_init_brings_up_a_control_plane_that_survives_a_broken_manifest() {
    lab::script(&["push-control-plane"]).ok();
    let node = Throwaway::boot();
    node.write("/root/kubeadm.yaml", kubeadm_config(&node));
    node.sh("kubeadm init --config /root/kubeadm.yaml");
    let ready = |what: &str| node.try_sh(&format!("{KUBECTL} wait --for condition=Ready --timeout 0 {what}")).success;
    let pods = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"]
        .map(|name| format!("pod/{name}-{}", node.name));
    eventually("the node and its four mirror pods", || ready(&format!("node/{} {}", node.name, pods.join(" "))));
    let etcd = node.sh("pgrep -x etcd");

    let serves = || node.try_sh("curl -fsk -m 5 https://127.0.0.1:6443/readyz").success;
    node.sh(&format!("sed -i 's/--allow-privileged=/--no-such-flag=/' {API_SERVER}"));
    eventually("the API server to fail on its flag", || {
        node.try_sh("grep -r 'unknown flag: --no-such-flag' /var/log/pods/kube-system_kube-apiserver*").success
    });
    assert!(!serves());

    node.sh(&format!("sed -i 's/--no-such-flag=/--allow-privileged=/' {API_SERVER}"));
    eventually("the API server to come back", serves);
    eventually("its mirror pod", || ready(&pods[1]));
    assert_eq!(node.sh("pgrep -x etcd"), etcd);
}
