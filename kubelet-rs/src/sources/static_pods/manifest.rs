//! Reads one manifest into a defaulted and validated pod.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use component::document::{self, ErrorKind};
use component::features::Gate;
use k8s_openapi::api::core::v1::{Pod, Toleration};
use kube::api::ObjectMeta;
use serde_json::Value;

use super::validation::{forbid_api_references, require, validate};
use super::{defaults, uid};
use crate::config::Config;
use crate::sources::annotate_unknown_fields;
use crate::spec::validation::is_dns_subdomain;

pub(super) const MAX_FILE_BYTES: u64 = 10 << 20;
const MAX_UID_LENGTH: usize = 128;

pub(super) struct Manifest {
    pub(super) pod: Pod,
    /// Identifies the content of the manifest: see [`uid::digest`].
    pub(super) digest: String,
    pub(super) unknown_fields: Vec<String>,
}

pub(super) fn read(path: &Path, config: &Config) -> Result<Manifest, document::Error> {
    if path
        .metadata()
        .is_ok_and(|file| file.len() > MAX_FILE_BYTES)
    {
        return Err(ErrorKind::Syntax(format!(
            "the file is larger than {} MiB",
            MAX_FILE_BYTES >> 20
        ))
        .in_file(path));
    }
    let mut manifest =
        from_document(document::read(path)?, config).map_err(|problem| problem.in_file(path))?;
    tolerate_no_execute(&mut manifest.pod);
    Ok(manifest)
}

/// Without this, the taint on an unreachable node would evict the mirror pod. Upstream adds it to pods from files only.
fn tolerate_no_execute(pod: &mut Pod) {
    let toleration = Toleration {
        operator: Some("Exists".to_owned()),
        effect: Some("NoExecute".to_owned()),
        ..Default::default()
    };
    let spec = pod.spec.get_or_insert_default();
    let tolerations = spec.tolerations.get_or_insert_default();
    if !tolerations.contains(&toleration) {
        tolerations.push(toleration);
    }
}

/// Whether an unusable file could be a broken or half-written pod manifest, rather than an unrelated file.
pub(super) fn may_be_pod_manifest(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut start));
    let text = String::from_utf8_lossy(&start);
    let has_word = |word| {
        text.split(|c: char| !c.is_ascii_alphabetic())
            .any(|other| other == word)
    };
    read.is_err()
        || !text.contains(char::is_alphabetic)
        || (has_word("kind") && has_word("Pod"))
        || text.contains("containers:")
}

pub(super) fn from_document(mut written: Value, config: &Config) -> Result<Manifest, ErrorKind> {
    require(
        written["kind"] == "Pod" && written["apiVersion"] == "v1",
        "kind",
        "must be Pod, with apiVersion v1",
    )?;
    let node_name = &config.node_name;
    let digest = uid::digest(&written, node_name);
    defaults::apply(&mut written);
    let document::Decoded {
        value: Pod {
            metadata,
            spec,
            status: _,
        },
        unknown_fields,
    } = document::decode(written)?;
    let name = metadata.name.unwrap_or_default();
    require(
        is_dns_subdomain(&name),
        "metadata.name",
        "must be a DNS name in lower case",
    )?;
    // The UID becomes part of directory and cgroup names.
    let uid = metadata.uid.filter(|uid| !uid.is_empty());
    let is_safe = |uid: &String| {
        uid.len() <= MAX_UID_LENGTH && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    require(
        uid.as_ref().is_none_or(is_safe),
        "metadata.uid",
        "must be at most 128 letters, digits and hyphens",
    )?;
    let metadata = ObjectMeta {
        uid,
        name: Some(format!("{name}-{node_name}")),
        namespace: metadata
            .namespace
            .filter(|namespace| !namespace.is_empty())
            .or(Some("default".to_owned())),
        labels: metadata.labels,
        annotations: metadata.annotations,
        ..Default::default()
    };
    let mut spec = spec.unwrap_or_default();
    spec.node_name = Some(node_name.to_owned());
    let mut pod = Pod {
        metadata,
        spec: Some(spec),
        status: None,
    };
    defaults::default_pod_requests(&mut pod);
    annotate_unknown_fields(&mut pod, &unknown_fields);
    validate(&pod)?;
    if config.features.enabled(Gate::PreventStaticPodAPIReferences) {
        forbid_api_references(&pod)?;
    }
    Ok(Manifest {
        pod,
        digest,
        unknown_fields,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::PodExt;

    const HEADER: &str =
        "apiVersion: v1\nkind: Pod\nmetadata: {name: web, creationTimestamp: null}\n";

    fn parse(text: &str) -> Result<Manifest, ErrorKind> {
        let config = Config::for_test(&["--hostname-override=node1"]);
        document::parse(text.as_bytes()).and_then(|written| from_document(written, &config))
    }

    #[test]
    fn a_static_pod_may_not_have_resource_claims() {
        let claims = "resourceClaims: [{name: a, resourceClaimName: a}]";
        let text = format!("{HEADER}spec: {{{claims}, containers: [{{name: a, image: app}}]}}");
        let error = parse(&text).err().unwrap().to_string();
        assert!(error.contains("spec.resourceClaims"), "{error}");
    }

    #[test]
    fn a_gate_allows_references_to_api_objects() {
        let text = format!(
            "{HEADER}spec: {{serviceAccountName: a, containers: [{{name: a, image: app}}]}}"
        );
        assert!(parse(&text).is_err());
        let config = Config::for_test(&["--feature-gates=PreventStaticPodAPIReferences=false"]);
        assert!(from_document(document::parse(text.as_bytes()).unwrap(), &config).is_ok());
    }

    #[test]
    fn a_manifest_gets_the_nodes_name_and_the_apis_defaults() {
        let container = "{name: a, image: app, ports: [{containerPort: 80}], resources: {limits: {cpu: 0.5, memory: 1024}}}";
        let pod = parse(&format!(
            "{HEADER}spec: {{hostNetwork: yes, containers: [{container}], volumes: [{{name: v}}]}}"
        ))
        .unwrap()
        .pod;
        assert_eq!(pod.full_name(), "default/web-node1");
        let spec = serde_json::json!(pod.spec);
        assert_eq!(spec["containers"][0]["imagePullPolicy"], "Always");
        assert_eq!(spec["containers"][0]["ports"][0]["hostPort"], 80);
        assert_eq!(
            spec["containers"][0]["resources"]["requests"],
            serde_json::json!({"cpu": "500m", "memory": "1024"})
        );
        assert!(spec["volumes"][0]["emptyDir"].is_object());
    }

    #[test]
    fn the_digest_ignores_comments_line_endings_and_a_bom() {
        let clean = format!("{HEADER}spec:\n  containers: [{{name: a, image: app}}]\n");
        let saved = format!("\u{feff}# note\n---\n{clean}").replace('\n', "\r\n");
        assert_eq!(parse(&saved).unwrap().digest, parse(&clean).unwrap().digest);
    }

    #[test]
    fn an_error_names_its_field() {
        let cases = [
            ("spec: {}", "spec.containers"),
            (
                "spec: {containers: [{name: ../a, image: app}]}",
                "spec.containers[0].name",
            ),
            (
                "spec: {containers: [{name: a}]}",
                "spec.containers[0].image",
            ),
            (
                "spec: {containers: [{name: a, image: app, args: [1]}]}",
                "spec.containers[0].args[0]",
            ),
            (
                "spec: {containers: [{name: a, image: app, resources: {limits: {memory: 1GB}}}]}",
                "\"1GB\" is not a quantity",
            ),
            (
                "spec: {containers: [{name: a, image: app}], volumes: [{name: v, secret: {}}]}",
                "may not refer to API objects",
            ),
            ("spec: {containers: [7]}", "spec.containers[0]"),
            ("spec: 7", "spec"),
        ];
        for (spec, expected) in cases {
            let problem = parse(&format!("{HEADER}{spec}")).err().unwrap().to_string();
            assert!(problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn an_image_volumes_pull_policy_follows_its_tag() {
        let volumes =
            "[{name: a, image: {reference: data}}, {name: b, image: {reference: 'data:1'}}]";
        let manifest =
            format!("{HEADER}spec: {{volumes: {volumes}, containers: [{{name: a, image: app}}]}}");
        let pod = serde_json::to_value(parse(&manifest).unwrap().pod).unwrap();
        let policy = |index: usize| &pod["spec"]["volumes"][index]["image"]["pullPolicy"];
        assert_eq!([policy(0), policy(1)], ["Always", "IfNotPresent"]);
    }

    #[test]
    fn what_the_api_server_would_refuse_is_refused() {
        let pod_cases = [
            ("hostname: Web", "spec.hostname"),
            ("subdomain: a.b", "spec.subdomain"),
            ("hostnameOverride: a b", "spec.hostnameOverride"),
            (
                "hostnameOverride: a, hostNetwork: true",
                "spec.hostnameOverride",
            ),
            ("volumes: [{name: v, image: {}}]", "image.reference"),
            (
                "volumes: [{name: v, image: {reference: a, pullPolicy: Once}}]",
                "image.pullPolicy",
            ),
            ("dnsPolicy: None", "spec.dnsConfig"),
            ("hostUsers: false, hostPID: true", "spec.hostUsers"),
            (
                "hostPID: true, shareProcessNamespace: true",
                "spec.shareProcessNamespace",
            ),
            ("hostAliases: [{ip: nowhere}]", "spec.hostAliases[0].ip"),
            (
                r#"hostAliases: [{ip: '::1', hostnames: ["a\nb"]}]"#,
                "spec.hostAliases[0].hostnames",
            ),
            (
                "volumes: [{name: v, hostPath: {path: /a/../b}}]",
                "spec.volumes[0].hostPath.path",
            ),
            (
                "volumes: [{name: v, hostPath: {path: /a, type: Folder}}]",
                "spec.volumes[0].hostPath.type",
            ),
            (
                "initContainers: [{name: i, image: app, lifecycle: {}}]",
                "spec.initContainers[0]: ",
            ),
            (
                "hostNetwork: true, containers: [{name: a, image: app, ports: [{containerPort: 1, hostPort: 2}]}]",
                "spec.containers[0].ports[0].hostPort",
            ),
        ];
        let container_cases = [
            ("restartPolicy: never", "restartPolicy"),
            ("restartPolicyRules: [{action: Restart}]", "restartPolicy"),
            (
                "restartPolicy: Never, restartPolicyRules: [{action: Restart}]",
                "restartPolicyRules[0].exitCodes",
            ),
            ("ports: [{containerPort: 65536}]", "ports[0].containerPort"),
            (
                "ports: [{containerPort: 1, hostPort: -1}]",
                "ports[0].hostPort",
            ),
            (
                "ports: [{containerPort: 1, protocol: tcp}]",
                "ports[0].protocol",
            ),
            (
                "ports: [{containerPort: 1, hostPort: 9}, {containerPort: 2, hostPort: 9}]",
                "ports[1].hostPort",
            ),
            (
                "volumeMounts: [{name: v, mountPath: /a}, {name: v, mountPath: /a}]",
                "volumeMounts[1].mountPath",
            ),
            (
                "volumeMounts: [{name: v, mountPath: /a, subPath: ../b}]",
                "volumeMounts[0].subPath",
            ),
            (
                "volumeMounts: [{name: v, mountPath: /a, subPath: b, subPathExpr: c}]",
                "volumeMounts[0].subPath",
            ),
            (
                "volumeMounts: [{name: v, mountPath: /a, mountPropagation: Bidirectional}]",
                "volumeMounts[0].mountPropagation",
            ),
            (
                "resources: {requests: {cpu: 2}, limits: {cpu: 1}}",
                "resources.requests",
            ),
            ("livenessProbe: {periodSeconds: 1}", "livenessProbe: "),
            (
                "livenessProbe: {exec: {command: [a]}, tcpSocket: {port: 1}}",
                "livenessProbe: ",
            ),
            (
                "livenessProbe: {tcpSocket: {port: 1}, successThreshold: 2}",
                "livenessProbe.successThreshold",
            ),
            (
                "readinessProbe: {tcpSocket: {port: 1}, periodSeconds: -1}",
                "readinessProbe.periodSeconds",
            ),
            (
                "env: [{name: A, valueFrom: {fileKeyRef: {volumeName: w, path: a, key: A}}}]",
                "fileKeyRef.volumeName",
            ),
            (
                "env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: ../a, key: A}}}]",
                "fileKeyRef.path",
            ),
            (
                "startupProbe: {httpGet: {port: 1, scheme: https}}",
                "startupProbe.httpGet.scheme",
            ),
            (
                "securityContext: {privileged: true, allowPrivilegeEscalation: false}",
                "securityContext",
            ),
        ];
        let pod = |fields: &str| match fields.contains(" containers:") {
            true => format!("{HEADER}spec: {{{fields}}}"),
            false => format!("{HEADER}spec: {{{fields}, containers: [{{name: a, image: app}}]}}"),
        };
        let container = |fields: &str| {
            pod(&format!(
                "volumes: [{{name: v}}], containers: [{{name: a, image: app, {fields}}}]"
            ))
        };
        let cases = (pod_cases
            .map(|(fields, field)| (pod(fields), field))
            .into_iter())
        .chain(container_cases.map(|(fields, field)| (container(fields), field)));
        for (manifest, field) in cases {
            let problem = parse(&manifest).err().expect(&manifest).to_string();
            assert!(problem.contains(field), "{problem}");
        }

        let valid = [
            pod("hostname: '', hostAliases: [{ip: 010.0.0.1, hostnames: [a.test]}]"),
            pod("volumes: [{name: v, hostPath: {path: /a/..b, type: ''}}]"),
            pod("initContainers: [{name: i, image: app, restartPolicy: Always, lifecycle: {}}]"),
            container(
                "ports: [{containerPort: 1, hostPort: 9}, {containerPort: 1, hostPort: 9, protocol: UDP}]",
            ),
            container("livenessProbe: {httpGet: {port: web, scheme: ''}, successThreshold: 0}"),
            container("volumeMounts: [{name: v, mountPath: /a, subPath: '', subPathExpr: b}]"),
        ];
        for manifest in valid {
            let problem = parse(&manifest).err();
            assert!(problem.is_none(), "{manifest}: {problem:?}");
        }
    }

    #[test]
    fn names_and_host_aliases_are_limited_in_all_and_not_by_label() {
        let is_valid = |name: &str, alias: &str| {
            let spec = serde_json::json!({
                "containers": [{"name": "a", "image": "app"}],
                "hostAliases": [{"ip": "10.0.0.1", "hostnames": [alias]}],
            });
            let pod = serde_json::json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
            parse(&pod.to_string()).is_ok()
        };
        let long_label = "a".repeat(64);
        let too_long = "a.".repeat(127) + "a";
        assert!(is_valid(&long_label, &long_label));
        assert!(!is_valid(&too_long, "a"));
        assert!(!is_valid("a", &too_long));
    }

    #[test]
    fn a_cpu_request_is_compared_with_its_limit_in_millicores() {
        let is_valid = |request: &str, limit: &str| {
            let resources = format!("{{requests: {{cpu: {request}}}, limits: {{cpu: {limit}}}}}");
            let container = format!("{{name: a, image: app, resources: {resources}}}");
            parse(&format!("{HEADER}spec: {{containers: [{container}]}}")).is_ok()
        };
        assert!(!is_valid("900m", "100m"));
        assert!(is_valid("100m", "900m"));
        assert!(is_valid("1000m", "1"));
    }

    #[test]
    fn pod_level_limits_give_default_requests() {
        let container = "{name: a, image: app, resources: {requests: {cpu: 100m}}}";
        let spec = format!(
            "{{resources: {{limits: {{cpu: 1, memory: 1Gi}}}}, containers: [{container}]}}"
        );
        let pod = parse(&format!("{HEADER}spec: {spec}")).unwrap().pod;
        let requests = serde_json::json!({"cpu": "100m", "memory": "1Gi"});
        assert_eq!(
            serde_json::json!(pod.spec)["resources"]["requests"],
            requests
        );
    }
}
