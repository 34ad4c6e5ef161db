//! Checks that the node supports and allows a pod's sysctls, operating system and security settings.

use component::features::Release;
use k8s_openapi::api::core::v1::Pod;

use super::rejection::{Rejection, reject};
use crate::config::Config;
use crate::machine::Machine;
use crate::node::NodeState;
use crate::spec::api_values::RejectionReason;
use crate::spec::pod_fields::{SecurityProfileType, SupplementalGroupsPolicy};
use crate::spec::{PodExt, normalize_sysctl_name};

const SAFE_SYSCTLS: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];
const SAFE_SYSCTLS_FROM_1_37: [&str; 2] = [
    "net.ipv4.tcp_notsent_lowat",
    "net.ipv4.tcp_slow_start_after_idle",
];
const IPC_SYSCTL_PREFIXES: [&str; 4] = ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."];

pub(super) fn check(
    pod: &Pod,
    config: &Config,
    machine: &Machine,
    node_state: &NodeState,
) -> Result<(), Rejection> {
    let spec = pod.pod_spec();
    // In upstream's order, so that a pod with two faults is refused for the same one.
    for sysctl in spec
        .security_context
        .iter()
        .flat_map(|context| context.sysctls.iter().flatten())
    {
        check_sysctl(&normalize_sysctl_name(&sysctl.name), pod, config)?;
    }
    if pod
        .metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get("kubernetes.io/os"))
        .is_some_and(|os| os != "linux")
    {
        return reject(
            RejectionReason::PodOSSelectorNodeLabelDoesNotMatch,
            "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label",
        );
    }
    if spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        return reject(
            RejectionReason::PodOSNotSupported,
            "Failed to admit pod as the OS field doesn't match node OS",
        );
    }
    let groups_policy = spec
        .security_context
        .as_ref()
        .and_then(SupplementalGroupsPolicy::of);
    if groups_policy == Some(SupplementalGroupsPolicy::Strict)
        && !node_state.runtime.has_supplemental_groups_policy
    {
        return reject(
            RejectionReason::SupplementalGroupsPolicyNotSupported,
            "SupplementalGroupsPolicy=Strict is not supported in this node",
        );
    }
    if needs_apparmor(pod) && !machine.has_apparmor {
        return reject(
            RejectionReason::AppArmor,
            "Cannot enforce AppArmor: AppArmor is not enabled on the host",
        );
    }
    Ok(())
}

fn needs_apparmor(pod: &Pod) -> bool {
    let pod_profile = pod
        .pod_spec()
        .security_context
        .iter()
        .map(|context| &context.app_armor_profile);
    let container_profiles = pod
        .init_and_regular_containers()
        .flat_map(|container| &container.security_context)
        .map(|context| &context.app_armor_profile);
    let mut annotations = pod.metadata.annotations.iter().flatten();
    pod_profile
        .chain(container_profiles)
        .flatten()
        .any(|profile| {
            SecurityProfileType::parse(&profile.type_) != Some(SecurityProfileType::Unconfined)
        })
        || annotations.any(|(key, value)| {
            key.starts_with("container.apparmor.security.beta.kubernetes.io/")
                && value != "unconfined"
        })
}

fn check_sysctl(name: &str, pod: &Pod, config: &Config) -> Result<(), Rejection> {
    let allows = |pattern: &String| {
        let pattern = normalize_sysctl_name(pattern);
        pattern
            .strip_suffix('*')
            .map_or(pattern == name, |prefix| name.starts_with(prefix))
    };
    let is_network = name.starts_with("net.");
    let is_ipc = IPC_SYSCTL_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix));
    let is_safe = SAFE_SYSCTLS.contains(&name)
        || (config.features.release >= Release::V1_37 && SAFE_SYSCTLS_FROM_1_37.contains(&name));
    let problem = if !(is_network || is_ipc)
        || !(is_safe || config.allowed_unsafe_sysctls.iter().any(allows))
    {
        "not allowlisted"
    } else if is_network && pod.uses_host_network() {
        "not allowed with host Net enabled"
    } else if is_ipc && pod.pod_spec().host_ipc == Some(true) {
        "not allowed with host IPC enabled"
    } else {
        return Ok(());
    };
    reject(
        RejectionReason::SysctlForbidden,
        format!("forbidden sysctl: {name:?} {problem}"),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_sysctl_must_be_allowed_and_stay_in_the_pods_namespaces() {
        let mut config = Config::for_test(&[]);
        config.allowed_unsafe_sysctls = vec!["net/core/*".to_owned(), "vm.*".to_owned()];
        let on_host = from_value(json!({"spec": {"hostNetwork": true}})).unwrap();
        let passes = |name, pod: &Pod| check_sysctl(name, pod, &config).is_ok();
        assert!(
            passes("net.core.somaxconn", &Pod::default())
                && passes("kernel.shm_rmid_forced", &on_host)
        );
        assert!(
            !passes("net.core.somaxconn", &on_host) && !passes("kernel.msgmax", &Pod::default())
        );
        assert!(!passes("vm.swappiness", &Pod::default()));
    }

    #[test]
    fn two_more_sysctls_are_safe_from_1_37() {
        for name in [
            "net.ipv4.tcp_notsent_lowat",
            "net.ipv4.tcp_slow_start_after_idle",
        ] {
            let passes = ["1.36", "1.37"].map(|release| {
                let config = Config::for_test(&["--emulated-version", release]);
                check_sysctl(name, &Pod::default(), &config).is_ok()
            });
            assert_eq!(passes, [false, true], "{name}");
        }
    }
}
