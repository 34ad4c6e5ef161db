//! Oversized and hostile input from a pod's author must not exhaust the kubelet's memory, forge output or leak secrets.

use blackbox::*;

#[test]
fn huge_and_hostile_input_is_bounded() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "containerLogMaxSize: 200Mi");
    node.sh("systemctl set-property --runtime kubelet MemoryMax=150M");
    let process = || node.sh("systemctl show -P MainPID kubelet");
    let before = process();
    let heap = node.proc_status_field("kubelet", "RssAnon");
    let job = |name, container: Value| {
        test.pod(
            name,
            node.spec(json!({"restartPolicy": "Never", "containers": [container]})),
        )
    };

    let line = job(
        "line",
        json!({"sh": "head -c 100m /dev/zero | tr '\\0' x; exit 1", "terminationMessagePolicy": "FallbackToLogsOnError"}),
    );
    let termination_message = job(
        "last-words",
        json!({"sh": "truncate -s 1G /dev/termination-log; echo end >>/dev/termination-log"}),
    );
    let variables = |value: &str| -> Vec<_> {
        let link = |number: u32| json!({"name": format!("V{number}"), "value": value.replace('N', &(number - 1).to_string())});
        std::iter::once(json!({"name": "V0", "value": "x"}))
            .chain((1..5000).map(link))
            .collect()
    };
    let chain = job(
        "chain",
        json!({"sh": "echo $V4999", "env": variables("$(VN)")}),
    );
    let doubling = job("doubling", json!({"env": variables("$(VN)$(VN)")}));
    let probes = json!({"image": "server", "readinessProbe": {"httpGet": {"port": 8080, "path": "/endless"}, "timeoutSeconds": 20}});
    let endless = job("endless", probes);
    let aliases: String = (1..40)
        .map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}]\n", m = n - 1))
        .collect();
    node.write(
        "/etc/kubernetes/manifests/bomb.yaml",
        format!("a0: &a0 [x]\n{aliases}"),
    );
    node.write("/etc/kubernetes/manifests/deep.yaml", "[".repeat(1_000_000));

    for (pod, phase, limit) in [
        (line, "Failed", 2048),
        (termination_message, "Succeeded", 4096),
    ] {
        let ended = pod.until_phase(phase);
        let length = ended.terminated("main")["message"].text().len();
        assert!(
            (1..=limit).contains(&length),
            "{length} bytes from {}",
            pod.name
        );
    }
    chain.until_phase("Succeeded");
    assert_eq!(chain.logs("main"), "x\n");
    doubling.until("a refusal", |pod| {
        pod.waiting_reason("main") == "CreateContainerConfigError"
    });
    endless.until_ready();
    eventually("both manifests to be refused", || {
        Some(node.journal("kubelet"))
            .is_some_and(|log| log.contains("bomb.yaml") && log.contains("deep.yaml"))
    });
    assert_eq!(process(), before);
    eventually("the memory to be given back", || {
        node.proc_status_field("kubelet", "RssAnon") < heap + 50.0 * 1024.0
    });
}

#[test]
fn text_from_a_pod_cannot_inject_headers_lines_or_escapes() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let probed = |name, probe: Value| {
        let dns = json!({"options": [{"name": "ndots", "value": "1\nnameserver 192.0.2.1"}]});
        test.pod(
            name,
            node.spec(json!({"dnsConfig": dns, "containers": [{"readinessProbe": probe}]})),
        )
    };
    let header = json!({"name": "X-One", "value": "1\r\nX-Two: 2"});
    let splitting = probed(
        "splitting",
        json!({"httpGet": {"port": 80, "httpHeaders": [header]}}),
    );
    let drawing = probed(
        "drawing",
        json!({"exec": {"command": ["sh", "-c", r"printf '\033[2J\nforged'; false"]}, "timeoutSeconds": 20}),
    );
    splitting.until_event("Unhealthy", "invalid header");
    drawing.until_event("Unhealthy", "forged");

    let resolver = test
        .kubectl(&["exec", "drawing", "--", "cat", "/etc/resolv.conf"])
        .ok();
    assert!(
        resolver.contains("192.0.2.1") && !resolver.contains("\nnameserver 192.0.2.1"),
        "{resolver}"
    );
    let explanation = node
        .try_sh(&format!("kubelet explain {}/drawing", test.namespace))
        .stdout;
    for shown in [explanation, node.journal("kubelet")] {
        assert!(
            shown.contains("forged") && !shown.contains('\x1b') && !shown.contains("\nforged"),
            "{shown}"
        );
    }
}

#[test]
fn secrets_reach_no_log_event_or_debug_page() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "logging: {verbosity: 9}");
    test.apply(
        "{apiVersion: v1, kind: Secret, metadata: {name: keys}, stringData: {key: swordfish}}",
    );
    let spec = "{volumes: [{name: v, secret: {secretName: keys}}], containers: [{envFrom: [{secretRef: {name: keys}}],
        volumeMounts: [{name: v, mountPath: /v}], readinessProbe: {exec: {command: ['false']}}}]}";
    let pod = test.pod("keeper", node.spec(spec));
    pod.until_event("Unhealthy", "");
    let token = pod.sh("cat /var/run/secrets/kubernetes.io/serviceaccount/token");
    let page = |path| {
        test.kubectl(&[
            "get",
            "--raw",
            &format!("/api/v1/nodes/{}/proxy/{path}", node.name),
        ])
        .ok()
    };
    let explanation = node
        .run_json(&format!("kubelet explain {}/keeper", test.namespace))
        .1
        .to_string();
    let all = [
        node.journal("kubelet"),
        json!(pod.events()).to_string(),
        explanation,
        page("pods"),
        page("metrics"),
    ];
    for secret in ["swordfish", "c3dvcmRmaXNo", &token] {
        assert!(!all.concat().contains(secret), "{secret} has leaked");
    }
}

/// The proxy's iptables mode sets `route_localnet`. The neighbour rewrites its packets after it has routed them.
#[test]
fn a_neighbour_cannot_reach_what_listens_on_loopback() {
    let node = Throwaway::ready("");
    let neighbour = Throwaway::boot();
    node.switch_proxy(lab::proxy(), "iptables");
    // The route needs a gateway. Otherwise the neighbour would send ARP requests for 127.0.0.1, which any node with
    // `route_localnet` answers.
    neighbour.sh(&format!(
        "ip route add {ip} via {ip}
        nft 'add table ip forge
            add chain ip forge out {{ type filter hook postrouting priority 500; }}
            add chain ip forge in {{ type filter hook prerouting priority -500; }}
            add rule ip forge out ip daddr {ip} ip daddr set 127.0.0.1
            add rule ip forge in iifname eth0 ip saddr 127.0.0.1 ip saddr set {ip}'",
        ip = node.ip()
    ));
    let reaches = || {
        neighbour
            .try_sh(&format!("curl -fsm 3 {}:10248/healthz", node.ip()))
            .success
    };
    assert!(!reaches());
    node.sh("systemctl stop kube-proxy");
    let without_the_guard = "iptables -w -I INPUT -d 127.0.0.1 -j ACCEPT";
    node.sh(without_the_guard);
    eventually("the same packets to get through", reaches);
}
