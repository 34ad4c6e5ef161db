//! `podCertificate` projections. The test is the signer, with the node's `openssl`.

use blackbox::{
    Node, ObjectExt, Pod, Test, Throwaway, Value, api, eventually, holds_for, json, lab, seconds,
    upstream_kubelet_fails, wait_for,
};
use jiff::{SignedDuration, Timestamp};

use crate::support::{pod_directory, trigger_upstream_sync, with_volume};
use crate::trust_bundles::apply_bundle;

const GATES: &str = "featureGates: {PodCertificateRequest: true}";
/// Each `keyType`, and what `openssl` says about such a key.
const KEY_TYPES: [(&str, &str); 6] = [
    ("RSA3072", "(3072 bit"),
    ("RSA4096", "(4096 bit"),
    ("ECDSAP256", "P-256"),
    ("ECDSAP384", "P-384"),
    ("ECDSAP521", "P-521"),
    ("ED25519", "ED25519"),
];

struct Signer<'a> {
    test: &'a Test,
    node: &'a Node,
}

impl<'a> Signer<'a> {
    fn new(test: &'a Test, node: &'a Node) -> Self {
        node.sh("openssl req -x509 -newkey ed25519 -noenc -subj /CN=signer -keyout /root/ca.key -out /root/ca.crt 2>&1");
        Self { test, node }
    }

    fn unanswered(&self, pod: &str) -> Vec<Value> {
        let mut requests = api::list("PodCertificateRequest", &self.test.namespace, "");
        requests.retain(|request| {
            request["spec"]["podName"] == pod && request["status"]["conditions"].is_null()
        });
        requests
    }

    fn next_request(&self, pod: &str) -> Value {
        wait_for(&format!("a request for pod {pod}"), || {
            self.unanswered(pod).pop()
        })
    }

    /// Returns the chain, and the time at which it is to be renewed.
    fn issue(&self, request: &Value) -> (String, Timestamp) {
        let public_key = match request["spec"]["stubPKCS10Request"].as_str() {
            Some(stub) => {
                format!("echo {stub} | base64 -d | openssl req -inform DER -pubkey -noout")
            }
            None => format!(
                "echo {} | base64 -d | openssl pkey -pubin -inform DER",
                request["spec"]["pkixPublicKey"]
            ),
        };
        let now = Timestamp::from_second(Timestamp::now().as_second()).expect("a time");
        let after = |minutes| now + SignedDuration::from_mins(minutes);
        let [start, end] = [now, after(60)].map(|time| time.strftime("%Y%m%d%H%M%SZ").to_string());
        let chain = self.node.sh(&format!(
            "cd /root; {public_key} >public.pem
            openssl x509 -new -subj /CN=pod -force_pubkey public.pem -CA ca.crt -CAkey ca.key -not_before {start} -not_after {end}
            cat ca.crt"
        ));
        let status = json!({"certificateChain": chain, "notBefore": now, "notAfter": after(60), "beginRefreshAt": after(40)});
        self.answer(request, "Issued", status);
        (chain, after(40))
    }

    fn answer(&self, request: &Value, condition: &str, mut status: Value) {
        status["conditions"] = json!([{
            "type": condition, "status": "True", "reason": "Tested", "message": "by the test",
            "lastTransitionTime": "2030-01-01T00:00:00Z",
        }]);
        let name = format!("{}/status", request.name());
        self.test
            .patch("PodCertificateRequest", &name, json!({"status": status}));
    }
}

fn create_pod(test: &Test, node: &Node, name: &str, sources: &[Value]) -> Pod {
    let sources = sources
        .iter()
        .map(|source| json!({"podCertificate": source}));
    let volume = json!({"projected": {"sources": Vec::from_iter(sources)}});
    test.pod(
        name,
        node.spec(with_volume(volume, "securityContext: {runAsUser: 1000}")),
    )
}

fn simple_source() -> Value {
    json!({"signerName": "example.test/pods", "keyType": "ED25519", "keyPath": "key", "certificateChainPath": "chain"})
}

fn until_chain(pod: &Pod, chain: &str) {
    eventually("the new chain", || {
        trigger_upstream_sync(pod);
        pod.sh("cat /v/chain") == chain
    });
}

#[test]
fn each_key_type_gets_its_certificate_and_a_refusal_holds_the_pod() {
    let test = Test::new();
    let node = Throwaway::ready(GATES);
    let signer = Signer::new(&test, &node);
    // The API server of 1.34 refuses the field.
    let annotations =
        (lab::env_value("MINOR_VERSION") != "1.34").then(|| json!({"example.test/role": "web"}));
    let sources = KEY_TYPES.map(|(key_type, _)| {
        let mut source = json!({
            "signerName": format!("example.test/{}", key_type.to_lowercase()), "keyType": key_type, "maxExpirationSeconds": 7200,
            "credentialBundlePath": format!("{key_type}/bundle"),
        });
        if let Some(annotations) = &annotations {
            source["userAnnotations"] = annotations.clone();
        }
        source
    });
    let pod = create_pod(&test, &node, "all", &sources);
    let refused = ["Denied", "Failed"].map(|answer| {
        (
            answer,
            create_pod(&test, &node, &answer.to_lowercase(), &[simple_source()]),
        )
    });

    for _ in KEY_TYPES {
        let request = signer.next_request("all");
        assert_eq!(
            request["metadata"]["ownerReferences"][0]["uid"],
            pod.get().uid()
        );
        assert_eq!(request["spec"]["maxExpirationSeconds"], 7200);
        assert_eq!(
            request["spec"]["unverifiedUserAnnotations"],
            json!(annotations)
        );
        let takes_stub = !["1.34", "1.35"].contains(&lab::env_value("MINOR_VERSION"));
        assert_eq!(request["spec"]["stubPKCS10Request"].is_string(), takes_stub);
        assert_eq!(pod.get().phase(), "Pending");
        signer.issue(&request);
    }
    for (answer, pod) in &refused {
        signer.answer(
            &signer.next_request(&answer.to_lowercase()),
            answer,
            json!({}),
        );
        let has_event = || drop(pod.until_event(answer, "Tested"));
        match lab::env_value("MINOR_VERSION") {
            "1.34" => upstream_kubelet_fails("it has this event only from 1.35", has_event),
            _ => has_event(),
        }
    }

    assert_eq!(pod.sh("stat -Lc %a:%u /v/ED25519/bundle"), "600:1000");
    let log = node.journal("kubelet");
    for (key_type, description) in KEY_TYPES {
        let bundle = pod.sh(&format!("cat /v/{key_type}/bundle"));
        let blocks: Vec<_> = bundle
            .lines()
            .filter_map(|line| line.strip_prefix("-----BEGIN "))
            .collect();
        assert_eq!(
            blocks,
            ["PRIVATE KEY-----", "CERTIFICATE-----", "CERTIFICATE-----"]
        );
        node.write("/root/bundle", &bundle);
        let key = node.sh("openssl pkey -in /root/bundle -check -text_pub -noout");
        assert!(key.contains(description), "{key}");
        assert_eq!(
            node.sh("openssl pkey -in /root/bundle -pubout"),
            node.sh("openssl x509 -in /root/bundle -pubkey -noout")
        );
        assert!(!log.contains(bundle.lines().nth(1).expect("a line of the key")));
    }
    for (answer, pod) in &refused {
        pod.until_event("FailedMount", "by the test");
        assert_eq!(pod.get().phase(), "Pending");
        assert_eq!(signer.unanswered(&answer.to_lowercase()), [Value::Null; 0]);
    }
}

#[test]
fn a_certificate_and_a_trust_bundle_of_one_volume_are_enough_for_mutual_tls() {
    let test = Test::new();
    let node = Throwaway::ready(
        "featureGates: {PodCertificateRequest: true, ClusterTrustBundle: true, ClusterTrustBundleProjection: true}",
    );
    let signer = Signer::new(&test, &node);
    let name = format!("example.test/{}", test.namespace);
    apply_bundle(&test, &name, "ca", "live", &node.sh("cat /root/ca.crt"));
    let sources = json!([
        {"podCertificate": {"signerName": name, "keyType": "ECDSAP256", "credentialBundlePath": "bundle"}},
        {"clusterTrustBundle": {"signerName": name, "labelSelector": {}, "path": "ca"}},
    ]);
    let [server, client] = ["server", "client"].map(|name| {
        let volume = json!({"projected": {"sources": sources}});
        let pod = test.pod(name, node.spec(with_volume(volume, "")));
        let request = signer.next_request(name);
        assert_eq!(request["spec"]["maxExpirationSeconds"], 24 * 60 * 60);
        signer.issue(&request);
        pod.until_ready();
        format!("{}/volumes/kubernetes.io~projected/v", pod_directory(&pod))
    });
    node.sh(&format!(
        "systemd-run openssl s_server -www -accept 127.0.0.1:8443 -Verify 1 -verify_return_error -cert {server}/bundle -CAfile {server}/ca"
    ));
    let connect = format!(
        "echo 'GET /' | openssl s_client -quiet -connect 127.0.0.1:8443 -verify_return_error -cert {client}/bundle -CAfile {client}/ca | grep 'Subject: CN *= *pod'"
    );
    eventually("the server to name the client", || {
        node.try_sh(&connect).success
    });
}

/// The API server allows no renewal within five minutes, so this moves the times in our kubelet's record instead.
fn move_times(node: &Node, pod: &Pod, times: impl FnOnce(&mut Value)) {
    let path = format!(
        "{}/plugins/kubernetes.io~projected/v/certificate-0.json",
        pod_directory(pod)
    );
    node.sh("systemctl stop kubelet");
    let mut record = serde_json::from_str(&node.sh(&format!("cat {path}"))).expect("JSON");
    times(&mut record);
    node.write(&path, record.to_string());
    node.sh("systemctl start kubelet");
}

#[test]
fn a_certificate_outlasts_a_restart_and_is_renewed_when_it_is_due() {
    let test = Test::new();
    let node = Throwaway::ready(GATES);
    let signer = Signer::new(&test, &node);
    let pod = create_pod(&test, &node, "a", &[simple_source()]);
    let (first, _) = signer.issue(&signer.next_request("a"));
    until_chain(&pod, &first);
    let first_key = pod.sh("cat /v/key");

    node.sh("systemctl restart kubelet");
    upstream_kubelet_fails("it forgets its certificates, and asks for new ones", || {
        // This pod's request shows that the new kubelet has got as far as asking.
        create_pod(&test, &node, "later", &[simple_source()]);
        signer.next_request("later");
        holds_for(seconds(2), "no new request", || {
            signer.unanswered("a").is_empty()
        });
    });
    assert_eq!(pod.sh("cat /v/chain"), first);

    // After a switch neither kubelet knows when to renew, so it does so at once.
    node.switch_kubelet(lab::Daemon::Upstream);
    eventually("upstream's certificate", || {
        signer
            .unanswered("a")
            .iter()
            .for_each(|request| drop(signer.issue(request)));
        // It syncs a pod's volumes only once a minute, or when the pod changes.
        pod.patch(&json!({"metadata": {"annotations": {"at": Timestamp::now()}}}).to_string());
        pod.sh("cat /v/chain") != first
    });
    let upstreams = pod.sh("cat /v/chain");
    node.switch_kubelet(lab::Daemon::Ours);
    // A request that is deleted is made again.
    let deleted = signer.next_request("a");
    test.delete("PodCertificateRequest", deleted.name());
    let request = signer.next_request("a");
    assert_eq!(pod.sh("cat /v/chain"), upstreams);
    let (second, renew_at) = signer.issue(&request);
    until_chain(&pod, &second);
    assert_ne!(pod.sh("cat /v/key"), first_key);

    let due = Timestamp::now() + SignedDuration::from_secs(5);
    move_times(&node, &pod, |record| {
        assert_eq!(record["beginRefreshAt"].time(), renew_at);
        record["beginRefreshAt"] = json!(due);
    });
    let request = signer.next_request("a");
    assert!(request["metadata"]["creationTimestamp"].time().as_second() >= due.as_second());
    let (third, _) = signer.issue(&request);
    until_chain(&pod, &third);

    move_times(&node, &pod, |record| {
        record["beginRefreshAt"] = json!(Timestamp::now() - SignedDuration::from_mins(20));
        record["notAfter"] = json!(Timestamp::now() + SignedDuration::from_secs(3));
    });
    signer.answer(&signer.next_request("a"), "Denied", json!({}));
    for reason in [
        "Denied",
        "CertificateOverdueForRefresh",
        "CertificateExpired",
    ] {
        pod.until_event(reason, "");
    }
    assert_eq!(pod.sh("cat /v/chain"), third);
    assert_eq!(pod.get().restarts("main"), 0);
}
