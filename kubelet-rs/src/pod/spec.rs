//! Plain answers about a Pod object, whose fields are nearly all optional.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec, PodStatus};

pub(crate) const CONFIG_SOURCE: &str = "kubernetes.io/config.source";
pub(crate) const CONFIG_SEEN: &str = "kubernetes.io/config.seen";
pub(crate) const CONFIG_HASH: &str = "kubernetes.io/config.hash";
pub(crate) const CONFIG_MIRROR: &str = "kubernetes.io/config.mirror";

const SYSTEM_CRITICAL_PRIORITY: i32 = 2_000_000_000;

static EMPTY_SPEC: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
static EMPTY_STATUS: LazyLock<PodStatus> = LazyLock::new(PodStatus::default);

pub(crate) trait PodExt {
    fn object(&self) -> &Pod;

    fn pod_name(&self) -> &str {
        self.object().metadata.name.as_deref().unwrap_or_default()
    }

    fn pod_namespace(&self) -> &str {
        self.object().metadata.namespace.as_deref().unwrap_or_default()
    }

    fn pod_uid(&self) -> &str {
        self.object().metadata.uid.as_deref().unwrap_or_default()
    }

    /// `NAMESPACE/NAME`.
    fn full_name(&self) -> String {
        format!("{}/{}", self.pod_namespace(), self.pod_name())
    }

    fn pod_spec(&self) -> &PodSpec {
        self.object().spec.as_ref().unwrap_or(&EMPTY_SPEC)
    }

    fn pod_status(&self) -> &PodStatus {
        self.object().status.as_ref().unwrap_or(&EMPTY_STATUS)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.object().metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn is_static(&self) -> bool {
        self.annotation(CONFIG_SOURCE).is_some_and(|source| source != "api")
    }

    fn is_critical(&self) -> bool {
        self.is_static() || self.pod_spec().priority.is_some_and(|priority| priority >= SYSTEM_CRITICAL_PRIORITY)
    }

    fn uses_host_network(&self) -> bool {
        self.pod_spec().host_network == Some(true)
    }

    fn has_finished(&self) -> bool {
        matches!(self.pod_status().phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    fn init_containers(&self) -> &[Container] {
        self.pod_spec().init_containers.as_deref().unwrap_or_default()
    }

    /// Init containers, then regular ones.
    fn declared_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers().iter().chain(&self.pod_spec().containers)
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

/// Those of init, regular and ephemeral containers.
pub(crate) fn container_statuses(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses]
        .into_iter()
        .flatten()
        .flatten()
}

/// Whether an init container goes on running beside the regular ones.
pub(crate) fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}
