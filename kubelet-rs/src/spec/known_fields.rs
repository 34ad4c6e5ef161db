//! Stops the build when the API gains a field, until someone has implemented it or refused it in `admission`.
//!
//! `runtime/translate`, `probes` and `volumes` take most of a pod's types apart field by field, which has that effect
//! already. These are the others that a node reads. Only the scheduler reads those that remain.

use k8s_openapi::api::core::v1;

macro_rules! known_fields {
    ($($kind:ident { $($field:ident),* })*) => {$(
        const _: fn(v1::$kind) = |v1::$kind { $($field: _),* }| {};
    )*};
}

known_fields! {
    Affinity { node_affinity, pod_affinity, pod_anti_affinity }
    Capabilities { add, drop }
    ConfigMapEnvSource { name, optional }
    ConfigMapKeySelector { key, name, optional }
    ContainerResizePolicy { resource_name, restart_policy }
    ContainerRestartRule { action, exit_codes }
    ContainerRestartRuleOnExitCodes { operator, values }
    FileKeySelector { key, optional, path, volume_name }
    LocalObjectReference { name }
    NodeAffinity {
        preferred_during_scheduling_ignored_during_execution,
        required_during_scheduling_ignored_during_execution
    }
    NodeSelector { node_selector_terms }
    NodeSelectorRequirement { key, operator, values }
    NodeSelectorTerm { match_expressions, match_fields }
    ObjectFieldSelector { api_version, field_path }
    PodOS { name }
    PodReadinessGate { condition_type }
    ResourceFieldSelector { container_name, divisor, resource }
    ResourceRequirements { claims, limits, requests }
    SecretEnvSource { name, optional }
    SecretKeySelector { key, name, optional }
    SleepAction { seconds }
    Sysctl { name, value }
    VolumeDevice { device_path, name }
}
