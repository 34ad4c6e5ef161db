//! Accessors for a Pod object, and the annotations that the kubelet puts on it.

use std::sync::LazyLock;

use k8s_openapi::api::authentication::v1::BoundObjectReference;
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec, PodStatus};
use tracing::Span;

use super::api_values::PodPhase;
use super::api_values::{ConditionStatus, ConditionType};
use super::container::{container_statuses, is_sidecar};
use crate::ids::PodUid;

pub(crate) const CONFIG_SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
pub(crate) const CONFIG_SEEN_ANNOTATION: &str = "kubernetes.io/config.seen";
pub(crate) const CONFIG_HASH_ANNOTATION: &str = "kubernetes.io/config.hash";
pub(crate) const CONFIG_MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// Lists the fields of the pod's spec that this build's types lack. Only the kubelet's own copy of a pod has it.
pub(crate) const UNKNOWN_FIELDS_ANNOTATION: &str = "kubelet-rs/unknown-fields";
/// The value of [`CONFIG_SOURCE_ANNOTATION`] for a pod from the API server.
pub(crate) const API_SOURCE: &str = "api";
/// The value of [`CONFIG_SOURCE_ANNOTATION`] for a pod from a manifest file.
pub(crate) const FILE_SOURCE: &str = "file";
/// The value of [`CONFIG_SOURCE_ANNOTATION`] for a pod from `staticPodURL`.
pub(crate) const HTTP_SOURCE: &str = "http";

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

    fn pod_uid(&self) -> PodUid {
        self.object()
            .metadata
            .uid
            .as_deref()
            .unwrap_or_default()
            .into()
    }

    fn is_ready(&self) -> bool {
        let mut conditions = self.pod_status().conditions.iter().flatten();
        conditions.any(|condition| {
            condition.type_ == ConditionType::Ready.as_str()
                && ConditionStatus::is_true(&condition.status)
        })
    }

    /// `NAMESPACE/NAME`.
    fn full_name(&self) -> String {
        format!("{}/{}", self.pod_namespace(), self.pod_name())
    }

    /// The span that names the pod on every log line about it. It has no parent, so that a line never names two pods.
    /// It leaves out what is unknown: the name of some orphans, and the UID of a static pod that is being loaded.
    fn span(&self) -> Span {
        let name = (!self.pod_name().is_empty()).then(|| self.full_name());
        let uid = self.object().metadata.uid.as_deref();
        tracing::info_span!(parent: None, "pod", pod = name, uid)
    }

    /// `NAME_NAMESPACE(UID)`, the form used in upstream's messages.
    fn name_with_uid(&self) -> String {
        format!(
            "{}_{}({})",
            self.pod_name(),
            self.pod_namespace(),
            self.pod_uid()
        )
    }

    /// What binds a service account token to this pod.
    fn bound_object_ref(&self) -> BoundObjectReference {
        let metadata = &self.object().metadata;
        BoundObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
        }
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
        self.annotation(CONFIG_SOURCE_ANNOTATION)
            .is_some_and(|source| source != API_SOURCE)
    }

    fn is_mirror(&self) -> bool {
        self.annotation(CONFIG_MIRROR_ANNOTATION).is_some()
    }

    fn termination_grace_period_seconds(&self) -> i64 {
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

    fn is_terminal(&self) -> bool {
        PodPhase::of(self.pod_status()).is_some_and(PodPhase::is_terminal)
    }

    fn init_containers(&self) -> &[Container] {
        self.pod_spec()
            .init_containers
            .as_deref()
            .unwrap_or_default()
    }

    /// Init containers, then regular ones.
    fn init_and_regular_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers()
            .iter()
            .chain(&self.pod_spec().containers)
    }

    /// Sidecars, then regular containers.
    fn sidecar_and_regular_containers(&self) -> impl Iterator<Item = &Container> {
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
pub(crate) fn target_container_name<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let mut ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    ephemeral
        .find(|candidate| candidate.name == container)?
        .target_container_name
        .as_deref()
        .filter(|name| !name.is_empty())
}

/// Converts a sysctl name to the form with dots, as upstream's `NormalizeName`. If slashes are the separators, a dot
/// belongs to a component such as the interface `eth0.1`, so the two characters are swapped.
pub(crate) fn normalize_sysctl_name(name: &str) -> String {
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
