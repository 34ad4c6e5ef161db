//! Checks that each pod of the node would go on as it is.

use std::collections::HashMap;

use anyhow::Result;
use component::report::Finding;
use component::report::Outcome::{Blocks, Note, Ok as Fine};
use component::{Api, Causes};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};

use crate::commands::present;
use crate::config::Config;
use crate::runtime::{Runtime, cri, labels};
use crate::sources::{mirror, static_pods};
use crate::spec::PodExt;
use crate::{admission, volumes};

pub(super) async fn all(config: &Config, runtime: &Runtime) -> Vec<Finding> {
    let (mut pods, mut findings) = (Vec::new(), Vec::new());
    for manifest in static_pods::read_all(config) {
        manifest.map_or_else(
            |problem| findings.push(Blocks.of("static pods", problem)),
            |pod| pods.push(pod),
        );
    }
    if !pods.is_empty() {
        findings.push(Note.of(
            "going back",
            "upstream's kubelet will restart the static pods that kubelet-rs has created",
        ));
    }
    if let Err(error) = add_api_pods(config, &mut pods, &mut findings).await {
        findings.push(Blocks.of("API server", Causes(error.as_ref())));
    }
    let containers = runtime.list(HashMap::new()).await.unwrap_or_default().1;
    for pod in &pods {
        let problems = admission::unsupported(pod)
            .into_iter()
            .chain(would_restart(pod, &containers));
        findings.extend(problems.map(|problem| Blocks.of(pod.full_name(), problem)));
    }
    if findings.iter().all(|finding| finding.outcome != Blocks) {
        findings.push(Fine.of("pods", format!("all {} will go on as they are", pods.len())));
    }
    if pods
        .iter()
        .flat_map(|pod| pod.declared_containers())
        .any(|c| c.readiness_probe.is_some() || c.startup_probe.is_some())
    {
        findings.push(Note.of(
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
    let Some(client) = present::client(config).await? else {
        return Ok(());
    };
    let bound_here = format!("spec.nodeName={}", config.node_name);
    for pod in Api::<Pod>::all(client.clone()).list(&bound_here).await? {
        if pod.has_finished() || mirror::is_mirror(&pod) {
            continue;
        }
        for volume in pod.pod_spec().volumes.iter().flatten() {
            let generic = volume
                .ephemeral
                .as_ref()
                .map(|_| format!("{}-{}", pod.pod_name(), volume.name));
            let Some(claim) = generic.or(volume
                .persistent_volume_claim
                .as_ref()
                .map(|source| source.claim_name.clone()))
            else {
                continue;
            };
            findings.extend(
                claim_refusal(&client, pod.pod_namespace(), &claim)
                    .await?
                    .map(|why| Blocks.of(pod.full_name(), why)),
            );
        }
        pods.push(pod);
    }
    Ok(())
}

async fn claim_refusal(
    client: &kube::Client,
    namespace: &str,
    claim: &str,
) -> Result<Option<String>> {
    let claim = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace)
        .get_opt(claim)
        .await?;
    let bound = claim.filter(|claim| {
        claim
            .status
            .as_ref()
            .is_some_and(|status| status.phase.as_deref() == Some("Bound"))
    });
    let Some(name) = bound.and_then(|claim| claim.spec?.volume_name) else {
        return Ok(None);
    };
    let volume = Api::<PersistentVolume>::all(client.clone())
        .get(&name)
        .await?;
    Ok(volumes::unsupported(
        &format!("PersistentVolume {name}: spec"),
        &volume.spec,
    ))
}

/// Kubelets before 1.31 hashed a container differently, and a manifest may have changed under its pod.
fn would_restart(pod: &Pod, containers: &[cri::Container]) -> Option<String> {
    let mut running = containers
        .iter()
        .filter(|container| container.state() == cri::ContainerState::ContainerRunning);
    running.find_map(|container| {
        let label = |key| container.labels.get(key).map_or("", String::as_str);
        let is_own = label(labels::POD_NAME) == pod.pod_name() && label(labels::POD_NAMESPACE) == pod.pod_namespace();
        let spec = pod.declared_containers().find(|spec| is_own && spec.name == label(labels::CONTAINER_NAME))?;
        let hash = labels::container_hash(&spec.name, spec.image.as_deref().unwrap_or_default());
        (container.annotations.get(labels::HASH) != Some(&hash)).then(|| {
            format!(
                "container {} would restart: it was started with another image, or by a kubelet before 1.31",
                spec.name
            )
        })
    })
}
