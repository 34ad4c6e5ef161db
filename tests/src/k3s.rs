//! A node laid out as k3s lays it out, with the stand-in of `tests/k3s`. k3s itself is not run.

use std::ops::Deref;
use std::thread;

use serde_json::json;

use crate::{Daemon, Node, Throwaway, lab, yaml};

const DATA: &str = "/var/lib/rancher/k3s/agent";

pub struct K3sNode {
    node: Throwaway,
    pub unit: &'static str,
}

impl K3sNode {
    #[track_caller]
    pub fn agent() -> Self {
        Self::new("k3s-agent", "agent", |_| {})
    }

    /// It joins with kubeadm, for its certificates and settings. `prepare` runs before k3s first starts.
    #[track_caller]
    pub fn new(unit: &'static str, arguments: &str, prepare: impl FnOnce(&Node)) -> Self {
        let node = Throwaway::with_kubelet(Daemon::Upstream, "");
        remove_kubeadm_layout(&node);
        write_kubelet_files(&node);
        for (script, name) in [("k3s", "k3s"), ("install", "k3s-install")] {
            let path = format!("/usr/local/bin/{name}");
            let source = lab::repository().join("tests/k3s").join(script);
            node.write(&path, std::fs::read(source).expect("the stand-in"));
            node.sh(&format!("chmod +x {path}"));
        }
        prepare(&node);
        node.sh(&format!("k3s-install {unit} {arguments}"));
        Self { node, unit }
    }

    /// Runs a script that restarts k3s, and containerd with it.
    #[track_caller]
    pub fn restart_with(&self, script: &str) -> String {
        self.restore_devices_cgroups();
        self.sh(script)
    }
}

fn remove_kubeadm_layout(node: &Node) {
    node.sh(&format!(
        "systemctl disable --quiet --now kubelet containerd
        rm -rf /{{etc,usr/lib}}/systemd/system/kubelet.service* /usr/bin/kubelet
        mkdir -p {DATA}/issued; cd {DATA}/issued
        cp /etc/kubernetes/pki/ca.crt client-ca.crt
        for part in crt key; do
          cp -L /var/lib/kubelet/pki/kubelet-client-current.pem client-kubelet.$part
          cp /var/lib/kubelet/pki/kubelet.$part serving-kubelet.$part
        done
        rm /var/lib/kubelet/pki/*"
    ));
}

fn write_kubelet_files(node: &Node) {
    let file = |name: &str| format!("{DATA}/{name}");
    let mut kubeconfig = yaml(&node.sh("cat /etc/kubernetes/kubelet.conf"));
    kubeconfig["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:6444".into();
    kubeconfig["users"][0]["user"] = json!({"client-certificate": file("client-kubelet.crt"), "client-key": file("client-kubelet.key")});
    node.write(&file("kubelet.kubeconfig"), kubeconfig.to_string());

    let mut config = yaml(&node.sh("cat /var/lib/kubelet/config.yaml"));
    config["authentication"]["x509"]["clientCAFile"] = file("client-ca.crt").into();
    config["tlsCertFile"] = file("serving-kubelet.crt").into();
    config["tlsPrivateKeyFile"] = file("serving-kubelet.key").into();
    config["containerRuntimeEndpoint"] = "unix:///run/k3s/containerd/containerd.sock".into();
    config["allowedUnsafeSysctls"] = json!(["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"]);
    config["nodeStatusReportFrequency"] = "5m0s".into();
    config["nodeStatusUpdateFrequency"] = "10s".into();
    config["rotateCertificates"] = false.into();
    node.write(
        &file("etc/kubelet.conf.d/00-k3s-defaults.conf"),
        config.to_string(),
    );
}

impl Deref for K3sNode {
    type Target = Throwaway;

    fn deref(&self) -> &Throwaway {
        &self.node
    }
}

impl Drop for K3sNode {
    fn drop(&mut self) {
        if thread::panicking() {
            let units = format!("-u {} -u 'kubelet-rs*'", self.unit);
            let log = self.try_sh(&format!("journalctl {units} -n 60 | cut -c-400"));
            println!("--- k3s and kubelet-rs on {}\n{}", self.name, log.stdout);
        }
    }
}
