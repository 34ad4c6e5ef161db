//! Where the credentials for a pull come from.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use blackbox::lab::{PRIVATE_PASSWORD, PRIVATE_REGISTRY, PRIVATE_USER};
use blackbox::*;

use crate::support::{run_once_pod, until_waiting};

fn private_image(test: &Test, path: &str) -> String {
    let image = format!("{PRIVATE_REGISTRY}/{path}/{}:1", test.namespace);
    lab::push_busybox(&json!({"Cmd": ["true"]}), &image);
    image
}

fn login(password: &str) -> Value {
    json!({"auth": BASE64_STANDARD.encode(format!("{PRIVATE_USER}:{password}"))})
}

#[test]
fn pull_secrets_of_both_formats_work_with_a_private_registry() {
    let test = Test::new();
    let secret = |name: &str, format: &str, content: Value| {
        test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
            "type": format!("kubernetes.io/{format}"), "stringData": {format!(".{format}"): content.to_string()}}));
    };
    secret(
        "new",
        "dockerconfigjson",
        json!({"auths": {PRIVATE_REGISTRY: login(PRIVATE_PASSWORD)}}),
    );
    secret(
        "old",
        "dockercfg",
        json!({format!("http://{PRIVATE_REGISTRY}"): {"username": PRIVATE_USER, "password": PRIVATE_PASSWORD}}),
    );
    secret(
        "wrong",
        "dockerconfigjson",
        json!({"auths": {PRIVATE_REGISTRY: login("wrong")}}),
    );
    secret(
        "elsewhere",
        "dockerconfigjson",
        json!({"auths": {"registry.example": login(PRIVATE_PASSWORD)}}),
    );
    let pod = |name: &str, secrets: &[&str]| {
        let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
        run_once_pod(
            &test,
            name,
            json!({"imagePullSecrets": secrets, "containers": [{"image": private_image(&test, name)}]}),
        )
    };
    let allowed = [
        pod("new", &["new"]),
        pod("old", &["old"]),
        pod("third-try", &["absent", "wrong", "new"]),
    ];
    for refused in [pod("none", &[]), pod("wrong", &["wrong", "elsewhere"])] {
        until_waiting(&refused, "ErrImagePull");
    }
    for pod in &allowed {
        pod.until_phase("Succeeded");
    }
    allowed[2].until_event("FailedToRetrieveImagePullSecret", "absent");
}

#[test]
fn the_nodes_docker_configuration_applies_only_to_matching_images() {
    let test = Test::new();
    let node = Throwaway::boot();
    let auths = json!({"auths": {format!("{PRIVATE_REGISTRY}/named"): login(PRIVATE_PASSWORD)}});
    node.write("/var/lib/kubelet/config.json", auths.to_string());
    node.join("");
    let [named, other] = ["named", "other"].map(|path| {
        run_once_pod(
            &test,
            path,
            node.spec(json!({"containers": [{"image": private_image(&test, path)}]})),
        )
    });
    named.until_phase("Succeeded");
    until_waiting(&other, "ErrImagePull");
}

#[test]
fn a_credential_provider_is_asked_for_its_images_and_its_answer_is_cached() {
    let test = Test::new();
    let node = Throwaway::boot();
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {format!("{PRIVATE_REGISTRY}/cloud"): {"username": PRIVATE_USER, "password": PRIVATE_PASSWORD}}});
    node.write(
        "/opt/providers/cloud",
        format!("#!/bin/sh\necho \"$1 $REGION $(cat)\" >>/run/asked\necho '{answer}'\n"),
    );
    node.sh("chmod +x /opt/providers/cloud");
    let provider = json!({"name": "cloud", "apiVersion": version, "matchImages": [format!("{PRIVATE_REGISTRY}/cloud")],
        "defaultCacheDuration": "1h", "args": ["get-token"], "env": [{"name": "REGION", "value": "north"}]});
    let config = json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    node.write("/etc/providers.json", config.to_string());
    node.add_kubelet_flags(
        "--image-credential-provider-config=/etc/providers.json --image-credential-provider-bin-dir=/opt/providers",
    );
    node.join("");

    let pod = |name: &str, path: &str| {
        run_once_pod(
            &test,
            name,
            node.spec(json!({"containers": [{"image": private_image(&test, path)}]})),
        )
    };
    until_waiting(&pod("unmatched", "other"), "ErrImagePull");
    pod("first", "cloud/first").until_phase("Succeeded");
    pod("second", "cloud/second").until_phase("Succeeded");
    let asked = node.sh("cat /run/asked");
    let request = yaml(
        asked
            .strip_prefix("get-token north ")
            .expect("its argument and variable"),
    );
    assert_eq!(
        (asked.lines().count(), request["kind"].text()),
        (1, "CredentialProviderRequest")
    );
    assert!(
        request["image"]
            .text()
            .starts_with(&format!("{PRIVATE_REGISTRY}/cloud/first/"))
    );
}
