//! A cluster of one node, whose control plane runs as static pods. A test may break it.

use blackbox::{Node, Throwaway, eventually, lab};

/// kubectl, to be run on that node. It uses loopback, so it still works while a test blocks the kubelet's way to the
/// API server.
pub(crate) const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 5s --namespace kube-system \
    --server https://127.0.0.1:6443 --tls-server-name kubernetes";
const COMPONENTS: [&str; 4] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// Runs `kubeadm init` on a new node, and waits until all is ready.
#[track_caller]
pub(crate) fn init() -> Throwaway {
    lab::run_script(&["push-control-plane"]).ok();
    let node = Throwaway::boot();
    node.write("/root/kubeadm.yaml", kubeadm_config(&node));
    node.sh("kubeadm init --config /root/kubeadm.yaml");
    until_ready(&node);
    node
}

#[track_caller]
pub(crate) fn until_ready(node: &Node) {
    let pods = COMPONENTS
        .map(|name| format!("pod/{name}-{}", node.name))
        .join(" ");
    let ready = format!(
        "{KUBECTL} wait --for condition=Ready --timeout 0 node/{} {pods}",
        node.name
    );
    eventually("the node and its four mirror pods", || {
        node.try_sh(&ready).success
    });
}

pub(crate) fn api_server_is_ready(node: &Node) -> bool {
    node.try_sh("curl -fsk -m 5 https://127.0.0.1:6443/readyz")
        .success
}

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
# A leader whose lease lapses exits, and its successor waits out a back-off and the lease.
controllerManager: {{extraArgs: [{{name: leader-elect, value: 'false'}}]}}
scheduler: {{extraArgs: [{{name: leader-elect, value: 'false'}}]}}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupRoot: /kubelet
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {{nodefs.available: 0%}}
",
        node.ip(),
        lab::env_value("KUBERNETES")
    )
}
