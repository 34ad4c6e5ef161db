//! kubeadm's other commands, on a node that never had upstream's kubelet.

use blackbox::*;

#[test]
fn a_node_is_drained_upgraded_reset_and_joined_again() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = test.pod("drained", node.spec("volumes: [{name: v, emptyDir: {}}]"));
    pod.until_ready();
    test.kubectl(&[
        "drain",
        &node.name,
        "--force",
        "--ignore-daemonsets",
        "--delete-emptydir-data",
    ])
    .ok();
    assert!(pod.get().is_null());

    node.sh("kubeadm upgrade node --ignore-preflight-errors=all --skip-phases=addon; systemctl restart kubelet");
    test.kubectl(&["uncordon", &node.name]).ok();
    let mut scheduled = node.spec("tolerations: [{key: lab/throwaway}]");
    scheduled["nodeName"] = Value::Null;
    scheduled["nodeSelector"] = json!({"kubernetes.io/hostname": node.name});
    let uid = test
        .pod("scheduled", scheduled)
        .until_ready()
        .uid()
        .to_owned();

    node.sh("kubeadm reset --force");
    assert_eq!(
        node.sh("ctr -n k8s.io containers list -q; ls /var/lib/kubelet"),
        ""
    );
    assert!(!node.sh("cat /proc/mounts").contains(&uid));
    test.pod_named("scheduled").delete_with_grace(0);
    api::delete("Node", "", &node.name, None);
    node.join("");
    test.pod("again", node.spec("")).until_ready();
}

#[test]
fn a_node_behind_a_web_proxy_obeys_no_proxy_and_logs_json() {
    let test = Test::new();
    let node = Throwaway::boot();
    let variables = format!(
        "[Service]\nEnvironment=HTTPS_PROXY=http://127.0.0.1:9 NO_PROXY={}/24\n",
        lab::HUB_IP
    );
    node.write(
        "/etc/systemd/system/kubelet.service.d/proxy.conf",
        variables,
    );
    node.sh("systemctl daemon-reload");
    node.add_kubelet_flags(&format!(
        "--logging-format=json --hostname-override={}",
        node.name.to_uppercase()
    ));
    node.join("");
    test.pod("plain", node.spec("")).until_ready();
    assert!(
        node.journal("kubelet")
            .lines()
            .any(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line.is_object()))
    );
}

#[test]
fn credentials_may_be_a_token_or_come_from_an_exec_plugin() {
    let test = Test::new();
    let node = Throwaway::ready("rotateCertificates: false");
    test.apply(
        "
        apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRoleBinding
        metadata: {name: $NAMESPACE}
        roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:node'}
        subjects: [{kind: ServiceAccount, name: default, namespace: $NAMESPACE}]",
    );
    let token = test.kubectl(&["create", "token", "default"]).ok();
    let version = "client.authentication.k8s.io/v1";
    let credential =
        json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}});
    node.write("/etc/credential", credential.to_string());
    let program = json!({"apiVersion": version, "command": "cat", "args": ["/etc/credential"], "interactiveMode": "Never"});
    let mut kubeconfig = yaml(&node.sh("cat /etc/kubernetes/kubelet.conf"));
    for (name, user) in [
        ("token", json!({"token": token})),
        ("program", json!({"exec": program})),
    ] {
        kubeconfig["users"][0]["user"] = user;
        node.sh("systemctl stop kubelet; rm -f /var/lib/kubelet/pki/kubelet-client*");
        node.write("/etc/kubernetes/kubelet.conf", kubeconfig.to_string());
        node.sh("systemctl start kubelet");
        let pod = test.pod(name, node.spec("automountServiceAccountToken: false"));
        upstream_kubelet_fails(
            "with --bootstrap-kubeconfig it insists on a certificate",
            || {
                pod.until_ready();
            },
        );
    }
}
