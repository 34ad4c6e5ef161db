//! Certificates and HTTP proxy settings that Go accepts, and a stricter library would reject.

use std::process::Command;

use blackbox::*;

use crate::support::{KubeletClient, get, temp_file_with};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

/// A certificate of X.509 version 1 with its key, as MicroK8s makes them. `authority` is a path without its extension.
fn x509_v1_certificate(subject: &str, authority: &str) -> String {
    let script = r#"openssl req -new -nodes -newkey rsa:2048 -keyout key -subj "$0" |
        openssl x509 -req -days 1 -set_serial 7 -CA "$1.crt" -CAkey "$1.key" >certificate
        openssl x509 -in certificate -noout -text | grep -q 'Version: 1'; cat certificate key"#;
    let directory = tempfile::tempdir().expect("a directory");
    run(
        Command::new("sh")
            .args(["-ec", script, subject, authority])
            .current_dir(&directory),
        b"",
    )
    .ok()
        + "\n"
}

fn pki(name: &str) -> String {
    format!("{}/pki/{name}", lab::env_value("STATE"))
}

#[test]
fn a_node_runs_on_version_1_certificates_and_a_kubeconfig_that_trusts_the_server_itself() {
    let test = Test::new();
    let node = Throwaway::ready("rotateCertificates: false");
    node.write(
        "/root/client.pem",
        x509_v1_certificate(
            &format!("/O=system:nodes/CN=system:node:{}", node.name),
            &pki("ca"),
        ),
    );
    node.write(
        "/root/serving.pem",
        x509_v1_certificate("/CN=old", &pki("ca")),
    );
    node.write(
        "/root/server.crt",
        std::fs::read(pki("apiserver.crt")).expect("the server's certificate"),
    );
    let mut kubeconfig = yaml(&node.sh(&format!("cat {KUBECONFIG}")));
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    *cluster = json!({"server": cluster["server"], "certificate-authority": "/root/server.crt"});
    kubeconfig["users"][0]["user"] =
        json!({"client-certificate": "/root/client.pem", "client-key": "/root/client.pem"});
    node.write(KUBECONFIG, kubeconfig.to_string());
    node.add_kubelet_flags(
        "--tls-cert-file=/root/serving.pem --tls-private-key-file=/root/serving.pem",
    );
    // Nothing listens on that port.
    let variables = format!(
        "HTTPS_PROXY=127.0.0.1:1\nNO_PROXY=corp.example,{},",
        lab::HUB_IP
    );
    node.sh(&format!(
        "echo '{variables}' >>/etc/default/kubelet; systemctl restart kubelet"
    ));
    test.pod("web", node.spec("")).until_ready();
    get(&node, "/healthz");

    let directory = tempfile::tempdir().unwrap();
    let impostor =
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=kubernetes -keyout ca.key -out ca.crt";
    run(
        Command::new("sh")
            .args(["-c", impostor])
            .current_dir(&directory),
        b"",
    )
    .ok();
    for (authority, status) in [
        (pki("ca"), 200),
        (format!("{}/ca", directory.path().display()), 401),
    ] {
        let file = temp_file_with(&x509_v1_certificate("/O=system:masters/CN=old", &authority));
        for version in ["1.2", "1.3"] {
            let client = KubeletClient::anonymous().with(&[
                "--cert",
                &file.path().to_string_lossy(),
                "--tls-max",
                version,
            ]);
            assert_eq!(
                client.call(&node, "GET", "/pods").status,
                status,
                "{authority}, TLS {version}"
            );
        }
    }
}
