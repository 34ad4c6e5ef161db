//! A node laid out as a k3s agent, with upstream's kubelet in the embedded one's place. k3s itself is not run.

use blackbox::*;

use crate::until_served_by;

const AGENT_DIRECTORY: &str = "/var/lib/rancher/k3s/agent";

/// A stand-in for the k3s agent. Like k3s, it reissues the certificates, reads `kubelet-arg` from its drop-ins, and
/// logs the kubelet's flags.
const AGENT_SCRIPT: &str = r#"
cd /var/lib/rancher/k3s/agent
for file in issued/*; do rm -f "${file#*/}"; cp "$file" .; done
flags="--cloud-provider=external --config-dir=$PWD/etc/kubelet.conf.d --containerd=/run/k3s/containerd/containerd.sock"
flags+=" --hostname-override=$HOSTNAME --kubeconfig=$PWD/kubelet.kubeconfig --node-ip=$(hostname -i) --node-labels="
flags+=" --read-only-port=0$(cat /etc/rancher/k3s/config.yaml.d/* | sed -n 's/^kubelet-arg+: \[\(.*\)\]/ --\1/p')"
echo "level=info msg=\"Running kubelet $flags\""
exec /opt/lab/bin/kubelet $flags"#;

fn lay_out_as_k3s(node: &Node) {
    node.sh(&format!(
        "systemctl stop kubelet; rm -rf /{{etc,usr/lib}}/systemd/system/kubelet.service* /usr/bin/kubelet
        mkdir -p {AGENT_DIRECTORY}/issued /run/k3s/containerd; ln -s /run/containerd/containerd.sock /run/k3s/containerd/
        cd /var/lib/kubelet/pki; cp /etc/kubernetes/pki/ca.crt {AGENT_DIRECTORY}/issued/client-ca.crt
        for part in crt key; do
          cp -L kubelet-client-current.pem {AGENT_DIRECTORY}/issued/client-kubelet.$part; cp kubelet.$part {AGENT_DIRECTORY}/issued/serving-kubelet.$part
        done; rm ./*"
    ));
    let mut kubeconfig = yaml(&node.sh("cat /etc/kubernetes/kubelet.conf"));
    let file = |name: &str| format!("{AGENT_DIRECTORY}/{name}");
    kubeconfig["users"][0]["user"] = json!({"client-certificate": file("client-kubelet.crt"), "client-key": file("client-kubelet.key")});
    node.write(&file("kubelet.kubeconfig"), kubeconfig.to_string());
    let mut config = yaml(&node.sh("cat /var/lib/kubelet/config.yaml"));
    config["authentication"]["x509"]["clientCAFile"] = file("client-ca.crt").into();
    config["tlsCertFile"] = file("serving-kubelet.crt").into();
    config["tlsPrivateKeyFile"] = file("serving-kubelet.key").into();
    config["containerRuntimeEndpoint"] = "unix:///run/k3s/containerd/containerd.sock".into();
    config["allowedUnsafeSysctls"] = json!(["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"]);
    config["rotateCertificates"] = false.into();
    node.write(
        &file("etc/kubelet.conf.d/00-k3s-defaults.conf"),
        config.to_string(),
    );
    node.write("/usr/local/bin/k3s", AGENT_SCRIPT);
    // The slice keeps the lab's cgroup root alive. A kubelet that waits for its lock ignores SIGTERM, so it is killed soon.
    node.write(
        "/etc/systemd/system/k3s-agent.service",
        "[Service]\nSlice=kubelet.slice\nTimeoutStopSec=3\nExecStart=bash /usr/local/bin/k3s\n",
    );
    node.sh("systemctl daemon-reload; systemctl start k3s-agent");
}

#[test]
fn a_k3s_agent_keeps_running_through_install_and_uninstall() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Upstream, "");
    lay_out_as_k3s(&node);
    node.install("kubelet-rs");
    let balancer = "{securityContext: {sysctls: [{name: net.ipv4.ip_forward, value: '1'}]}, containers: [{idle: echo up}]}";
    let pod = test.pod("balancer", node.spec(balancer));
    let before = pod.until_ready();
    let works = |step: &str, kubelet: Daemon| {
        until_served_by(&node, kubelet);
        test.pod(step, node.spec("")).until_ready();
        eventually("its logs", || {
            test.kubectl(&["logs", "balancer"]).stdout == "up\n"
        });
        assert_eq!(
            pod.until_ready().container_id("main"),
            before.container_id("main"),
            "{step}"
        );
    };

    node.sh("kubelet-rs install; kubelet-rs install");
    works("installed", Daemon::Ours);
    node.sh("systemctl restart k3s-agent");
    works("restarted", Daemon::Ours);
    assert_eq!(node.sh("systemctl is-active k3s-agent"), "active");
    node.sh("kubelet-rs uninstall; kubelet-rs uninstall");
    works("uninstalled", Daemon::Upstream);
}
