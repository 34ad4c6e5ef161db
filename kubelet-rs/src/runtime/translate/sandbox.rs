//! Builds the CRI `PodSandboxConfig` of a pod.

use k8s_openapi::api::core::v1::{ContainerPort, Pod, PodSpec};

use super::hosts::{self, FqdnTooLongError};
use super::options::{NodeContext, SandboxOptions};
use super::{dns, resources, security};
use crate::runtime::{cri, labels};
use crate::spec::{PodExt, PodLogDirectory};

/// Also returns warnings about DNS settings that could not be applied.
pub(crate) fn sandbox_config(
    pod: &Pod,
    host: NodeContext<'_>,
    options: &SandboxOptions<'_>,
) -> Result<(cri::PodSandboxConfig, Vec<dns::Warning>), FqdnTooLongError> {
    let PodSpec {
        security_context,
        // Read by the other modules of `translate`.
        containers: _,
        init_containers: _,
        ephemeral_containers: _,
        dns_config: _,
        dns_policy: _,
        enable_service_links: _,
        host_aliases: _,
        host_ipc: _,
        host_network: _,
        host_pid: _,
        host_users: _,
        hostname: _,
        hostname_override: _,
        set_hostname_as_fqdn: _,
        share_process_namespace: _,
        subdomain: _,
        overhead: _,
        resources: _,
        // Handled by `pod`.
        active_deadline_seconds: _,
        image_pull_secrets: _,
        readiness_gates: _,
        restart_policy: _,
        runtime_class_name: _,
        termination_grace_period_seconds: _,
        // Handled by `admission`, which refuses the last.
        affinity: _,
        node_name: _,
        node_selector: _,
        os: _,
        priority: _,
        tolerations: _,
        resource_claims: _,
        // Handled by `volumes`.
        service_account_name: _,
        volumes: _,
        // Handled by the API server and the scheduler.
        automount_service_account_token: _,
        preemption_policy: _,
        priority_class_name: _,
        eviction_responders: _,
        scheduler_name: _,
        scheduling_group: _,
        scheduling_gates: _,
        service_account: _,
        topology_spread_constraints: _,
    } = pod.pod_spec();
    let (dns_config, warnings) =
        dns::config(pod, host.config, host.node_ips, options.host_resolv_conf);
    let sysctls = security_context
        .iter()
        .flat_map(|context| context.sysctls.iter().flatten());
    let config = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: pod.pod_name().to_owned(),
            uid: pod.pod_uid().to_string(),
            namespace: pod.pod_namespace().to_owned(),
            attempt: options.attempt,
        }),
        hostname: if pod.uses_host_network() {
            String::new()
        } else {
            hosts::kernel_hostname(pod, &host.config.cluster_domain)?
        },
        log_directory: PodLogDirectory::new(&host.config.pod_logs_dir, pod)
            .path()
            .display()
            .to_string(),
        dns_config: Some(dns_config),
        port_mappings: port_mappings(pod),
        labels: pod
            .metadata
            .labels
            .clone()
            .into_iter()
            .flatten()
            .chain(pod_labels(pod))
            .collect(),
        annotations: pod
            .metadata
            .annotations
            .clone()
            .into_iter()
            .flatten()
            .collect(),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent: options.cgroup_parent.to_owned(),
            security_context: Some(security::sandbox(pod, options.id_mapping)),
            // The pod's own values come last, and so win.
            sysctls: super::sysctls::defaults(pod, host.config)
                .chain(sysctls.map(|sysctl| {
                    (
                        crate::spec::normalize_sysctl_name(&sysctl.name),
                        sysctl.value.clone(),
                    )
                }))
                .collect(),
            overhead: Some(resources::overhead(pod, host)),
            resources: Some(resources::sandbox(pod, host, options.lifts_cpu_quota)),
        }),
    };
    Ok((config, warnings))
}

/// The labels that say which pod a sandbox or container belongs to.
pub(super) fn pod_labels(pod: &Pod) -> impl Iterator<Item = (String, String)> {
    let labels = [
        (labels::POD_NAME, pod.pod_name().to_owned()),
        (labels::POD_NAMESPACE, pod.pod_namespace().to_owned()),
        (labels::POD_UID, pod.pod_uid().to_string()),
    ];
    labels
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value))
}

fn port_mappings(pod: &Pod) -> Vec<cri::PortMapping> {
    let mut mappings = Vec::new();
    // Sidecars' ports are mapped too. Upstream reserves them, but does not map them.
    for port in pod
        .sidecar_and_regular_containers()
        .flat_map(|container| container.ports.iter().flatten())
    {
        let ContainerPort {
            container_port,
            host_ip,
            host_port,
            protocol,
            name: _,
        } = port;
        let protocol = protocol
            .as_deref()
            .and_then(cri::Protocol::from_str_name)
            .unwrap_or(cri::Protocol::Tcp);
        let mapping = cri::PortMapping {
            protocol: protocol.into(),
            container_port: *container_port,
            host_port: host_port.unwrap_or(0),
            host_ip: host_ip.clone().unwrap_or_default(),
        };
        if !mappings.contains(&mapping) {
            mappings.push(mapping);
        }
    }
    mappings
}
