//! The kubelet starts, and runs a pod, with flags and files in the style of each distribution.
//!
//! A file in `tests/distributions` has the `flags`, the `config` that is written to each path, and the `links` that
//! lead from the distribution's paths to a lab node's files. It may `run` a script first, and says what to `expect` in
//! `/configz`.

use std::fs;

use blackbox::*;

/// What a node that shares the host's kernel and disk cannot do without.
const LAB_FLAGS: &str = "--cgroup-root=/kubelet --cgroup-driver=systemd --fail-swap-on=false \
    --image-gc-high-threshold=100 --eviction-hard=nodefs.available<0%%";

#[test]
fn those_of_clouds() {
    start_each(&["eks", "aks", "gke", "bottlerocket"]);
}

#[test]
fn those_for_own_machines() {
    start_each(&["talos", "openshift", "rke2", "k0s", "microk8s", "kubespray"]);
}

fn start_each(names: &[&str]) {
    let test = Test::new();
    let node = Throwaway::ready("");
    for name in names {
        println!("starting as {name}");
        let path = lab::repository().join(format!("tests/distributions/{name}.yaml"));
        let text = fs::read_to_string(path).expect("the distribution's file");
        let distribution = yaml(
            &text
                .replace("NODE_NAME", &node.name)
                .replace("NODE_IP", &node.ip().to_string()),
        );
        restart_as(&node, &distribution);

        let pod = test.pod(name, node.spec(""));
        pod.until_ready();
        let configz = yaml(&api::get_raw(&format!(
            "/api/v1/nodes/{}/proxy/configz",
            node.name
        )));
        for (field, value) in distribution["expect"].as_object().expect("some fields") {
            assert_eq!(configz["kubeletconfig"][field], *value, "{field} of {name}");
        }
        assert_eq!(node.sh("systemctl show -P NRestarts kubelet"), "0");
        pod.delete();
        pod.until_gone();
    }
}

fn restart_as(node: &Node, distribution: &Value) {
    let entries = |key: &str| distribution[key].as_object().into_iter().flatten();
    for (path, content) in entries("config") {
        node.write(path, content.to_string());
    }
    for (path, target) in entries("links") {
        let target = target.text();
        node.sh(&format!(
            "mkdir -p $(dirname {path}); ln -sfn {target} {path}"
        ));
    }
    node.sh(distribution["run"].text());
    let flags = distribution["flags"].text().replace('%', "%%");
    node.write(
        "/etc/systemd/system/kubelet.service.d/distribution.conf",
        format!(
            "[Service]\nExecStart=\nExecStart=/usr/bin/kubelet {} {LAB_FLAGS}\n",
            flags.trim()
        ),
    );
    node.sh("systemctl daemon-reload; systemctl restart kubelet");
}
