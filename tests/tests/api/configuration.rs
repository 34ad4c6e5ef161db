//! Flags and `KubeletConfiguration` fields: compared with upstream's, and checked by their effect.

use std::collections::BTreeSet;
use std::process::Command;

use blackbox::{
    Daemon, Node, ObjectExt, Test, Throwaway, Value, eventually, json, lab, pod_manifest, run,
    upstream_kubelet_fails, wait_for,
};

use crate::support::{KubeletClient, check_since, config_since, get, get_json};

fn help_flags(help: &str) -> BTreeSet<String> {
    let options = help
        .lines()
        .filter(|line| line.starts_with("      --") || line.starts_with("  -"));
    options
        .filter_map(|line| {
            Some(
                line.split_once("--")?
                    .1
                    .split([' ', '['])
                    .next()?
                    .to_owned(),
            )
        })
        .collect()
}

#[test]
fn the_flags_are_exactly_upstreams() {
    let ours = |flag| run(Command::new(lab::build_path("kubelet-rs")).arg(flag), b"").ok();
    let theirs = Node::named("node1").sh("/opt/lab/bin/kubelet --help");
    let version = ours("--version");
    assert!(version.starts_with("Kubernetes v1.34.3+"), "{version}");
    let ours = help_flags(&ours("--help"));
    let theirs = help_flags(&theirs);
    assert!(theirs.len() > 100);
    let mut only_ours = vec!["emulated-version", "offline-autonomy"];
    if lab::env_value("MINOR_VERSION") != "1.34" {
        only_ours.push("pod-infra-container-image");
    }
    assert_eq!(
        ours.symmetric_difference(&theirs).collect::<Vec<_>>(),
        only_ours
    );
}

#[test]
fn the_proxys_manual_has_all_of_upstreams_flags_and_fields() {
    let node = Throwaway::boot();
    let manual = std::fs::read_to_string(lab::repository().join("docs/proxy-settings.md")).unwrap();
    let ours = manual
        .lines()
        .filter_map(|row| Some(row.strip_prefix("| `--")?.split_once('`')?.0.to_owned()))
        .collect();
    let theirs = help_flags(&node.sh("/opt/lab/bin/kube-proxy --help"));
    let apart: Vec<_> = theirs.symmetric_difference(&ours).collect();
    let only_ours = [
        "bpffs",
        "cgroup-root",
        "ebpf-max-backends",
        "emulated-version",
        "offline-autonomy",
    ];
    // Upstream accepts these, but leaves them out of its help.
    let deprecated = ["healthz-port", "metrics-port"];
    let mut expected = [&only_ours[..], &deprecated, &["help"]].concat();
    expected.sort_unstable();
    assert_eq!(apart, expected);
    node.sh("/opt/lab/bin/kube-proxy --healthz-port=0 --metrics-port=0 --version");

    node.install("proxy-rs");
    node.sh("/opt/lab/bin/kube-proxy --write-config-to=/root/all.yaml");
    let (code, report) = node.run_json("proxy-rs check --config=/root/all.yaml");
    assert!(
        code == 0 && !report.to_string().contains("unknown"),
        "{report:#}"
    );
}

/// The paths at which `ours` lacks or contradicts something of `theirs`.
fn differences(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match theirs {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| differences(&format!("{path}.{name}"), &ours[name], value))
            .collect(),
        _ if ours == theirs => Vec::new(),
        _ => vec![format!("{path}: {ours}, not {theirs}")],
    }
}

#[test]
fn configz_agrees_with_upstream_on_the_same_files_and_flags() {
    let _test = Test::new();
    let node = Throwaway::boot();
    let head = "\u{feff}# saved on Windows\r\n---\r\napiVersion: kubelet.config.k8s.io/v1beta1\r\nkind: KubeletConfiguration\r\n";
    node.write(
        "/etc/conf.d/10.conf",
        format!("{head}maxPods: 20\r\npodsPerCore: 30\r\nkubeReserved: {{cpu: 10m}}\r\n"),
    );
    node.write(
        "/etc/conf.d/sub/20.conf",
        format!("{head}maxPods: 21\r\nkubeReserved: {{memory: 1Mi}}\r\n"),
    );
    node.add_kubelet_flags(
        "--config-dir=/etc/conf.d --pods_per_core 31 --runtime-request-timeout=90s --cpu-cfs-quota=F",
    );
    node.join("{maxPods: 19, nodeStatusUpdateFrequency: 7s, maxParallelImagePulls: 2}");
    let first = get_json(&node, "/configz");
    assert_eq!(
        (
            &first["kubeletconfig"]["maxPods"],
            &first["kubeletconfig"]["podsPerCore"]
        ),
        (&json!(21), &json!(31))
    );
    node.switch_kubelet(lab::kubelet().other());
    let second = get_json(&node, "/configz");
    let (ours, theirs) = if lab::kubelet() == Daemon::Ours {
        (first, second)
    } else {
        (second, first)
    };
    assert_eq!(differences("", &ours, &theirs), [""; 0]);
}

#[test]
fn the_servers_ports_handlers_and_tls_are_as_configured() {
    let _test = Test::new();
    let node = Throwaway::ready(
        "
        readOnlyPort: 10255
        enableDebuggingHandlers: false
        authentication: {anonymous: {enabled: true}}
        tlsCipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256]",
    );
    let plain = |path: &str| {
        KubeletClient::anonymous()
            .fetch("GET", &format!("http://{}:10255{path}", node.ip()))
            .status
    };
    assert_eq!(
        ["/healthz", "/pods", "/metrics", "/stats/summary"].map(plain),
        [200; 4]
    );
    assert_eq!(
        ["/configz", "/logs/", "/containerLogs/a/b/c", "/exec/a/b/c"].map(plain),
        [404, 405, 405, 405]
    );
    let status = |client: KubeletClient, path| client.call(&node, "GET", path).status;
    for path in [
        "/logs/",
        "/containerLogs/a/b/c",
        "/exec/a/b/c",
        "/runningpods/",
    ] {
        assert_eq!(status(KubeletClient::admin(), path), 405, "{path}");
    }
    upstream_kubelet_fails("it has no such route then, and returns 404", || {
        assert_eq!(status(KubeletClient::admin(), "/configz"), 405);
    });
    assert_eq!(
        [
            KubeletClient::anonymous(),
            KubeletClient::with_token("wrong")
        ]
        .map(|client| status(client, "/pods")),
        [403, 401]
    );

    let old_tls = |bits| {
        let suites = format!("ECDHE-ECDSA-AES{bits}:ECDHE-RSA-AES{bits}");
        status(
            KubeletClient::admin().with(&["--tls-max", "1.2", "--ciphers", &suites]),
            "/healthz",
        )
    };
    assert_eq!(
        [old_tls("256-GCM-SHA384"), old_tls("128-GCM-SHA256")],
        [0, 200]
    );
    node.add_kubelet_flags("--tls-min-version=VersionTLS13");
    node.sh("systemctl restart kubelet");
    assert_eq!(
        (get(&node, "/healthz").as_str(), old_tls("128-GCM-SHA256")),
        ("ok", 0)
    );
}

#[test]
fn a_standalone_node_runs_static_pods_and_is_open_only_when_told() {
    let _test = Test::new();
    let node = Throwaway::boot();
    let mut manifest = pod_manifest("alone", "containers: [{idle: echo hello}]");
    manifest["spec"]["nodeName"].take();
    node.write("/etc/kubernetes/manifests/alone.json", manifest.to_string());
    let flags = "--pod-manifest-path=/etc/kubernetes/manifests --cgroup-driver=systemd --cgroup-root=/kubelet \
                 --fail-swap-on=false --hostname-override=UPPER --eviction-hard= --image-gc-high-threshold=100";
    node.write("/var/lib/kubelet/config.yaml", "");
    let start_with = |more: &str| {
        node.write(
            "/etc/systemd/system/kubelet.service.d/zz.conf",
            format!("[Service]\nExecStart=\nExecStart=/usr/bin/kubelet {flags} {more}\n"),
        );
        node.sh("systemctl daemon-reload; systemctl restart kubelet");
    };
    let opening = "--anonymous-auth=true --authentication-token-webhook=false --authorization-mode=AlwaysAllow \
                   --read-only-port=10255";
    let statuses = || {
        let read_only =
            KubeletClient::anonymous().fetch("GET", &format!("http://{}:10255/pods", node.ip()));
        [
            KubeletClient::anonymous()
                .call(&node, "GET", "/pods")
                .status,
            read_only.status,
        ]
    };
    start_with("");
    eventually("its server", || statuses()[0] != 0);
    upstream_kubelet_fails("with no --config it is open to anyone", || {
        assert_eq!(statuses(), [401, 0]);
        node.install("kubelet-rs");
        let (_, report) = node.run_json("kubelet-rs check");
        assert!(report.to_string().contains(opening), "{report}");
    });

    start_with(opening);
    eventually("both ports to open", || statuses() == [200, 200]);
    let open = |path| KubeletClient::anonymous().call(&node, "GET", path).body;
    eventually("the pod's log", || {
        open("/containerLogs/default/alone-upper/main") == "hello\n"
    });
    let pods: Value = serde_json::from_str(&open("/pods")).unwrap();
    assert_eq!(pods["items"][0].name(), "alone-upper");
}

#[test]
fn pods_and_running_pods_list_what_runs() {
    let test = Test::new();
    let node = Node::named("node1");
    let pod = test.pod("a", "").until_ready();
    for path in ["/pods", "/runningpods/"] {
        let find = || {
            get_json(&node, path)["items"]
                .items()
                .iter()
                .find(|item| item.uid() == pod.uid())
                // Upstream's list is cached, and may still show the sandbox alone.
                .filter(|item| !item["spec"]["containers"].items().is_empty())
                .cloned()
        };
        let listed = wait_for(path, find);
        assert_eq!(
            (
                listed.name(),
                listed["spec"]["containers"][0]["name"].text()
            ),
            ("a", "main")
        );
    }
}

#[test]
fn curves_are_restricted_and_read_only_routes_take_only_get() {
    let _test = Test::new();
    let node = Throwaway::ready(config_since("1.36", "tlsCurvePreferences: [4588, 23]"));
    let config = &get_json(&node, "/configz")["kubeletconfig"];
    let has_kind = config["kind"] == "KubeletConfiguration";
    assert_eq!(has_kind, lab::env_value("MINOR_VERSION") >= "1.36");
    check_since("1.36", || {
        let status = |curve| {
            let client = KubeletClient::admin().with(&["--curves", curve]);
            client.call(&node, "GET", "/healthz").status
        };
        assert_eq!(["P-256", "X25519"].map(status), [200, 0]);
    });
    for path in ["/pods", "/runningpods/", "/logs/", "/containerLogs/a/b/c"] {
        for method in ["HEAD", "POST", "DELETE"] {
            // With `--head`, the body is the response's headers.
            let reply = KubeletClient::admin()
                .with(&["--head"])
                .call(&node, method, path);
            let allows_get = reply
                .body
                .to_lowercase()
                .lines()
                .any(|line| line.trim() == "allow: get");
            assert!(
                reply.status == 405 && allows_get,
                "{method} {path}: {reply:?}"
            );
        }
    }
}
