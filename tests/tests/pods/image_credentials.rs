//! Where the credentials for a pull come from, and who may use an image that is present.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use blackbox::lab::{PRIVATE_PASSWORD, PRIVATE_REGISTRY, PRIVATE_USER};
use blackbox::*;

use crate::support::{run_once_pod, until_waiting};

const VERIFYING: &str = "featureGates: {KubeletEnsureSecretPulledImages: true}";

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

/// Also across a switch to the other kubelet and back, since both keep the same records.
#[test]
fn a_private_image_that_is_present_serves_only_pods_with_its_credentials() {
    let test = Test::new();
    let node = Throwaway::ready(VERIFYING);
    let secret = |name: &str, password: &str| {
        let mut login = login(password);
        // Go escapes these in the JSON that it hashes.
        login["email"] = "<a&b@example.com>".into();
        let content = json!({"auths": {PRIVATE_REGISTRY: login}}).to_string();
        test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
            "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": content}}));
    };
    let pod = |name: &str, image: &str, policy: &str, secret: Option<&str>| {
        let secrets = Vec::from_iter(secret.map(|name| json!({"name": name})));
        let container = json!({"image": image, "imagePullPolicy": policy});
        run_once_pod(
            &test,
            name,
            node.spec(json!({"imagePullSecrets": secrets, "containers": [container]})),
        )
    };
    let image = private_image(&test, "app");
    secret("original", PRIVATE_PASSWORD);
    secret("wrong", "wrong");
    pod("owner", &image, "IfNotPresent", Some("original")).until_phase("Succeeded");

    let digest = test.pod_named("owner").get().container("main")["imageID"].clone();
    let strangers = [
        (pod("none", &image, "IfNotPresent", None), "ErrImagePull"),
        (
            pod("wrong", &image, "IfNotPresent", Some("wrong")),
            "ErrImagePull",
        ),
        (
            pod("digest", digest.text(), "Never", None),
            "ErrImageNeverPull",
        ),
    ];
    for (stranger, reason) in &strangers {
        until_waiting(stranger, reason);
    }
    for (round, kubelet) in [lab::kubelet().other(), lab::kubelet()]
        .into_iter()
        .enumerate()
    {
        node.switch_kubelet(kubelet);
        let copy = format!("copy-{round}");
        secret(&copy, PRIVATE_PASSWORD);
        let allowed = pod(&copy, &image, "Never", Some(&copy));
        let refused = pod(&format!("never-{round}"), &image, "Never", None);
        allowed.until_phase("Succeeded");
        allowed.until_event("Pulled", "can be accessed by the pod");
        until_waiting(&refused, "ErrImageNeverPull");
    }
    secret("copy-1", "rotated");
    pod("rotated", &image, "Never", Some("copy-1")).until_phase("Succeeded");

    // Without its record the image is preloaded. The record of an image that is gone is pruned.
    let records = "/var/lib/kubelet/image_manager/pulled";
    let gone = json!({"kind": "ImagePulledRecord", "apiVersion": "kubelet.config.k8s.io/v1alpha1",
        "lastUpdatedTime": "2020-01-01T00:00:00Z", "imageRef": "gone"});
    let path = node.sh(&format!("systemctl stop kubelet; rm {records}/*; echo {records}/sha256-$(printf gone | sha256sum | cut -c-64)"));
    node.write(&path, gone.to_string());
    node.sh("systemctl start kubelet");
    test.pod_named("never-1").until_phase("Succeeded");
    upstream_kubelet_fails(
        "after a restart it waits five minutes before it first collects images",
        || {
            eventually("the record to be pruned", || !node.exists(&path));
        },
    );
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

/// A node with one credential provider, whose program is `script`.
fn node_with_provider(provider: Value, script: &str) -> Throwaway {
    node_with_provider_and_config(provider, script, "")
}

fn node_with_provider_and_config(provider: Value, script: &str, kubelet: &str) -> Throwaway {
    let node = Throwaway::boot();
    let program = format!("/opt/providers/{}", provider["name"].text());
    node.write(&program, script);
    node.sh(&format!("chmod +x {program}"));
    let config = json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    node.write("/etc/providers.json", config.to_string());
    node.add_kubelet_flags(
        "--image-credential-provider-config=/etc/providers.json --image-credential-provider-bin-dir=/opt/providers",
    );
    node.join(kubelet);
    node
}

#[test]
fn a_credential_provider_is_asked_for_its_images_and_its_answer_is_cached() {
    let test = Test::new();
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let answer = json!({"apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {format!("{PRIVATE_REGISTRY}/cloud"): {"username": PRIVATE_USER, "password": PRIVATE_PASSWORD}}});
    let script = format!("#!/bin/sh\necho \"$1 $REGION $(cat)\" >>/run/asked\necho '{answer}'\n");
    let provider = json!({"name": "cloud", "apiVersion": version, "matchImages": [format!("{PRIVATE_REGISTRY}/cloud")],
        "defaultCacheDuration": "1h", "args": ["get-token"], "env": [{"name": "REGION", "value": "north"}]});
    let node = node_with_provider(provider, &script);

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

/// An audience that nodes may request tokens for.
fn allowed_audience(test: &Test) -> &str {
    test.apply("{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: audience},
        rules: [{apiGroups: [''], resources: [$NAMESPACE], verbs: [request-serviceaccounts-token-audience]}]}");
    test.apply("{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: audience},
        roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: audience}, subjects: [{kind: Group, name: 'system:nodes'}]}");
    &test.namespace
}

/// Logs each request, and gives the registry's password only to a request that has the annotation's value `yes`.
const TOKEN_PLUGIN: &str = r#"#!/bin/sh
request=$(cat); echo "$request" >>/run/asked
case $request in *'"yes"'*) password=secret ;; *) password=wrong ;; esac
echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Global",
  "auth": {"172.30.0.1:5001": {"username": "lab", "password": "'$password'"}}}'
"#;

#[test]
fn a_provider_gets_the_pods_token_and_its_answer_serves_only_that_account() {
    let test = Test::new();
    let audience = allowed_audience(&test);
    for (name, may_pull) in [("allowed", "yes"), ("denied", "no")] {
        test.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount",
            "metadata": {"name": name, "annotations": {"may-pull": may_pull, "private": "x"}}}));
    }
    let attributes = json!({"serviceAccountTokenAudience": audience, "cacheType": "ServiceAccount",
        "requireServiceAccount": true, "requiredServiceAccountAnnotationKeys": ["may-pull"]});
    let provider = json!({"name": "exchange", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": [PRIVATE_REGISTRY], "defaultCacheDuration": "1h", "tokenAttributes": attributes});
    let node = node_with_provider_and_config(provider, TOKEN_PLUGIN, VERIFYING);
    let pod = |name: &str, account: &str| {
        let spec = json!({"serviceAccountName": account, "containers": [{"image": private_image(&test, name)}]});
        run_once_pod(&test, name, node.spec(spec))
    };

    pod("first", "allowed").until_phase("Succeeded");
    pod("second", "allowed").until_phase("Succeeded");
    until_waiting(&pod("unannotated", "default"), "ErrImagePull");
    until_waiting(&pod("other", "denied"), "ErrImagePull");

    let requests: Vec<_> = node.sh("cat /run/asked").lines().map(yaml).collect();
    let annotations: Vec<_> = requests
        .iter()
        .map(|request| &request["serviceAccountAnnotations"])
        .collect();
    assert_eq!(
        annotations,
        [&json!({"may-pull": "yes"}), &json!({"may-pull": "no"})]
    );
    let payload = requests[0]["serviceAccountToken"].text().split('.').nth(1);
    let payload = BASE64_URL_SAFE_NO_PAD
        .decode(payload.expect("a JWT"))
        .expect("base 64");
    let claims: Value = serde_json::from_slice(&payload).expect("JSON");
    assert_eq!(claims["aud"], json!([audience]));
    assert_eq!(claims["kubernetes.io"]["pod"]["name"], "first");

    let image = test.pod_named("first").get()["spec"]["containers"][0]["image"].clone();
    let reuse = |account: &str| {
        let spec = json!({"serviceAccountName": account, "containers": [{"image": image, "imagePullPolicy": "Never"}]});
        run_once_pod(&test, &format!("reuse-{account}"), node.spec(spec))
    };
    reuse("allowed").until_phase("Succeeded");
    until_waiting(&reuse("denied"), "ErrImageNeverPull");
}

/// Logs each token. Gives the registry's password, and the token itself as another registry's.
const ECHO_PLUGIN: &str = r#"#!/bin/sh
token=$(sed 's/.*"serviceAccountToken":"\([^"]*\)".*/\1/'); echo "$token" >>/run/tokens
echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Global",
  "auth": {"172.30.0.1:5001": {"username": "lab", "password": "secret"}, "other.example": {"username": "pod", "password": "'$token'"}}}'
"#;

fn node_with_echo_plugin(test: &Test, cache_type: &str) -> Throwaway {
    let attributes = json!({"serviceAccountTokenAudience": allowed_audience(test), "cacheType": cache_type,
        "requireServiceAccount": true});
    let provider = json!({"name": "echo", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": [PRIVATE_REGISTRY], "defaultCacheDuration": "1h", "tokenAttributes": attributes});
    node_with_provider(provider, ECHO_PLUGIN)
}

#[test]
fn with_the_cache_type_token_an_answer_serves_only_its_pod() {
    let test = Test::new();
    let node = node_with_echo_plugin(&test, "Token");
    for name in ["first", "second"] {
        let spec = json!({"containers": [{"image": private_image(&test, name)}]});
        run_once_pod(&test, name, node.spec(spec)).until_phase("Succeeded");
    }
    assert_eq!(node.sh("sort -u /run/tokens | grep -c ^ey"), "2");
}

#[test]
fn an_answer_that_pods_would_share_is_refused_if_it_holds_the_token() {
    let test = Test::new();
    let node = node_with_echo_plugin(&test, "ServiceAccount");
    let spec = json!({"containers": [{"image": private_image(&test, "shared")}]});
    until_waiting(
        &run_once_pod(&test, "shared", node.spec(spec)),
        "ErrImagePull",
    );
    assert!(node.sh("cat /run/tokens").starts_with("ey"));
}
