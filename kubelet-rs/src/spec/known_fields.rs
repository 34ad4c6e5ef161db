//! Stops the build when the API gains a field, until someone has implemented it or refused it in `admission`.
//!
//! `runtime/translate`, `probes` and `volumes` take most of a pod's types apart field by field, which has that effect
//! already. These are the others that a node reads. Only the scheduler reads those that remain.

use k8s_openapi::api::{core, resource};

macro_rules! known_fields {
    (in $group:ident: $($kind:ident { $($field:ident),* })*) => {$(
        const _: fn($group::v1::$kind) = |$group::v1::$kind { $($field: _),* }| {};
    )*};
}

known_fields! {
    in core:
    Affinity { node_affinity, pod_affinity, pod_anti_affinity }
    Capabilities { add, drop }
    ConfigMapEnvSource { name, optional }
    ConfigMapKeySelector { key, name, optional }
    ContainerExtendedResourceRequest { container_name, request_name, resource_name }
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
    PodExtendedResourceClaimStatus { request_mappings, resource_claim_name }
    PodOS { name }
    PodReadinessGate { condition_type }
    PodResourceClaim { name, resource_claim_name, resource_claim_template_name }
    PodResourceClaimStatus { name, resource_claim_name }
    PodSchedulingGroup { pod_group_name }
    ResourceClaim { name, request }
    ResourceFieldSelector { container_name, divisor, resource }
    ResourceRequirements { claims, limits, requests }
    SecretEnvSource { name, optional }
    SecretKeySelector { key, name, optional }
    SleepAction { seconds }
    Sysctl { name, value }
    VolumeDevice { device_path, name }
}

known_fields! {
    in resource:
    AllocationResult { allocation_timestamp, devices, node_selector }
    DeviceAllocationResult { config, results }
    DeviceRequestAllocationResult {
        admin_access, binding_conditions, binding_failure_conditions, consumed_capacity, device, driver, pool, request,
        share_id, skip_node_operations, tolerations
    }
    ResourceClaimConsumerReference { api_group, name, resource, uid }
    ResourceClaimStatus { allocation, devices, reserved_for }
}
