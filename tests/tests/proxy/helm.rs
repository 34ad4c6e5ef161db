//! The chart, with the image that `make image` writes, on a node of each kubelet.

use blackbox::{
    Daemon, Node, ObjectExt, Value, api, eventually, http_get, json, lab, metric_sum, offline, run,
    yaml,
};

use crate::socket_balancing::{check_all_is_translated, check_every_path};
use crate::support::Client::External;
use crate::support::IpFamily::V4;
use crate::support::{ProxyCluster, Service, under_load};

/// A stand-in for the Prometheus Operator's CRD, with no schema.
const POD_MONITORS: &str = "
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: podmonitors.monitoring.coreos.com}
    spec:
      group: monitoring.coreos.com
      scope: Namespaced
      names: {kind: PodMonitor, plural: podmonitors}
      versions:
      - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}";

#[test]
fn the_chart_takes_over_upgrades_and_rolls_back_under_kubelet_rs() {
    check_chart_lifecycle(Daemon::Ours);
}

#[test]
fn the_chart_takes_over_upgrades_and_rolls_back_under_upstreams_kubelet() {
    check_chart_lifecycle(Daemon::Upstream);
}

#[test]
fn with_no_mode_the_chart_has_nftables_and_node_ports_on_all_addresses() {
    let chart = lab::repository().join("helm/proxy-rs");
    for (mode, has_all_addresses) in [("", true), ("nftables", false)] {
        let values = format!("--set=apiServer.host=api,mode={mode}");
        let arguments = ["run", "helm", "template", &chart.to_string_lossy(), &values];
        let manifests = lab::run_script(&arguments).ok();
        assert!(manifests.contains("mode: nftables") && !manifests.contains("BPF"));
        assert_eq!(manifests.contains("- 0.0.0.0/0"), has_all_addresses);
    }
}

#[test]
fn the_chart_passes_the_clusters_version_within_the_known_releases() {
    let render = |cluster: &str, value: &str| {
        let cluster = format!("--kube-version={cluster}");
        let values = format!("--set=apiServer.host=api,emulatedVersion={value}");
        let chart = lab::repository().join("helm/proxy-rs");
        lab::run_script(&[
            "run",
            "helm",
            "template",
            &chart.to_string_lossy(),
            &cluster,
            &values,
        ])
    };
    for (cluster, value, expected) in [
        ("v1.33.0", "", "1.34"),
        ("v1.36.2-eks-1", "", "1.36"),
        ("v1.39.0+k3s1", "", "1.37"),
        ("v1.37.0", "1.35", "1.35"),
        // As after `helm upgrade --reuse-values` from a chart that had no such value.
        ("v1.35.0", "null", "1.35"),
    ] {
        let variable = format!("PROXY_RS_EMULATED_VERSION, value: \"{expected}\"");
        let manifests = render(cluster, value).ok();
        assert_eq!(manifests.matches(&variable).count(), 2, "{cluster}");
    }
    let refusal = render("v1.35.0", "1.36").stderr;
    assert!(refusal.contains("ahead of the API server"), "{refusal}");
}

struct HelmRelease<'a> {
    cluster: &'a ProxyCluster,
    name: String,
    values: String,
}

impl<'a> HelmRelease<'a> {
    fn new(cluster: &'a ProxyCluster, has_pod_monitor: bool) -> Self {
        let node = &cluster.local_node;
        let values = json!({
            "podMonitor": {"enabled": has_pod_monitor},
            "apiServer": {"host": lab::HUB_IP},
            "clusterCIDR": "10.244.0.0/16,fd00:244::/48",
            "nodeSelector": {"kubernetes.io/hostname": node.name},
            // The size of the conntrack table is the whole kernel's, which the lab must leave alone.
            "config": {"conntrack": {"maxPerCore": 0}},
        });
        Self {
            cluster,
            name: format!("proxy-{}", node.name),
            values: values.to_string(),
        }
    }

    #[track_caller]
    fn run(&self, arguments: &[&str]) -> String {
        run(
            lab::command()
                .arg("run")
                .args(arguments)
                .current_dir(lab::repository()),
            self.values.as_bytes(),
        )
        .ok()
    }

    /// Runs Helm, and waits until the node's proxy is the new one.
    #[track_caller]
    fn helm(&self, verb: &str, arguments: &[&str]) {
        self.run(
            &[
                &["helm", "--namespace=kube-system", verb, &self.name],
                arguments,
            ]
            .concat(),
        );
        self.run(&[
            "kubectl",
            "--namespace=kube-system",
            "rollout",
            "status",
            "--timeout=3m",
            "daemonset",
            &self.name,
        ]);
    }

    #[track_caller]
    fn upgrade(&self, setting: &str) {
        self.helm(
            "upgrade",
            &["helm/proxy-rs", "--install", "--values=-", "--set", setting],
        );
    }

    /// Follows the PodMonitor to its targets as an operator does, and fetches their metrics from outside the node.
    fn monitored_metrics(&self) -> Vec<String> {
        let monitor = yaml(&self.run(&[
            "kubectl",
            "--namespace=kube-system",
            "get",
            "podmonitor",
            &self.name,
            "-ojson",
        ]));
        let labels = monitor["spec"]["selector"]["matchLabels"]
            .as_object()
            .expect("labels")
            .iter();
        let selector: Vec<_> = labels
            .map(|(name, value)| format!("{name}={}", value.text()))
            .collect();
        let scrape = |pod: &Value| {
            assert_eq!(
                pod["metadata"]["labels"][monitor["spec"]["jobLabel"].text()],
                "kube-proxy"
            );
            let mut ports = pod["spec"]["containers"][0]["ports"].items().iter();
            let port = ports
                .find(|port| port["name"] == monitor["spec"]["podMetricsEndpoints"][0]["port"]);
            let address = format!(
                "{}:{}",
                pod["status"]["podIP"].text(),
                port.expect("the port")["containerPort"]
            );
            http_get(address.parse().expect("an address"), "/metrics").expect("an answer")
        };
        api::list("Pod", "kube-system", &selector.join(","))
            .iter()
            .map(scrape)
            .collect()
    }

    /// The release's pods, selected by the label that kube-prometheus uses.
    fn pods(&self) -> Vec<Value> {
        api::list(
            "Pod",
            "kube-system",
            &format!(
                "k8s-app=kube-proxy,app.kubernetes.io/instance={}",
                self.name
            ),
        )
    }
}

impl Drop for HelmRelease<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.pods()
                .iter()
                .for_each(|pod| println!("{}: {}", pod.name(), pod["status"]));
            println!(
                "{}",
                self.cluster
                    .local_node
                    .try_sh("tail -n 20 /var/log/pods/kube-system_*/*/*.log")
                    .stdout
            );
            lab::run_script(&[
                "run",
                "helm",
                "--namespace=kube-system",
                "uninstall",
                &self.name,
            ]);
        }
    }
}

fn import_image(node: &Node) {
    let import = ["ctr", "--namespace=k8s.io", "images", "import", "-"];
    run(node.command().args(import), lab::proxy_image()).ok();
}

#[test]
fn its_pod_brings_the_services_back_without_the_api_server() {
    let cluster = ProxyCluster::with(1, |node| {
        node.switch_kubelet(Daemon::Ours);
        node.add_kubelet_flags("--offline-autonomy");
        node.sh("systemctl restart kubelet");
        node.switch_proxy(Daemon::Ours, "");
        import_image(node);
    });
    let (test, node) = (&cluster.test, &cluster.local_node);
    node.sh("systemctl stop kube-proxy");
    let release = HelmRelease::new(&cluster, false);
    release.upgrade("offlineAutonomy=true");
    let service = test.expose("web", 8080);
    let server = test.pod(
        "web",
        node.spec("{metadata: {labels: {app: web}}, containers: [{image: server}]}"),
    );
    let pods = [server.until_ready(), release.pods().remove(0)];
    let is_stored = |text: String, store: &str| {
        node.try_sh(&format!("grep -rqF '{text}' /var/lib/{store}"))
            .says_yes()
    };
    eventually("the stores to have the pods and the endpoint", || {
        let has_run = |pod: &Value| {
            is_stored(
                pod["status"]["containerStatuses"][0]["containerID"]
                    .text()
                    .to_owned(),
                "kubelet/kubelet-rs-offline",
            )
        };
        pods.iter().all(has_run)
            && is_stored(
                format!(r#"["{}/web","{}"]"#, test.namespace, server.ip()),
                "proxy-rs/offline",
            )
    });

    let cut_off = offline::CutOff::begin(node);
    offline::lose_all_but_the_disk(node, "kubelet");
    eventually("the Service", || {
        node.try_sh(&format!("curl -fs -m 5 {service}")).success
    });
    drop(cut_off);
    release.run(&[
        "helm",
        "--namespace=kube-system",
        "uninstall",
        &release.name,
    ]);
}

fn check_chart_lifecycle(kubelet: Daemon) {
    let cluster = ProxyCluster::with(1, |node| {
        if kubelet != lab::kubelet() {
            node.switch_kubelet(kubelet);
        }
        node.switch_proxy(Daemon::Upstream, "iptables");
        node.sh("umount /sys/fs/bpf");
        import_image(node);
    });
    let node = &cluster.local_node;
    api::apply("", &yaml(POD_MONITORS));
    let release = HelmRelease::new(&cluster, kubelet == Daemon::Ours);
    let service = Service::with_backends(
        &cluster.test,
        V4,
        "type: NodePort",
        &[&cluster.local_backend],
    );
    let routes = [
        (&cluster.client_pod.client, service.address()),
        (&External, service.node_port(node)),
    ];
    let served_by = |server| {
        routes
            .iter()
            .for_each(|(client, address)| client.until_served_by(*address, &[server]))
    };
    served_by(&cluster.local_backend);

    under_load(node, &routes, || {
        node.sh("systemctl stop kube-proxy");
        release.upgrade("mode=ebpf");
        assert_eq!(release.pods().len(), 1);
        release.upgrade("maxUnavailable=1");
        let mode = node.sh("curl -fs 127.0.0.1:10249/proxyMode");
        assert_eq!(mode, "ebpf", "an upgrade that names no mode changed it");
        check_every_path(&cluster);
        if kubelet == Daemon::Ours {
            let [page] = &release.monitored_metrics()[..] else {
                panic!("not one target")
            };
            assert!(metric_sum(page, "kubeproxy_sync_proxy_rules_duration_seconds_count") > 0.0);
            let version = format!("git_version=\"v{}.", lab::env_value("MINOR_VERSION"));
            assert!(page.contains(&version), "{page}");
        }
        // To save time, each kubelet's test covers half of the variations.
        let variations: &[&str] = match kubelet {
            Daemon::Ours => &[
                "extraArgs={--ebpf-max-backends=1}",
                "mode=iptables",
                "mode=ipvs",
            ],
            Daemon::Upstream => &["config.nftables.masqueradeAll=true", "mode=nftables"],
        };
        for setting in variations {
            release.upgrade(setting);
            check_all_is_translated(&cluster);
        }
        release.helm("rollback", &["1"]);
        cluster
            .client_pod
            .client
            .until_translated(node, service.address(), false);

        release.run(&[
            "helm",
            "--namespace=kube-system",
            "uninstall",
            &release.name,
            "--wait",
            "--cascade=foreground",
        ]);
        // Helm's own wait can end while the pods still run.
        release.run(&[
            "kubectl",
            "--namespace=kube-system",
            "wait",
            "--for=delete",
            "--timeout=3m",
            "pod",
            &format!("--selector=app.kubernetes.io/instance={}", release.name),
        ]);
        assert!(release.pods().is_empty());
        node.sh("systemctl start kube-proxy");
        cluster.until_synced();
        eventually("kube-proxy's rules", || {
            node.sh("iptables-save")
                .contains(&service.address().ip().to_string())
        });
        service.set_backends(&[&cluster.remote_backend]);
        served_by(&cluster.remote_backend);
        release.run(&["helm/clean-nodes", "--values=-"]);
    });
    assert!(
        !node
            .sh("nft list ruleset; ls /sys/fs/bpf")
            .to_lowercase()
            .contains("proxy-rs")
    );
    // These use objects that a cluster has only one of.
    if kubelet == Daemon::Upstream {
        check_settings_of_kube_proxy(&release);
        check_failed_hand_over(&release);
    }
}

fn check_settings_of_kube_proxy(release: &HelmRelease<'_>) {
    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nclusterCIDR: 10.240.0.0/12\nmode: ipvs\nipvs: {scheduler: sh}\n";
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kube-proxy"}, "data": {"config.conf": config}});
    api::apply("kube-system", &config_map);
    let manifests = release.run(&[
        "helm",
        "template",
        "helm/proxy-rs",
        "--dry-run=server",
        "--set=apiServer.host=api",
    ]);
    release.run(&[
        "kubectl",
        "--namespace=kube-system",
        "delete",
        "configmap",
        "kube-proxy",
    ]);
    assert!(
        manifests.contains("clusterCIDR: 10.240.0.0/12") && manifests.contains("scheduler: sh"),
        "{manifests}"
    );
}

/// The node gets kube-proxy's pod back if ours never becomes ready. Here that pod only waits.
fn check_failed_hand_over(release: &HelmRelease<'_>) {
    let node = &release.cluster.local_node;
    let mut pod =
        node.spec("{metadata: {labels: {k8s-app: kube-proxy}}, tolerations: [{operator: Exists}]}");
    let fields = pod.as_object_mut().expect("a spec");
    let metadata = fields.remove("metadata");
    fields.remove("nodeName");
    pod["nodeSelector"] = json!({"kubernetes.io/hostname": node.name});
    let template = json!({"metadata": metadata, "spec": pod});
    let spec =
        json!({"selector": {"matchLabels": {"k8s-app": "kube-proxy"}}, "template": template});
    api::apply(
        "kube-system",
        &json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "kube-proxy"}, "spec": spec}),
    );
    release.upgrade("nodeSelector.proxy-rs=serving,image.tag=missing,image.pullPolicy=Never");

    let mut hand_over = lab::command();
    hand_over
        .args(["run", "helm/hand-over", &node.name])
        .current_dir(lab::repository());
    let output = run(
        hand_over
            .env("RELEASE", &release.name)
            .env("READY_TIMEOUT", "3"),
        b"",
    );
    assert!(
        !output.success && output.stderr.contains("is back on kube-proxy"),
        "{output:?}"
    );
    assert!(node.get()["metadata"]["labels"]["proxy-rs"].is_null());
    assert!(release.pods().is_empty());
    release.run(&[
        "kubectl",
        "--namespace=kube-system",
        "delete",
        "daemonset",
        "kube-proxy",
    ]);
    release.run(&[
        "helm",
        "--namespace=kube-system",
        "uninstall",
        &release.name,
    ]);
}
