//! The sysctls of a pod's sandbox that come from `defaultPodSysctls`.

use k8s_openapi::api::core::v1::Pod;

use crate::config::{Config, SysctlNamespace};
use crate::spec::{PodExt, normalize_sysctl_name};

/// Leaves out those of a namespace that the pod shares with the host, since they would change the host.
pub(super) fn defaults(pod: &Pod, config: &Config) -> impl Iterator<Item = (String, String)> {
    let spec = pod.pod_spec();
    let has_own = move |namespace| match namespace {
        SysctlNamespace::Network | SysctlNamespace::Uts => !pod.uses_host_network(),
        SysctlNamespace::Ipc => spec.host_ipc != Some(true),
        SysctlNamespace::User => spec.host_users == Some(false),
    };
    let all = config.default_pod_sysctls.iter();
    all.map(|(name, value)| (normalize_sysctl_name(name), value.clone()))
        .filter(move |(name, _)| SysctlNamespace::of(name).is_some_and(has_own))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_default_applies_only_in_a_namespace_of_the_pods_own() {
        let config = Config::for_test_in(
            "1.37",
            "featureGates: {DefaultPodSysctls: true}
defaultPodSysctls: {net/a: 1, kernel.sem: 1, kernel.domainname: a, user.a: 1}",
        );
        let names = |spec: Value| {
            let pod = from_value(json!({"spec": spec})).unwrap();
            Vec::from_iter(defaults(&pod, &config).map(|(name, _)| name)).join(" ")
        };
        assert_eq!(names(json!({})), "kernel.domainname kernel.sem net.a");
        assert_eq!(names(json!({"hostNetwork": true})), "kernel.sem");
        assert_eq!(
            names(json!({"hostIPC": true, "hostUsers": false})),
            "kernel.domainname net.a user.a"
        );
    }
}
