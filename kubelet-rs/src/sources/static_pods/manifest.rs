//! Reads one manifest, and checks what the API server would have checked and the node relies on.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use component::document::{self, Problem};
use k8s_openapi::api::core::v1::{Container, Pod, Toleration, Volume};
use kube::api::ObjectMeta;
use serde_json::Value;

use super::{defaults, uid};
use crate::quantity;
use crate::runtime::translate::environment;
use crate::spec::PodExt;

const LARGEST_FILE: u64 = 10 << 20;
const LONGEST_UID: usize = 128;

pub(super) struct Manifest {
    pub(super) pod: Pod,
    pub(super) digest: String,
    pub(super) unknown_fields: Vec<String>,
}

pub(super) fn read(path: &Path, node_name: &str) -> Result<Manifest, document::Error> {
    if path.metadata().is_ok_and(|file| file.len() > LARGEST_FILE) {
        return Err(Problem::Syntax(format!(
            "the file is larger than {} MiB",
            LARGEST_FILE >> 20
        ))
        .in_file(path));
    }
    from_document(document::read(path)?, node_name).map_err(|problem| problem.in_file(path))
}

/// Whether a file that cannot be used could be a pod's manifest that is broken, or is just being written.
pub(super) fn may_be_one(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut start));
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

fn from_document(mut written: Value, node_name: &str) -> Result<Manifest, Problem> {
    require(
        written["kind"] == "Pod" && written["apiVersion"] == "v1",
        "kind",
        "must be Pod, with apiVersion v1",
    )?;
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
        name.split('.').all(is_label),
        "metadata.name",
        "must be a DNS name in lower case",
    )?;
    // It becomes part of the names of folders and cgroups.
    let uid = metadata.uid.filter(|uid| !uid.is_empty());
    let is_safe = |uid: &String| {
        uid.len() <= LONGEST_UID && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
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
    // Or the taint of an unreachable node would have the mirror evicted.
    let stays = Toleration {
        operator: Some("Exists".to_owned()),
        effect: Some("NoExecute".to_owned()),
        ..Default::default()
    };
    let tolerations = spec.tolerations.get_or_insert_default();
    if !tolerations.contains(&stays) {
        tolerations.push(stays);
    }
    let mut pod = Pod {
        metadata,
        spec: Some(spec),
        status: None,
    };
    defaults::pod_requests(&mut pod);
    validate(&pod)?;
    Ok(Manifest {
        pod,
        digest,
        unknown_fields,
    })
}

fn validate(pod: &Pod) -> Result<(), Problem> {
    let spec = pod.pod_spec();
    require(
        is_label(pod.pod_namespace()),
        "metadata.namespace",
        "must be a DNS label",
    )?;
    require(
        !spec.containers.is_empty(),
        "spec.containers",
        "a pod needs at least one",
    )?;
    require(
        spec.ephemeral_containers.is_none(),
        "spec.ephemeralContainers",
        "a static pod cannot have any",
    )?;
    one_of(
        &spec.restart_policy,
        "spec.restartPolicy",
        &["Always", "OnFailure", "Never"],
    )?;
    one_of(
        &spec.dns_policy,
        "spec.dnsPolicy",
        &["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"],
    )?;
    require(
        spec.service_account_name
            .as_deref()
            .unwrap_or_default()
            .is_empty(),
        "spec.serviceAccountName",
        NO_API_OBJECTS,
    )?;
    require(
        spec.image_pull_secrets.iter().flatten().next().is_none(),
        "spec.imagePullSecrets",
        NO_API_OBJECTS,
    )?;

    let mut volumes = HashSet::new();
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        let field = format!("spec.volumes[{index}]");
        require(
            is_label(&volume.name) && volumes.insert(volume.name.as_str()),
            &format!("{field}.name"),
            UNIQUE_LABEL,
        )?;
        require(!names_api_object(volume), &field, NO_API_OBJECTS)?;
    }
    let mut names = HashSet::new();
    for (list, containers) in [
        ("initContainers", pod.init_containers()),
        ("containers", &spec.containers),
    ] {
        for (index, container) in containers.iter().enumerate() {
            let field = format!("spec.{list}[{index}]");
            require(
                is_label(&container.name) && names.insert(&container.name),
                &format!("{field}.name"),
                UNIQUE_LABEL,
            )?;
            validate_container(container, &field, &volumes)?;
        }
    }
    Ok(())
}

const NO_API_OBJECTS: &str = "a static pod may not refer to API objects";
const UNIQUE_LABEL: &str = "must be a DNS label, and unique in the pod";

fn validate_container(
    container: &Container,
    field: &str,
    volumes: &HashSet<&str>,
) -> Result<(), Problem> {
    let field = |name: &str| format!("{field}.{name}");
    require(
        container
            .image
            .as_ref()
            .is_some_and(|image| !image.is_empty()),
        &field("image"),
        "is required",
    )?;
    one_of(
        &container.image_pull_policy,
        &field("imagePullPolicy"),
        &["Always", "IfNotPresent", "Never"],
    )?;
    require(
        environment::references(container).next().is_none(),
        &field("env"),
        NO_API_OBJECTS,
    )?;
    for mount in container.volume_mounts.iter().flatten() {
        require(
            volumes.contains(mount.name.as_str()),
            &field("volumeMounts"),
            &format!("there is no volume {:?}", mount.name),
        )?;
        require(
            !mount.mount_path.is_empty(),
            &field("volumeMounts"),
            "mountPath is required",
        )?;
    }
    let lists = container
        .resources
        .iter()
        .flat_map(|resources| [&resources.requests, &resources.limits]);
    for (name, amount) in lists.flatten().flatten() {
        let parsed = quantity::parse(&amount.0)
            .map_err(|error| invalid(&field("resources"), &format!("{name}: {error}")))?;
        require(
            parsed >= 0,
            &field("resources"),
            &format!("{name} is negative"),
        )?;
    }
    Ok(())
}

fn names_api_object(volume: &Volume) -> bool {
    let mut projections = volume
        .projected
        .iter()
        .flat_map(|projected| projected.sources.iter().flatten());
    volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.csi.is_some()
        || projections.any(|source| source.downward_api.is_none())
}

fn is_label(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches('-') == text
}

fn one_of(given: &Option<String>, field: &str, known: &[&str]) -> Result<(), Problem> {
    require(
        given.as_deref().is_none_or(|given| known.contains(&given)),
        field,
        &format!("must be one of {}", known.join(", ")),
    )
}

fn require(holds: bool, field: &str, cause: &str) -> Result<(), Problem> {
    if holds {
        Ok(())
    } else {
        Err(invalid(field, cause))
    }
}

fn invalid(field: &str, cause: &str) -> Problem {
    Problem::Field {
        field: field.to_owned(),
        cause: cause.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str =
        "apiVersion: v1\nkind: Pod\nmetadata: {name: web, creationTimestamp: null}\n";

    fn parse(text: &str) -> Result<Manifest, String> {
        document::parse(text.as_bytes())
            .and_then(|written| from_document(written, "node1"))
            .map_err(|problem| problem.to_string())
    }

    #[test]
    fn a_manifest_gets_the_nodes_name_and_the_apis_defaults() {
        let container = "{name: a, image: app, ports: [{containerPort: 80}], resources: {limits: {cpu: 0.5, memory: 1024}}}";
        let pod = parse(&format!(
            "{HEAD}spec: {{hostNetwork: yes, containers: [{container}], volumes: [{{name: v}}]}}"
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
    fn the_way_a_file_is_saved_does_not_make_another_pod() {
        let clean = format!("{HEAD}spec:\n  containers: [{{name: a, image: app}}]\n");
        let saved = format!("\u{feff}# note\n---\n{clean}").replace('\n', "\r\n");
        assert_eq!(parse(&saved).unwrap().digest, parse(&clean).unwrap().digest);
    }

    #[test]
    fn a_problem_names_its_field() {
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
            let problem = parse(&format!("{HEAD}{spec}")).err().unwrap();
            assert!(problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn a_pod_with_limits_of_its_own_gets_requests() {
        let container = "{name: a, image: app, resources: {requests: {cpu: 100m}}}";
        let spec = format!(
            "{{resources: {{limits: {{cpu: 1, memory: 1Gi}}}}, containers: [{container}]}}"
        );
        let pod = parse(&format!("{HEAD}spec: {spec}")).unwrap().pod;
        let requests = serde_json::json!({"cpu": "100m", "memory": "1Gi"});
        assert_eq!(
            serde_json::json!(pod.spec)["resources"]["requests"],
            requests
        );
    }
}
