//! The configuration of a pod's sandbox.

use k8s_openapi::api::core::v1::{ContainerPort, Pod, PodSpec};

use super::{Host, dns, hosts, resources, security, strings};
use crate::runtime::{cri, labels};
use crate::spec::{LogFolder, PodExt};

/// What the node has chosen or found for a sandbox.
pub(crate) struct Placement<'a> {
    pub(crate) attempt: u32,
    pub(crate) cgroup: &'a str,
    pub(crate) host_resolv_conf: &'a str,
    pub(crate) user_ids: Option<cri::IdMapping>,
}

/// The configuration, and warnings about what had to be left out of it.
pub(crate) fn sandbox(
    pod: &Pod,
    host: Host<'_>,
    placement: &Placement<'_>,
) -> Result<(cri::PodSandboxConfig, Vec<dns::Warning>), String> {
    let PodSpec {
        security_context,
        // Read by the modules beside this one.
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
        set_hostname_as_fqdn: _,
        share_process_namespace: _,
        subdomain: _,
        overhead: _,
        resources: _,
        // The pod task's.
        active_deadline_seconds: _,
        image_pull_secrets: _,
        readiness_gates: _,
        restart_policy: _,
        runtime_class_name: _,
        termination_grace_period_seconds: _,
        // Admission's, which refuses the last two.
        affinity: _,
        node_name: _,
        node_selector: _,
        os: _,
        priority: _,
        tolerations: _,
        hostname_override: _,
        resource_claims: _,
        // The volumes'.
        service_account_name: _,
        volumes: _,
        // The API server's and the scheduler's.
        automount_service_account_token: _,
        preemption_policy: _,
        priority_class_name: _,
        scheduler_name: _,
        scheduling_gates: _,
        service_account: _,
        topology_spread_constraints: _,
    } = pod.pod_spec();
    let (dns_config, warnings) =
        dns::config(pod, host.config, host.ips, placement.host_resolv_conf);
    let sysctls = security_context
        .iter()
        .flat_map(|context| context.sysctls.iter().flatten());
    let config = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata {
            name: pod.pod_name().to_owned(),
            uid: pod.pod_uid().to_owned(),
            namespace: pod.pod_namespace().to_owned(),
            attempt: placement.attempt,
        }),
        hostname: if pod.uses_host_network() {
            String::new()
        } else {
            hosts::kernel_hostname(pod, &host.config.cluster_domain)?
        },
        log_directory: LogFolder::new(&host.config.pod_logs_dir, pod)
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
            .chain(identity(pod))
            .collect(),
        annotations: pod
            .metadata
            .annotations
            .clone()
            .into_iter()
            .flatten()
            .collect(),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent: placement.cgroup.to_owned(),
            security_context: Some(security::sandbox(pod, placement.user_ids)),
            sysctls: sysctls
                .map(|sysctl| {
                    (
                        crate::spec::dotted_sysctl(&sysctl.name),
                        sysctl.value.clone(),
                    )
                })
                .collect(),
            overhead: Some(resources::overhead(pod, host)),
            resources: Some(resources::sandbox(pod, host)),
        }),
        windows: None,
    };
    Ok((config, warnings))
}

pub(super) fn identity(pod: &Pod) -> impl Iterator<Item = (String, String)> {
    strings([
        (labels::POD_NAME, pod.pod_name()),
        (labels::POD_NAMESPACE, pod.pod_namespace()),
        (labels::POD_UID, pod.pod_uid()),
    ])
}

fn port_mappings(pod: &Pod) -> Vec<cri::PortMapping> {
    let mut mappings = Vec::new();
    // Upstream leaves out the sidecars' ports, though it reserves them.
    for port in pod
        .lasting_containers()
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
