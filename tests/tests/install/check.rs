//! `kubelet-rs check` names what blocks an installation.

use blackbox::*;

use crate::{refusal, upstream_node};

fn blocking_findings(node: &Node) -> String {
    let (code, report) = node.run_json("kubelet-rs check");
    let blocking = report["findings"]
        .items()
        .iter()
        .filter(|finding| finding["outcome"] == "blocks");
    let blocking_findings: String = blocking
        .map(|finding| format!("{}: {}\n", finding["subject"], finding["detail"]))
        .collect();
    assert_eq!(code, u8::from(!blocking_findings.is_empty()), "{report}");
    blocking_findings
}

#[test]
fn the_check_names_each_obstacle_and_the_installer_then_changes_nothing() {
    let test = Test::new();
    let node = upstream_node();
    test.pod("plain", node.spec("")).until_ready();
    let state = || {
        node.sh("systemctl show -P MainPID kubelet; find /etc/systemd /usr/local /var/lib/kubelet | sort")
    };
    let before = state();
    assert_eq!(blocking_findings(&node), "");
    assert_eq!(state(), before);

    test.pod(
        "old",
        node.spec(storage::with_volume("flexVolume: {driver: a/b}", "")),
    );
    node.sh("sed -i '/^runOnce/d; $a runOnce: true' /var/lib/kubelet/config.yaml");
    node.write("/etc/kubernetes/manifests/broken.yaml", "kind: [");
    let found = blocking_findings(&node);
    for word in ["flexVolume", "runOnce", "broken.yaml"] {
        assert!(found.contains(word), "{word} in {found}");
    }
    assert!(
        node.try_sh("kubelet-rs install")
            .stderr
            .contains("nothing was changed")
    );
    assert_eq!(
        node.sh("find /etc/systemd /usr/local/lib -name '*kubelet-rs*'"),
        ""
    );
}

#[test]
fn all_that_stops_the_daemon_stops_the_check() {
    let node = upstream_node();
    let provider = |fields: &str| {
        let provider =
            format!("{{name: sh, matchImages: [a.test], defaultCacheDuration: 1m, {fields}}}");
        format!(
            "{{apiVersion: kubelet.config.k8s.io/v1, kind: CredentialProviderConfig, providers: [{provider}]}}"
        )
    };
    let attributes =
        "{serviceAccountTokenAudience: a, cacheType: Token, requireServiceAccount: true}";
    node.write(
        "/etc/old.yaml",
        provider(&format!(
            "apiVersion: credentialprovider.kubelet.k8s.io/v1beta1, tokenAttributes: {attributes}"
        )),
    );
    let cases = [
        (
            "--image-credential-provider-config=/etc/old.yaml --image-credential-provider-bin-dir=/bin",
            "tokenAttributes",
        ),
        (
            "--tls-cert-file=/etc/hosts --tls-private-key-file=/etc/hosts",
            "/etc/hosts",
        ),
        ("--client-ca-file=/etc/absent.crt", "/etc/absent.crt"),
        (
            "--tls-cipher-suites=TLS_RSA_WITH_RC4_128_SHA",
            "tlsCipherSuites",
        ),
        ("--address=192.0.2.1", "192.0.2.1"),
        ("--healthz-bind-address=192.0.2.2", "192.0.2.2"),
        ("--reserved-cpus=9999", "reservedSystemCPUs"),
        ("--cpu-manager-policy=static", "needs reservedSystemCPUs"),
        ("--lock-file=/absent/lock", "/absent"),
        (
            "--enforce-node-allocatable=pods,kube-reserved --kube-reserved=cpu=1m --kube-reserved-cgroup=/a.service",
            "a.service",
        ),
    ];
    node.sh("systemctl stop kubelet");
    let usual = "--config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf";
    node.sh(&format!("kubelet-rs check -- {usual}"));
    for (flags, cause) in cases {
        let check = node.try_sh(&format!("kubelet-rs check -- {usual} {flags}"));
        assert!(!check.success && check.stdout.contains(cause), "{check:?}");
        let start = refusal(&node, &format!("timeout 60 kubelet-rs {usual} {flags}"));
        assert!(start.contains(cause), "{start}");
    }
}

#[test]
fn a_layout_that_we_do_not_know_is_refused() {
    let node = upstream_node();
    let assert_refused = |cause: &str| {
        let message = refusal(&node, "kubelet-rs install");
        assert!(message.contains(cause), "{message}");
        assert_eq!(crate::installed_files(&node), "");
    };
    node.write("/opt/kubelet", "#!/bin/sh\nexec /usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf\n");
    node.write(
        "/etc/systemd/system/kubelet.service.d/wrapper.conf",
        "[Service]\nExecStart=\nExecStart=/opt/kubelet\n",
    );
    node.sh("chmod +x /opt/kubelet; systemctl daemon-reload; systemctl restart kubelet");
    assert_refused("runs the script /opt/kubelet");

    node.sh("systemctl stop kubelet; rm -r /{etc,usr/lib}/systemd/system/kubelet.service*; systemctl daemon-reload
        systemd-run --unit=agent --slice=kubelet.slice /opt/kubelet");
    eventually("the kubelet", || {
        node.try_sh("pgrep -f '^/usr/bin/kubelet '").success
    });
    assert_refused("Only kubelet.service and k3s's units can be switched");
    assert!(blocking_findings(&node).contains("layout"));

    node.sh("systemctl stop agent");
    node.write(
        "/etc/systemd/system/rke2-agent.service",
        "[Service]\nExecStart=/usr/local/bin/rke2 agent\n",
    );
    assert_refused("rke2-agent.service");
}
