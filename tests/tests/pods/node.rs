//! Joining, the Node object, and the daemon under systemd.

use blackbox::*;

use crate::support::{LifecycleRecorder, running_containers};

fn kibibytes(quantity: &Value) -> u64 {
    quantity
        .text()
        .trim_end_matches("Ki")
        .parse()
        .expect("a quantity in Ki")
}

#[test]
fn kubeadm_joins_a_node_under_its_own_unit() {
    let node = Throwaway::boot();
    node.sh("rm -rf /etc/systemd/system/kubelet.service*; systemctl daemon-reload");
    node.add_kubelet_flags("--node-labels=lab/rack=7 --provider-id=lab://machine");
    node.join(
        "{maxPods: 42, kubeReserved: {cpu: 100m, memory: 100Mi}, systemReserved: {memory: 50Mi}}",
    );
    let object = node.until_ready();

    assert_eq!(node.sh("curl -s 127.0.0.1:10248/healthz"), "ok");
    assert!(!node.exists("/etc/kubernetes/bootstrap-kubelet.conf"));
    let user = node.sh(
        "kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami -o jsonpath={..username}",
    );
    assert_eq!(user, format!("system:node:{}", node.name));

    assert_eq!(object["metadata"]["labels"]["lab/rack"], "7");
    assert_eq!(object["spec"]["providerID"], "lab://machine");
    assert!(
        object["spec"]["taints"]
            .items()
            .iter()
            .any(|taint| taint["key"] == "lab/throwaway")
    );
    let capacity = &object["status"]["capacity"];
    let allocatable = &object["status"]["allocatable"];
    let cores: u64 = capacity["cpu"].text().parse().expect("whole cores");
    assert_eq!(allocatable["cpu"], format!("{}m", cores * 1000 - 100));
    assert_eq!(
        kibibytes(&capacity["memory"]) - kibibytes(&allocatable["memory"]),
        150 * 1024
    );
    assert_eq!(allocatable["pods"], "42");

    for reason in ["Starting", "NodeHasSufficientMemory", "NodeReady"] {
        eventually(&format!("the node's event {reason}"), || {
            let about_it = |event: &Value| {
                event["involvedObject"]["name"] == *node.name && event["reason"] == reason
            };
            api::list("Event", "default", "").iter().any(about_it)
        });
    }
}

#[test]
fn an_external_cloud_provider_initialises_the_node_and_gives_its_addresses() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.add_kubelet_flags("--cloud-provider=external");
    node.join("");
    let before = node.until_ready();
    let taints = before["spec"]["taints"].items();
    assert!(
        taints
            .iter()
            .any(|taint| taint["key"] == "node.cloudprovider.kubernetes.io/uninitialized"),
        "{taints:?}"
    );
    let provided = before["metadata"]["annotations"]["alpha.kubernetes.io/provided-node-ip"].text();
    assert_eq!(
        provided.split(',').next(),
        Some(node.ip().to_string().as_str())
    );

    // While it is stopped, no status that it has already worked out can overwrite these.
    node.sh("systemctl stop kubelet");
    let given = json!({"type": "InternalIP", "address": "192.0.2.7"});
    let change = json!({"status": {"addresses": [given, {"$patch": "replace"}], "nodeInfo": {"osImage": "stale"}}});
    api::patch("Node", "", &format!("{}/status", node.name), &change);
    node.sh("systemctl start kubelet");
    let after = node.until("a new status", |node| {
        node["status"]["nodeInfo"]["osImage"] != "stale"
    });
    assert_eq!(after["status"]["addresses"], json!([given]));
    test.pod("guest", node.spec(""))
        .until("the cloud's address", |pod| {
            pod["status"]["hostIP"] == given["address"]
        });
}

#[test]
fn the_node_object_describes_the_machine() {
    let node = Node::named("node1");
    let object = node.get();
    let labels = &object["metadata"]["labels"];
    let status = &object["status"];
    let architecture = node.sh("dpkg --print-architecture");
    for prefix in ["", "beta."] {
        assert_eq!(labels[format!("{prefix}kubernetes.io/os")], "linux");
        assert_eq!(labels[format!("{prefix}kubernetes.io/arch")], architecture);
    }
    assert_eq!(labels["kubernetes.io/hostname"], "node1");
    upstream_kubelet_fails("the label is ours", || {
        assert_that(
            labels["kubelet-rs/version"] == env!("CARGO_PKG_VERSION"),
            labels,
        );
    });
    assert_eq!(
        object["metadata"]["annotations"]["volumes.kubernetes.io/controller-managed-attach-detach"],
        "true"
    );

    assert_eq!(
        status["capacity"]["cpu"],
        node.sh("grep -c ^processor /proc/cpuinfo")
    );
    assert_eq!(
        status["capacity"]["memory"],
        node.sh("awk '/MemTotal/ {print $2 \"Ki\"}' /proc/meminfo")
    );
    assert_eq!(status["capacity"]["pods"], "110");
    assert!(status["capacity"]["ephemeral-storage"].is_string());
    assert_eq!(status["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);

    let mut addresses = vec![json!({"type": "InternalIP", "address": node.ip()})];
    addresses
        .extend(lab::dual_stack().then(|| json!({"type": "InternalIP", "address": node.ip6()})));
    addresses.push(json!({"type": "Hostname", "address": "node1"}));
    assert_eq!(status["addresses"].items(), addresses);

    let info = &status["nodeInfo"];
    assert_eq!(info["architecture"], architecture);
    assert_eq!(info["kernelVersion"], node.sh("uname -r"));
    assert_eq!(info["machineID"], node.sh("cat /etc/machine-id"));
    assert_eq!(
        info["bootID"],
        node.sh("cat /proc/sys/kernel/random/boot_id")
    );
    assert_eq!(
        info["osImage"],
        node.sh(". /etc/os-release; echo $PRETTY_NAME")
    );
    assert_eq!(
        format!("Kubernetes {}", info["kubeletVersion"].text()),
        node.sh("kubelet --version")
    );
    assert!(
        info["containerRuntimeVersion"]
            .text()
            .starts_with("containerd://")
    );

    assert_eq!(object.condition("Ready")["reason"], "KubeletReady");
    for pressure in ["MemoryPressure", "DiskPressure", "PIDPressure"] {
        assert_eq!(object.condition(pressure)["status"], "False", "{pressure}");
    }
}

#[test]
fn the_node_lists_its_images() {
    let test = Test::new();
    test.pod("puller", "").until_ready();
    Node::named("node1").until("busybox among its images", |node| {
        let is_busybox = |image: &&Value| {
            image["names"]
                .items()
                .contains(&json!("docker.io/library/busybox:1.36"))
        };
        node["status"]["images"]
            .items()
            .iter()
            .filter(is_busybox)
            .any(|image| image["sizeBytes"].as_u64() > Some(0))
    });
}

#[test]
fn the_lease_is_renewed() {
    let lease = || api::get("Lease", "kube-node-lease", "node1");
    let first = lease();
    assert_eq!(first["spec"]["holderIdentity"], "node1");
    assert_eq!(first["spec"]["leaseDurationSeconds"], 40);
    let renewed = wait_for("a renewal", || {
        Some(lease()).filter(|now| now["spec"] != first["spec"])
    });
    assert!(renewed["spec"]["renewTime"].time() > first["spec"]["renewTime"].time());
    assert_eq!(
        renewed["metadata"]["ownerReferences"][0]["uid"],
        Node::named("node1").get().uid()
    );
}

#[test]
fn only_host_network_pods_start_until_a_daemon_set_brings_the_cni_configuration() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.sh("mv /etc/cni/net.d/10-lab.conflist /etc/cni/waiting; systemctl restart containerd");
    node.join("");
    let notes = LifecycleRecorder::on(&test, &node);
    let ordinary = test.pod("ordinary", node.spec(""));
    let mut installer = notes.spec(
        "{hostNetwork: true, tolerations: [{operator: Exists}],
          containers: [{idle: 'note started; gate install; cp /cni/waiting /cni/net.d/10-lab.conflist'}]}",
    );
    installer["volumes"] =
        json!([installer["volumes"][0], {"name": "cni", "hostPath": {"path": "/etc/cni"}}]);
    let mounts = &mut installer["containers"][0]["volumeMounts"];
    *mounts = json!([mounts[0], {"name": "cni", "mountPath": "/cni"}]);
    let labels = json!({"app": "cni"});
    let spec = &pod_manifest("", &installer.to_string())["spec"];
    test.apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "cni"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}}));

    notes.until(&["started"]);
    ordinary.until_event("NetworkNotReady", "");
    let waiting = node.get();
    assert_eq!(waiting.condition("Ready")["status"], "False");
    assert!(
        waiting.condition("Ready")["message"]
            .text()
            .contains("NetworkPluginNotReady")
    );
    assert_eq!(ordinary.get().phase(), "Pending");

    notes.open_gate("install");
    node.until_ready();
    ordinary.until_ready();
}

#[test]
fn pod_cidrs_reach_the_runtime() {
    let test = Test::new();
    let node = Throwaway::boot();
    // containerd writes its CNI configuration from this template once it is told the ranges.
    node.write(
        "/etc/cni/template",
        r#"{"cniVersion": "0.4.0", "name": "from-template", "ranges": "{{.PodCIDRRanges}}", "plugins": [{"type": "ptp",
            "ipam": {"type": "host-local", "subnet": "{{.PodCIDR}}"}}]}"#,
    );
    node.sh(r#"rm /etc/cni/net.d/*; sed -i '/^cni.bin_dir/a cni.conf_template = "/etc/cni/template"' /etc/containerd/config.toml
        systemctl restart containerd"#);
    node.join("");
    let ranges = node.until_ready()["spec"]["podCIDRs"].take();
    let written = node.sh("cat /etc/cni/net.d/*");
    assert!(!ranges.items().is_empty());
    assert!(
        ranges
            .items()
            .iter()
            .all(|range| written.contains(range.text())),
        "{ranges} in {written}"
    );
    let address = test.pod("addressed", node.spec("")).ip().to_string();
    assert!(
        address.starts_with(&format!("10.244.{}.", node.number())),
        "{address}"
    );
}

#[test]
fn systemd_restarts_a_daemon_that_hangs_and_pods_outlive_it() {
    let test = Test::new();
    let node = Throwaway::boot();
    let property =
        |name: &str| node.sh(&format!("systemctl show kubelet --value --property {name}"));
    upstream_kubelet_fails(
        "kubeadm's unit waits for no notice and has no watchdog",
        || {
            assert_eq!(property("Type"), "notify");
            assert!(
                !["", "0"].contains(
                    &node
                        .sh("systemctl cat kubelet | sed -n s/^WatchdogSec=//p")
                        .as_str()
                )
            );
        },
    );
    node.write(
        "/etc/systemd/system/kubelet.service.d/watchdog.conf",
        "[Service]\nWatchdogSec=15\nWatchdogSignal=KILL\n",
    );
    node.sh("systemctl daemon-reload");
    node.join("");
    let pod = test.pod("survivor", node.spec("")).until_ready();

    let process = property("MainPID");
    let fed = property("WatchdogTimestampMonotonic");
    eventually("a sign of life", || {
        property("WatchdogTimestampMonotonic") != fed
    });
    assert_eq!(property("MainPID"), process);
    node.sh(&format!("kill -STOP {process}"));
    eventually("a new daemon", || {
        property("MainPID") != process && property("SubState") == "running"
    });

    node.sh("systemctl stop kubelet");
    assert_eq!(
        running_containers(&node, &test.namespace),
        [pod.container_id("main")]
    );
}

#[test]
fn a_bad_configuration_stops_the_start_and_names_file_field_and_cause() {
    let node = Throwaway::boot();
    node.write(
        "/etc/bad.yaml",
        "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: many\n",
    );
    let start = node.try_sh("timeout 60 kubelet --config /etc/bad.yaml");
    assert!(!start.success);
    let cause = if lab::kubelet() == Daemon::Ours {
        "expected a whole number"
    } else {
        "cannot unmarshal string"
    };
    for part in ["/etc/bad.yaml", "maxPods", cause] {
        assert!(start.stderr.contains(part), "{part} in {}", start.stderr);
    }
}
