//! Accessors for a Pod object, and the annotations that the kubelet puts on it.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, Pod, PodSpec, PodStatus, ResourceRequirements,
};

use super::container::{container_statuses, is_sidecar};

pub(crate) const CONFIG_SOURCE: &str = "kubernetes.io/config.source";
pub(crate) const CONFIG_SEEN: &str = "kubernetes.io/config.seen";
pub(crate) const CONFIG_HASH: &str = "kubernetes.io/config.hash";
pub(crate) const CONFIG_MIRROR: &str = "kubernetes.io/config.mirror";

/// The value of [`CONFIG_SOURCE`] for a pod from the API server.
pub(crate) const API_SOURCE: &str = "api";
/// The value of [`CONFIG_SOURCE`] for a pod from a manifest file.
pub(crate) const FILE_SOURCE: &str = "file";

pub(crate) const SYSTEM_CRITICAL_PRIORITY: i32 = 2_000_000_000;
const DEFAULT_GRACE_PERIOD_SECONDS: i64 = 30;

static EMPTY_SPEC: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
static EMPTY_STATUS: LazyLock<PodStatus> = LazyLock::new(PodStatus::default);

pub(crate) trait PodExt {
    fn object(&self) -> &Pod;

    fn pod_name(&self) -> &str {
        self.object().metadata.name.as_deref().unwrap_or_default()
    }

    fn pod_namespace(&self) -> &str {
        self.object()
            .metadata
            .namespace
            .as_deref()
            .unwrap_or_default()
    }

    fn pod_uid(&self) -> &str {
        self.object().metadata.uid.as_deref().unwrap_or_default()
    }

    /// `NAMESPACE/NAME`.
    fn full_name(&self) -> String {
        format!("{}/{}", self.pod_namespace(), self.pod_name())
    }

    /// `NAME_NAMESPACE(UID)`, the form used in upstream's messages.
    fn log_name(&self) -> String {
        format!(
            "{}_{}({})",
            self.pod_name(),
            self.pod_namespace(),
            self.pod_uid()
        )
    }

    fn pod_spec(&self) -> &PodSpec {
        self.object().spec.as_ref().unwrap_or(&EMPTY_SPEC)
    }

    fn pod_status(&self) -> &PodStatus {
        self.object().status.as_ref().unwrap_or(&EMPTY_STATUS)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.object()
            .metadata
            .annotations
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }

    fn is_static(&self) -> bool {
        self.annotation(CONFIG_SOURCE)
            .is_some_and(|source| source != API_SOURCE)
    }

    fn is_mirror(&self) -> bool {
        self.annotation(CONFIG_MIRROR).is_some()
    }

    fn grace_seconds(&self) -> i64 {
        self.pod_spec()
            .termination_grace_period_seconds
            .unwrap_or(DEFAULT_GRACE_PERIOD_SECONDS)
    }

    fn is_critical(&self) -> bool {
        self.is_static()
            || self
                .pod_spec()
                .priority
                .is_some_and(|priority| priority >= SYSTEM_CRITICAL_PRIORITY)
    }

    fn uses_host_network(&self) -> bool {
        self.pod_spec().host_network == Some(true)
    }

    fn has_finished(&self) -> bool {
        matches!(
            self.pod_status().phase.as_deref(),
            Some("Succeeded" | "Failed")
        )
    }

    fn init_containers(&self) -> &[Container] {
        self.pod_spec()
            .init_containers
            .as_deref()
            .unwrap_or_default()
    }

    /// Init containers, then regular ones.
    fn declared_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers()
            .iter()
            .chain(&self.pod_spec().containers)
    }

    /// Sidecars, then regular containers.
    fn lasting_containers(&self) -> impl Iterator<Item = &Container> {
        let sidecars = self
            .init_containers()
            .iter()
            .filter(|container| is_sidecar(container));
        sidecars.chain(&self.pod_spec().containers)
    }

    fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        container_statuses(self.pod_status()).find(|status| status.name == name)
    }
}

impl PodExt for Pod {
    fn object(&self) -> &Pod {
        self
    }
}

/// The `targetContainerName` of an ephemeral container.
pub(crate) fn target_of<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let mut ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    ephemeral
        .find(|candidate| candidate.name == container)?
        .target_container_name
        .as_deref()
        .filter(|name| !name.is_empty())
}

/// Converts a sysctl name to the form with dots, as upstream's `NormalizeName`. If slashes are the separators, a dot
/// belongs to a component such as the interface `eth0.1`, so the two characters are swapped.
pub(crate) fn dotted_sysctl(name: &str) -> String {
    let swap = |c| match c {
        '/' => '.',
        '.' => '/',
        other => other,
    };
    match name.chars().find(|c| matches!(c, '.' | '/')) {
        Some('/') => name.chars().map(swap).collect(),
        _ => name.to_owned(),
    }
}

/// Whether the resources in the pod's status may differ from those in its spec.
pub(crate) fn is_mid_resize(pod: &Pod) -> bool {
    let status = pod.pod_status();
    status.observed_generation != pod.metadata.generation
        || status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_.starts_with("PodResize"))
}

/// A copy of the pod, with the resources of its init and regular containers replaced.
pub(crate) fn with_resources(
    pod: &Pod,
    resources_of: impl Fn(&Container) -> Option<ResourceRequirements>,
) -> Pod {
    let mut pod = pod.clone();
    if let Some(spec) = &mut pod.spec {
        for container in spec
            .init_containers
            .iter_mut()
            .flatten()
            .chain(&mut spec.containers)
        {
            container.resources = resources_of(container);
        }
    }
    pod
}
