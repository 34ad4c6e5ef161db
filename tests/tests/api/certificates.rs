//! Certificates are renewed and reloaded under a running kubelet.

use std::process::Command;

use blackbox::{
    Node, ObjectExt, Test, Throwaway, api, eventually, lab, run, upstream_kubelet_fails, wait_for,
};

use crate::support::{CertificateSpec, KubeletClient, get, kubelet_pid, temp_file_with};

const CURRENT_CLIENT_CERT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

fn client_certificate(node: &Node, validity: std::ops::Range<i64>) -> String {
    CertificateSpec {
        user: &format!("system:node:{}", node.name),
        group: "system:nodes",
        validity,
    }
    .signed_by_cluster_ca()
}

fn restart_with_certificate(node: &Node, pem: &str) {
    node.sh("systemctl stop kubelet");
    node.write("/var/lib/kubelet/pki/short.pem", pem);
    node.sh(&format!(
        "ln -sf /var/lib/kubelet/pki/short.pem {CURRENT_CLIENT_CERT}; systemctl start --no-block kubelet"
    ));
}

/// The node's serving certificate as openssl prints it. Empty if it serves none.
fn served_certificate(node: &Node) -> String {
    let script = format!(
        "openssl s_client -servername {} -connect {}:10250 | openssl x509 -noout -text",
        node.name,
        node.ip()
    );
    run(Command::new("sh").args(["-c", &script]), b"").stdout
}

#[test]
fn the_client_certificate_is_renewed_before_it_expires_and_replaced_after() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let is_new = || {
        node.sh(&format!("readlink {CURRENT_CLIENT_CERT}"))
            .contains("kubelet-client-2")
    };

    restart_with_certificate(&node, &client_certificate(&node, -900..100));
    get(&node, "/healthz");
    let pid = kubelet_pid(&node);
    eventually("a renewed certificate", is_new);
    eventually("the metrics to show its lifetime", || {
        let metrics = get(&node, "/metrics");
        let left = metrics
            .lines()
            .find_map(|line| line.strip_prefix("kubelet_certificate_manager_client_ttl_seconds "));
        left.is_some_and(|seconds| seconds.parse::<f64>().unwrap() > 86_400.0)
    });
    test.pod("renewed", node.spec("")).until_ready();
    assert_eq!(kubelet_pid(&node), pid);

    restart_with_certificate(&node, &client_certificate(&node, -900..-60));
    eventually("a line that says so", || {
        node.journal("kubelet")
            .lines()
            .any(|line| line.contains("certificate") && line.contains("expired"))
    });
    node.sh(&format!(
        "token=$(grep -oP 'token: \"\\K[^\"]+' /etc/kubernetes/join.yaml)
        sed -e '/client-key/d' -e \"s/client-certificate:.*/token: $token/\" {KUBECONFIG} >/etc/kubernetes/new
        mv /etc/kubernetes/new /etc/kubernetes/bootstrap-kubelet.conf"
    ));
    eventually("a bootstrapped certificate", is_new);
    test.pod("bootstrapped", node.spec("")).until_ready();
}

#[test]
fn the_serving_certificate_is_issued_for_the_nodes_addresses_and_renewed() {
    let test = Test::new();
    let node = Throwaway::ready("serverTLSBootstrap: true");
    let approve = || {
        let request = wait_for("a request", || {
            api::list("CertificateSigningRequest", "", "")
                .into_iter()
                .find(|request| {
                    request["spec"]["signerName"] == "kubernetes.io/kubelet-serving"
                        && request["spec"]["username"] == format!("system:node:{}", node.name)
                        && request["status"]["conditions"].is_null()
                })
        });
        test.kubectl(&["certificate", "approve", request.name()])
            .ok();
    };
    assert_eq!(served_certificate(&node), "");
    approve();
    let address = format!("IP Address:{}", node.ip());
    eventually("a certificate for its address", || {
        served_certificate(&node).contains(&address)
    });
    let authority = format!("{}/pki/ca.crt", lab::env_value("STATE"));
    assert_eq!(
        KubeletClient::admin()
            .with(&["--no-insecure", "--cacert", &authority])
            .call(&node, "GET", "/healthz")
            .status,
        200
    );

    let first = served_certificate(&node);
    node.sh("systemctl stop kubelet");
    node.write(
        "/var/lib/kubelet/pki/short.pem",
        client_certificate(&node, -900..100),
    );
    node.sh("cd /var/lib/kubelet/pki; ln -sf short.pem kubelet-server-current.pem; systemctl start kubelet");
    approve();
    eventually("a renewed certificate", || {
        Some(served_certificate(&node)).is_some_and(|now| now.contains(&address) && now != first)
    });
}

#[test]
fn replaced_tls_files_and_kubeconfig_are_reloaded() {
    let test = Test::new();
    let node = Throwaway::boot();
    let serving = |user| {
        CertificateSpec {
            user,
            group: "lab",
            validity: -60..3600,
        }
        .signed_by_cluster_ca()
    };
    node.write("/etc/serving.pem", serving("first"));
    node.join("{tlsCertFile: /etc/serving.pem, tlsPrivateKeyFile: /etc/serving.pem, rotateCertificates: false}");
    eventually("the given certificate", || {
        served_certificate(&node).contains("first")
    });
    let pid = kubelet_pid(&node);
    node.write("/etc/serving.pem", serving("second"));
    eventually("the replaced certificate", || {
        served_certificate(&node).contains("second")
    });

    let script = "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=system:masters/CN=new -keyout - \
                  -addext basicConstraints=CA:FALSE -config /dev/null";
    let newcomer = run(Command::new("sh").args(["-c", script]), b"").ok();
    let file = temp_file_with(&newcomer);
    let status = || {
        KubeletClient::anonymous()
            .with(&["--cert", &file.path().to_string_lossy()])
            .call(&node, "GET", "/pods")
            .status
    };
    assert_eq!(status(), 401);
    node.write(
        "/etc/kubernetes/pki/ca.crt",
        node.sh("cat /etc/kubernetes/pki/ca.crt") + "\n" + &newcomer,
    );
    eventually("the added authority to be trusted", || status() == 200);

    // The kubelet's log will name this account in its authorization errors, which shows that the new credentials are in
    // use.
    let token = test.kubectl(&["create", "token", "default"]).ok();
    let plugin = format!(
        r#"{{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {{"token": "{token}"}}}}"#
    );
    node.write("/etc/credential.json", plugin);
    let user = "exec: {apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: cat, args: [/etc/credential.json]}";
    node.sh(&format!(
        "sed -i -e '/client-key/d' -e 's#client-certificate:.*#{user}#' {KUBECONFIG}"
    ));
    upstream_kubelet_fails("it reads its kubeconfig once", || {
        let account = format!("system:serviceaccount:{}:default", test.namespace);
        eventually("the plugin's token to be used", || {
            node.journal("kubelet").contains(&account)
        });
    });
    assert_eq!(kubelet_pid(&node), pid);
}
