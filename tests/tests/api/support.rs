//! Calling a kubelet directly.

use std::process::Command;
use std::time::{Duration, SystemTime};

pub use blackbox::BackgroundProcess;
use blackbox::{Daemon, Node, Test, Value, json, lab, run, upstream_kubelet_fails, wait_for};
use rcgen::{CertificateParams, DistinguishedName, DnType, DnValue, Issuer, KeyPair};
use tempfile::NamedTempFile;

/// Calls a kubelet with curl. It holds curl's arguments for the credentials.
#[derive(Clone, Default)]
pub struct KubeletClient(Vec<String>);

#[derive(Debug)]
pub struct Reply {
    /// Zero if there was no answer.
    pub status: u16,
    pub body: String,
}

impl KubeletClient {
    pub fn anonymous() -> Self {
        Self::default()
    }

    /// Uses the API server's kubelet client certificate.
    pub fn admin() -> Self {
        let file = |extension| {
            format!(
                "{}/pki/apiserver-kubelet-client.{extension}",
                lab::env_value("STATE")
            )
        };
        Self::anonymous().with(&["--cert", &file("crt"), "--key", &file("key")])
    }

    pub fn with_token(token: &str) -> Self {
        Self::anonymous().with(&["--oauth2-bearer", token])
    }

    pub fn with(&self, arguments: &[&str]) -> Self {
        Self(
            self.0
                .iter()
                .cloned()
                .chain(arguments.iter().map(ToString::to_string))
                .collect(),
        )
    }

    pub fn call(&self, node: &Node, method: &str, path: &str) -> Reply {
        self.fetch(method, &format!("https://{}:10250{path}", node.ip()))
    }

    pub fn fetch(&self, method: &str, url: &str) -> Reply {
        lab::enter_network();
        let mut curl = Command::new("curl");
        curl.args([
            "-sk",
            "--noproxy",
            "*",
            "--path-as-is",
            "-m",
            "60",
            "-w",
            "\n%{http_code}",
            "-X",
            method,
            url,
        ]);
        let output = run(curl.args(&self.0), b"").stdout;
        let (body, status) = output.rsplit_once('\n').expect("curl's status line");
        Reply {
            status: status.parse().expect("a status"),
            body: body.to_owned(),
        }
    }
}

/// The body of a successful reply to the administrator.
#[track_caller]
pub fn get(node: &Node, path: &str) -> String {
    let answered =
        || Some(KubeletClient::admin().call(node, "GET", path)).filter(|reply| reply.status != 0);
    let reply = wait_for("the kubelet to listen", answered);
    assert_eq!(reply.status, 200, "{path}: {}", reply.body);
    reply.body
}

#[track_caller]
pub fn get_json(node: &Node, path: &str) -> Value {
    serde_json::from_str(&get(node, path)).expect("JSON")
}

/// The token of a new service account that may do `verb` to one subresource of nodes.
pub fn token_for(test: &Test, verb: &str, subresource: &str) -> String {
    let name = format!("{}-{verb}-{subresource}", test.namespace);
    let rbac = "rbac.authorization.k8s.io";
    let metadata = json!({"name": name});
    let rules = json!([{"apiGroups": [""], "resources": [format!("nodes/{subresource}")], "verbs": [verb]}]);
    test.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    test.apply(
        json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": metadata, "rules": rules}),
    );
    test.apply(json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": test.namespace}],
    }));
    // Wait for the binding to take effect, since the kubelet would cache an earlier denial.
    let account = format!("--as=system:serviceaccount:{}:{name}", test.namespace);
    let question = [
        "auth",
        "can-i",
        verb,
        "nodes",
        "--subresource",
        subresource,
        &account,
    ];
    blackbox::eventually("the role to take effect", || {
        test.kubectl(&question).success
    });
    test.kubectl(&["create", "token", &name]).ok()
}

/// Describes a certificate to sign. `validity` is in seconds from now.
pub struct CertificateSpec<'a> {
    pub user: &'a str,
    pub group: &'a str,
    pub validity: std::ops::Range<i64>,
}

impl CertificateSpec<'_> {
    /// The certificate and its key, signed by the cluster's authority.
    pub fn signed_by_cluster_ca(&self) -> String {
        let file = format!("{}/pki/ca.key", lab::env_value("STATE"));
        let key = run(Command::new("openssl").args(["pkey", "-in", &file]), b"").ok();
        self.signed_with(KeyPair::from_pem(&key).expect("the authority's key"))
    }

    /// The same, signed by another authority of the same name.
    pub fn signed_by_other_ca(&self) -> String {
        self.signed_with(KeyPair::generate().expect("a key"))
    }

    fn signed_with(&self, authority_key: KeyPair) -> String {
        let mut authority = CertificateParams::default();
        let name = DnValue::PrintableString("kubernetes".try_into().expect("a printable name"));
        authority.distinguished_name.push(DnType::CommonName, name);
        let now = SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs();
        let time = |offset| {
            rcgen::date_time_ymd(1970, 1, 1)
                + Duration::from_secs(now.saturating_add_signed(offset))
        };
        let mut subject = CertificateParams::default();
        subject.not_before = time(self.validity.start);
        subject.not_after = time(self.validity.end);
        subject.distinguished_name = DistinguishedName::new();
        subject
            .distinguished_name
            .push(DnType::OrganizationName, self.group);
        subject
            .distinguished_name
            .push(DnType::CommonName, self.user);
        let key = KeyPair::generate().expect("a key");
        subject
            .signed_by(&key, &Issuer::new(authority, authority_key))
            .expect("a certificate")
            .pem()
            + &key.serialize_pem()
    }
}

pub fn temp_file_with(content: &str) -> NamedTempFile {
    let file = NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, content).expect("room for it");
    file
}

pub fn kubelet_pid(node: &Node) -> String {
    node.sh("systemctl show --value --property MainPID kubelet")
}

/// Whether the lab's kubelet has what upstream's gained in this release, such as `1.36`. Ours has it in every release.
fn has_features_of(release: &str) -> bool {
    lab::kubelet() == Daemon::Ours || lab::env_value("MINOR_VERSION") >= release
}

/// The configuration of a feature that came with this release, or none for a kubelet that it would stop.
pub fn config_since<'a>(release: &str, config: &'a str) -> &'a str {
    if has_features_of(release) { config } else { "" }
}

/// Runs the check of a feature that came with this release. On an older upstream kubelet it must fail.
#[track_caller]
pub fn check_since(release: &str, check: impl FnOnce()) {
    if has_features_of(release) {
        check();
    } else {
        upstream_kubelet_fails(&format!("it came with {release}"), check);
    }
}
