//! The kubelet's `explain` and `pods` commands, which say why a pod is not running.

use blackbox::*;

use crate::{until_explained, until_warned};

/// Name, spec, and what the explanation must say.
const BROKEN_PODS: [(&str, &str, &[&str]); 12] = [
    (
        "image",
        "containers: [{image: 'absent:1'}]",
        &["absent:1", "not found"],
    ),
    (
        "secret",
        "volumes: [{name: v, secret: {secretName: keys}}]\ncontainers: [{volumeMounts: [{name: v, mountPath: /v}]}]",
        &["keys", "not found"],
    ),
    (
        "key",
        "containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: kube-root-ca.crt, key: colour}}}]}]",
        &["colour"],
    ),
    (
        "crash",
        "containers: [{sh: exit 3}]",
        &["exited with code 3", "the next try is in"],
    ),
    (
        "command",
        "containers: [{command: [/absent]}]",
        &["/absent", "such file or directory"],
    ),
    ("memory", eviction::OOM_POD_SPEC, &["memory limit"]),
    (
        "unready",
        "containers: [{readinessProbe: {exec: {command: [sh, -c, 'echo no database; false']}, timeoutSeconds: 20}}]",
        &["Readiness", "no database"],
    ),
    (
        "unhealthy",
        "containers: [{livenessProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 1}}]",
        &["Liveness probe failed"],
    ),
    (
        "init",
        "initContainers: [{name: migrate}]",
        &["migrate", "has not finished"],
    ),
    (
        "root",
        "securityContext: {runAsNonRoot: true}",
        &["runAsNonRoot"],
    ),
    (
        "large",
        "containers: [{resources: {requests: {cpu: '999'}}}]",
        &["cpu", "999000"],
    ),
    (
        "gated",
        "readinessGates: [{conditionType: example.com/balancer}]",
        &["example.com/balancer"],
    ),
];

#[test]
fn each_broken_pod_is_explained_even_with_no_api_server() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let explain = |name: &str| format!("kubelet explain {}/{name}", test.namespace);
    for (name, spec, _) in BROKEN_PODS {
        test.pod(name, node.spec(spec));
    }
    test.pod("well", node.spec("")).until_ready();
    for (name, _, words) in BROKEN_PODS {
        until_explained(&node, &explain(name), words);
    }

    // The log names the pod of each failure, and the volume if there is one.
    for (name, inner_span, message) in [
        ("image", "", "Failed to pull image"),
        (
            "secret",
            r#":volume{volume="v"}"#,
            r#"failed for volume \"v\""#,
        ),
    ] {
        let pod = format!(r#"pod="{}/{name}""#, test.namespace);
        let object = test.get("Pod", name);
        let spans = format!(r#"pod{{{pod} uid="{}"}}{inner_span}"#, object.uid());
        until_warned(&node, "kubelet", &spans, &[&pod, message]);
    }

    node.sh("iptables -w -I OUTPUT -p tcp --dport 6443 -j REJECT");
    let (code, well) = node.run_json(&explain("well"));
    let steps: Vec<_> = well["timeline"]
        .items()
        .iter()
        .map(|entry| entry["step"].text())
        .collect();
    assert!(
        code == 0 && steps.contains(&"Started") && steps.contains(&"Ready"),
        "{well}"
    );
    let listed = until_explained(&node, "kubelet pods", &["of 13 pods"]);
    assert!(
        listed["pods"]
            .items()
            .iter()
            .any(|pod| pod["cause"].text().contains("keys") && !pod["for"].text().is_empty())
    );
    assert_eq!(node.run_json(&explain("absent")).0, 2);
    let piped = node.try_sh("kubelet pods").stdout;
    assert!(piped.contains("keys") && !piped.contains('\x1b'), "{piped}");
    let on_terminal = node.try_sh("env -u NO_COLOR TERM=xterm script -qc 'kubelet pods' /dev/null");
    assert!(on_terminal.stdout.contains("\x1b[31m"), "{on_terminal:?}");
    assert!(
        node.try_sh("setpriv --reuid=1 kubelet pods")
            .stderr
            .contains("takes root")
    );

    assert!(!node.journal("kubelet").contains("DEBUG"));
    assert_eq!(node.run_json("kubelet log-level 4").0, 0);
    eventually("a debug line", || node.journal("kubelet").contains("DEBUG"));
}

#[test]
fn a_long_pull_shows_its_progress() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    test.pod("warm", node.spec("")).until_ready();
    node.sh(
        "nft 'add table ip stall; add chain ip stall in { type filter hook input priority 0; }
        add rule ip stall in tcp sport 5000 quota over 3 mbytes drop'",
    );
    let pod = test.pod("large", node.spec("containers: [{image: server}]"));
    pod.until_event("PullProgress", " MiB of the layers");
    until_explained(
        &node,
        &format!("kubelet explain {}/large", test.namespace),
        &[TEST_SERVER_IMAGE, " MiB of the layers"],
    );
}
