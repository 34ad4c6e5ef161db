//! The manual's steps for the proxy on k3s.

use blackbox::*;

/// The arguments of the manual's `helm install` that follow the chart's path.
fn values_in_the_manual() -> Vec<String> {
    let manual = std::fs::read_to_string(lab::repository().join("docs/k3s.md")).expect("the page");
    let manual = manual
        .replace("\\\n", "")
        .replace("10.42.0.0", "10.244.0.0");
    let (_, rest) = manual
        .split_once("proxy-rs helm/proxy-rs ")
        .expect("the command");
    let line = rest.lines().next().expect("its values");
    line.split_whitespace().map(str::to_owned).collect()
}

struct Release<'a>(&'a str);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        lab::run_script(&["run", "helm", "-n", "kube-system", "uninstall", self.0]);
    }
}

#[test]
fn the_chart_replaces_the_embedded_kube_proxy() {
    let test = Test::new();
    let node = K3sNode::new("k3s-agent", "agent", |node| {
        let path = format!("{}/conf/proxy.conf", lab::env_value("STATE"));
        let kubeconfig = std::fs::read(path).expect("the proxy's kubeconfig");
        node.write(
            "/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig",
            kubeconfig,
        );
    });
    let serves = |app: &str| {
        let spec =
            format!("{{metadata: {{labels: {{app: {app}}}}}, containers: [{{image: server}}]}}");
        test.pod(app, node.spec(spec));
        let service = test.expose(app, 8080);
        eventually(&format!("the Service {app}"), || {
            let answer = node.try_sh(&format!("curl -sm2 {service}"));
            answer.stdout.starts_with(app)
        });
    };
    serves("before");

    node.write("/etc/k3s-server/disable-kube-proxy", "");
    node.write("/root/image.tar", lab::proxy_image());
    node.sh("ctr --namespace k8s.io images import /root/image.tar");
    let release = Release(&test.namespace);
    // The lab's other nodes have proxies of their own, and its kernel is the host's.
    let only_here = json!({"nodeSelector": {"kubernetes.io/hostname": node.name}, "config": {"conntrack": {"maxPerCore": 0}}});
    let mut helm = lab::command();
    helm.args([
        "run",
        "helm",
        "install",
        "-n",
        "kube-system",
        release.0,
        "helm/proxy-rs",
        "--values=-",
    ])
    .args(values_in_the_manual())
    .current_dir(lab::repository());
    run(&mut helm, only_here.to_string().as_bytes()).ok();
    serves("meanwhile");

    node.restart_with("timeout 120 systemctl restart k3s-agent");
    eventually("our proxy", || {
        node.try_sh("curl -sm2 127.0.0.1:10249/proxyMode").stdout == "nftables"
    });
    serves("after");
}
