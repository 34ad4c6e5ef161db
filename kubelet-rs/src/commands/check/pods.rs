//! Checks that each pod on the node would keep running unchanged.

use std::collections::HashMap;

use anyhow::Result;
use component::report::{Finding, Outcome};
use component::{Api, Causes};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};

use crate::commands::running_kubelet;
use crate::config::Config;
use crate::runtime::{Runtime, cri, labels};
use crate::sources::static_pods;
use crate::spec::PodExt;
use crate::spec::api_values::ClaimPhase;
use crate::{admission, volumes};

pub(super) async fn check_pods(config: &Config, runtime: &Runtime) -> Vec<Finding> {
    let mut pods = Vec::new();
    let mut findings = Vec::new();
    for manifest in static_pods::read_manifests(config).await {
        match manifest {
            Ok(pod) => pods.push(pod),
            Err(error) => findings.push(Outcome::Blocks.finding("static pods", error)),
        }
    }
    if !pods.is_empty() {
        findings.push(Outcome::Note.finding(
            "going back",
            "upstream's kubelet will restart the static pods that kubelet-rs has created",
        ));
    }
    if let Err(error) = add_api_pods(config, &mut pods, &mut findings).await {
        findings.push(Outcome::Blocks.finding("API server", Causes(error.as_ref())));
    }
    let (_sandboxes, containers) = runtime
        .list_sandboxes_and_containers(HashMap::new())
        .await
        .unwrap_or_default();
    for pod in &pods {
        let problems = admission::unsupported_field(pod, config.features)
            .into_iter()
            .chain(would_restart(pod, &containers));
        findings.extend(problems.map(|problem| Outcome::Blocks.finding(pod.full_name(), problem)));
    }
    if findings
        .iter()
        .all(|finding| finding.outcome != Outcome::Blocks)
    {
        findings.push(
            Outcome::Ok.finding("pods", format!("all {} will go on as they are", pods.len())),
        );
    }
    if pods
        .iter()
        .flat_map(|pod| pod.init_and_regular_containers())
        .any(|container| container.readiness_probe.is_some() || container.startup_probe.is_some())
    {
        findings.push(Outcome::Note.finding(
            "going back",
            "as at any of its restarts, upstream's kubelet may show probed pods as not ready for a moment",
        ));
    }
    findings
}

async fn add_api_pods(
    config: &Config,
    pods: &mut Vec<Pod>,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let Some(client) = running_kubelet::client(config).await? else {
        return Ok(());
    };
    let field_selector = format!("spec.nodeName={}", config.node_name);
    for pod in Api::<Pod>::all(client.clone())
        .list(&field_selector)
        .await?
    {
        if pod.is_terminal() || pod.is_mirror() {
            continue;
        }
        for volume in pod.pod_spec().volumes.iter().flatten() {
            let ephemeral_claim = volume
                .ephemeral
                .as_ref()
                .map(|_| format!("{}-{}", pod.pod_name(), volume.name));
            let Some(claim) = ephemeral_claim.or(volume
                .persistent_volume_claim
                .as_ref()
                .map(|source| source.claim_name.clone()))
            else {
                continue;
            };
            findings.extend(
                unsupported_claim(&client, pod.pod_namespace(), &claim)
                    .await?
                    .map(|reason| Outcome::Blocks.finding(pod.full_name(), reason)),
            );
        }
        pods.push(pod);
    }
    Ok(())
}

/// Why the PersistentVolume that is bound to this claim is not supported, if it is not.
async fn unsupported_claim(
    client: &kube::Client,
    namespace: &str,
    claim: &str,
) -> Result<Option<String>> {
    let claim = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace)
        .get_opt(claim)
        .await?;
    let bound = claim.filter(|claim| ClaimPhase::of(claim) == Some(ClaimPhase::Bound));
    let Some(name) = bound.and_then(|claim| claim.spec?.volume_name) else {
        return Ok(None);
    };
    let volume = Api::<PersistentVolume>::all(client.clone())
        .get(&name)
        .await?;
    Ok(volumes::unsupported_persistent_volume(
        &format!("PersistentVolume {name}: spec"),
        &volume.spec.unwrap_or_default(),
    ))
}

/// Finds a running container whose hash differs from ours. Kubelets before 1.31 hashed containers differently,
/// and a static pod's manifest may have changed since the container started.
fn would_restart(pod: &Pod, containers: &[cri::Container]) -> Option<String> {
    let mut running = containers
        .iter()
        .filter(|container| container.state() == cri::ContainerState::ContainerRunning);
    running.find_map(|container| {
        let label = |key| container.labels.get(key).map_or("", String::as_str);
        let is_same_pod = label(labels::POD_NAME) == pod.pod_name() && label(labels::POD_NAMESPACE) == pod.pod_namespace();
        let spec = pod.init_and_regular_containers().find(|spec| is_same_pod && spec.name == label(labels::CONTAINER_NAME))?;
        let hash = labels::container_hash(&spec.name, spec.image.as_deref().unwrap_or_default());
        (container.annotations.get(labels::CONTAINER_HASH) != Some(&hash)).then(|| {
            format!(
                "container {} would restart: it was started with another image, or by a kubelet before 1.31",
                spec.name
            )
        })
    })
}
