//! `clusterTrustBundle` projections.

use blackbox::{
    ObjectExt, Pod, Test, Throwaway, Value, eventually, json, lab, metric_sum,
    upstream_kubelet_fails,
};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

use crate::support::{trigger_upstream_sync, with_volume};

fn new_authority() -> String {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().expect("a key");
    params.self_signed(&key).expect("a certificate").pem()
}

/// The name of a signer's bundle starts with the signer's.
pub(crate) fn apply_bundle(
    test: &Test,
    signer: &str,
    suffix: &str,
    state: &str,
    pem: &str,
) -> String {
    let name = format!("{}:{suffix}", signer.replace('/', ":"));
    apply_named(test, &name, signer, state, pem);
    name
}

fn apply_named(test: &Test, name: &str, signer: &str, state: &str, pem: &str) {
    let version = match lab::env_value("MINOR_VERSION") {
        "1.34" | "1.35" | "1.36" => "v1beta1",
        _ => "v1",
    };
    test.apply(json!({
        "apiVersion": format!("certificates.k8s.io/{version}"), "kind": "ClusterTrustBundle",
        "metadata": {"name": name, "labels": {"state": state}},
        "spec": {"signerName": signer, "trustBundle": pem},
    }));
}

fn projected(sources: Value) -> Value {
    let sources = sources
        .items()
        .iter()
        .map(|source| json!({"clusterTrustBundle": source}));
    json!({"projected": {"sources": Vec::from_iter(sources)}})
}

/// Waits until the file has these certificates, in any order, and nothing else.
fn until_holds(pod: &Pod, path: &str, certificates: &[&String]) {
    let mut expected: Vec<_> = certificates.iter().map(|pem| pem.trim()).collect();
    expected.sort();
    eventually(
        &format!("{path} to hold {} certificates", expected.len()),
        || {
            trigger_upstream_sync(pod);
            let text = pod.sh(&format!("cat /v/{path}"));
            let mut blocks: Vec<_> = text
                .split_inclusive("-----END CERTIFICATE-----")
                .map(str::trim)
                .collect();
            blocks.sort();
            blocks == expected
        },
    );
}

#[test]
fn bundles_are_selected_merged_and_followed_while_a_pod_needs_them() {
    let test = Test::new();
    let node = Throwaway::ready(
        "featureGates: {ClusterTrustBundle: true, ClusterTrustBundleProjection: true}",
    );
    let [a, b, c, d] = [(); 4].map(|()| new_authority());
    let signer = format!("example.test/{}", test.namespace);
    let first = apply_bundle(
        &test,
        &signer,
        "first",
        "live",
        &format!("A comment\n{a}{b}"),
    );
    let second = apply_bundle(&test, &signer, "second", "live", &format!("{b}{c}"));
    apply_bundle(&test, &signer, "third", "retired", &d);
    let other_signer = format!("{signer}-other");
    apply_bundle(&test, &other_signer, "first", "live", &d);

    let live =
        json!({"matchExpressions": [{"key": "state", "operator": "In", "values": ["live"]}]});
    let sources = json!([
        {"path": "named", "name": first},
        {"path": "live", "signerName": signer, "labelSelector": live},
        {"path": "all", "signerName": signer, "labelSelector": {}},
        // Upstream's cache would confuse this with the empty selector above, if they had one signer.
        {"path": "unselected", "signerName": other_signer, "optional": true},
        {"path": "missing", "name": "missing", "optional": true},
    ]);
    let pod = test.pod(
        "a",
        node.spec(with_volume(
            projected(sources),
            "securityContext: {runAsUser: 1000}",
        )),
    );
    let late = json!([{"path": "late", "signerName": signer, "labelSelector": {"matchLabels": {"state": "late"}}}]);
    let waiting = test.pod("waiting", node.spec(with_volume(projected(late), "")));

    until_holds(&pod, "named", &[&a, &b]);
    until_holds(&pod, "live", &[&a, &b, &c]);
    until_holds(&pod, "all", &[&a, &b, &c, &d]);
    until_holds(&pod, "unselected", &[]);
    until_holds(&pod, "missing", &[]);
    assert_eq!(pod.sh("stat -Lc %a:%u /v/named"), "600:1000");
    waiting.until_event("FailedMount", "matched zero ClusterTrustBundles");
    assert_eq!(waiting.get().phase(), "Pending");

    apply_bundle(&test, &signer, "fourth", "late", &a);
    apply_bundle(&test, &signer, "first", "live", &a);
    test.delete("ClusterTrustBundle", &second);
    until_holds(&waiting, "late", &[&a]);
    until_holds(&pod, "live", &[&a]);
    upstream_kubelet_fails(
        "it caches a signer's bundle by name for five minutes",
        || {
            until_holds(&pod, "named", &[&a]);
        },
    );

    if lab::kubelet() == lab::Daemon::Ours {
        let watches = || {
            metric_sum(
                &node.metrics(),
                r#"daemon_tasks{task="trust-bundle-watch"}"#,
            )
        };
        assert_eq!(watches(), 1.0);
        pod.delete();
        waiting.delete();
        eventually("the watch to end with its last pod", || watches() == 0.0);
    }
}

#[test]
fn many_bundles_with_no_signer_are_open_to_all_users_and_a_missing_one_holds_the_pod() {
    let test = Test::new();
    let node = Throwaway::ready(
        "featureGates: {ClusterTrustBundle: true, ClusterTrustBundleProjection: true}",
    );
    let bundles: Vec<_> = (0..150)
        .map(|number| (format!("{}-{number}", test.namespace), new_authority()))
        .collect();
    for (name, pem) in &bundles {
        apply_named(&test, name, "", "live", pem);
    }
    let mut sources: Vec<_> = bundles
        .iter()
        .map(|(name, _)| json!({"path": name, "name": name}))
        .collect();
    sources.push(json!({"path": "none", "signerName": "example.test/none", "labelSelector": {"matchLabels": {"a": "b"}}, "optional": true}));
    let pod = test.pod(
        "many",
        node.spec(with_volume(projected(sources.into()), "")),
    );
    let missing = projected(json!([{"path": "missing", "name": "missing"}]));
    let waiting = test.pod("waiting", node.spec(with_volume(missing, "")));

    pod.until_ready();
    let (names, pems): (Vec<_>, String) = bundles.into_iter().unzip();
    assert_eq!(
        pod.sh(&format!("cd /v; cat none {}", names.join(" "))),
        pems.trim()
    );
    assert_eq!(pod.sh("stat -Lc %a /v/* | uniq"), "644");
    waiting.until_event("FailedMount", "missing");
    waiting.until("the reason that it is not ready", |pod| {
        let ready = pod.condition("Ready");
        ready["reason"] == "ContainersNotReady"
            && ready["message"] == "containers with unready status: [main]"
    });
}
