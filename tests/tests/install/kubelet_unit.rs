//! `install` and `uninstall` on a node whose kubelet is `kubelet.service`.

use blackbox::storage::with_volume;
use blackbox::*;

use crate::{installed_files, refusal, until_served_by, upstream_node, version_label};

fn max_pods(node: &Node, count: &str) {
    node.until(&format!("room for {count} pods"), |node| {
        node["status"]["capacity"]["pods"] == count
    });
    until_served_by(node, Daemon::Ours);
}

#[test]
fn a_dry_run_prints_the_steps_and_changes_nothing() {
    let node = upstream_node();
    let state = || {
        let process = node.sh("systemctl show -P MainPID kubelet");
        (process, installed_files(&node), version_label(&node))
    };
    let assert_dry = |command: &str, steps: [&str; 2]| {
        let before = state();
        let plan = node.sh(&format!("kubelet-rs {command} --dry-run"));
        assert!(steps.iter().all(|step| plan.contains(step)), "{plan}");
        assert_eq!(state(), before);
    };

    let release = lab::env_value("MINOR_VERSION");
    let command = &format!(
        "ExecStart=/usr/local/lib/kubelet-rs/kubelet --emulated-version={release} --bootstrap-kubeconfig"
    );
    assert_dry("install", ["stop kubelet.service", command]);
    node.sh("kubelet-rs install");
    assert_dry("uninstall", ["zz-kubelet-rs.conf", "start kubelet.service"]);
}

/// Distributions differ in their shells and core utilities: Ubuntu 25.10's `install` cannot read `/dev/stdin` twice.
#[test]
fn it_needs_no_program_but_systemds_and_labels_the_node() {
    let node = upstream_node();
    node.sh("mkdir /opt/bare; ln -s /usr/bin/{systemctl,journalctl} /usr/local/bin/kubelet-rs /opt/bare");

    node.sh("PATH=/opt/bare; kubelet-rs install; kubelet-rs install");
    assert_eq!(version_label(&node), env!("CARGO_PKG_VERSION"));

    node.sh("PATH=/opt/bare; kubelet-rs uninstall");
    until_served_by(&node, Daemon::Upstream);
    assert_eq!([installed_files(&node), version_label(&node)], ["", ""]);
}

#[test]
fn a_flag_that_is_added_to_the_unit_later_applies() {
    let node = upstream_node();
    node.sh("kubelet-rs install");

    node.sh("sed -i 's/ $KUBELET_EXTRA_ARGS/& --max-pods=41/' /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
        systemctl daemon-reload; systemctl restart kubelet");
    max_pods(&node, "41");

    node.write(
        "/etc/systemd/system/kubelet.service.d/override.conf",
        "[Service]\r\nEnvironment=PODS=42\r\nExecStart=\r\n\
         ExecStart=/usr/bin/nice /usr/bin/kubelet --hostname-override=%H \\\r\n# --v=9 \\\r\n\
         \t--config=/var/lib/kubelet/config.yaml \"--kubeconfig=/etc/kubernetes/kubelet.conf\" --max-pods=${PODS}\r\n",
    );
    node.sh("systemctl daemon-reload; systemctl restart kubelet");
    max_pods(&node, "42");
    assert_eq!(node.sh("systemctl show -P NRestarts kubelet"), "0");
}

#[test]
fn uninstall_does_not_cost_a_static_pod_its_empty_dir() {
    let test = Test::new();
    let node = upstream_node();
    node.sh("kubelet-rs install");
    let start = |name: &str| {
        let mut manifest = pod_manifest(
            name,
            &with_volume("emptyDir: {}", "nodeName: null").to_string(),
        );
        manifest["metadata"]["namespace"] = test.namespace.as_str().into();
        node.write(
            &format!("/etc/kubernetes/manifests/{name}.json"),
            manifest.to_string(),
        );
        let pod = test.pod_named(&format!("{name}-{}", node.name));
        pod.until_ready();
        (pod, manifest)
    };
    let (kept, mut manifest) = start("kept");
    let (spare, _) = start("spare");
    kept.sh("echo precious >/v/data");
    let before = kept.get();

    let message = refusal(&node, "kubelet-rs uninstall");
    assert!(message.contains("nothing was changed"), "{message}");
    assert_eq!(version_label(&node), env!("CARGO_PKG_VERSION"));
    let advice = format!("{}/{}: metadata.uid: ", test.namespace, before.name());
    let (_, rest) = message.split_once(&advice).expect("the pod's name");
    manifest["metadata"]["uid"] = rest.lines().next().into();
    node.write("/etc/kubernetes/manifests/kept.json", manifest.to_string());

    let message = refusal(&node, "kubelet-rs uninstall");
    assert!(
        message.contains("/spare-") && !message.contains("/kept-"),
        "{message}"
    );
    let spare_before = spare.get();
    node.sh("kubelet-rs uninstall --delete-emptydir-data");
    until_served_by(&node, Daemon::Upstream);
    eventually("upstream to replace the other pod", || {
        let pod = spare.get();
        !pod.is_null() && pod.is("Ready") && pod.uid() != spare_before.uid()
    });
    assert_eq!(
        kept.until_ready().container_id("main"),
        before.container_id("main")
    );
    assert_eq!(kept.sh("cat /v/data"), "precious");
}
