//! Finds what a pod asks for that this node would otherwise ignore: a field that is not implemented, a field whose
//! feature gate is turned off, or a value that this build has never heard of.

use component::features::{Features, Gate};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use self::Rule::{Gated, GatedValue, OneOf, Refused};
use crate::spec::PodExt;
use crate::spec::api_values::StringEnum;
use crate::spec::pod_fields::{
    DnsPolicy, ExitCodesOperator, FsGroupChangePolicy, MountPropagation, PULL_POLICIES, ProcMount,
    RecursiveReadOnly, ResizeRestartPolicy, RestartAction, RestartPolicy, SecurityProfileType,
    SupplementalGroupsPolicy, TerminationMessagePolicy, TolerationOperator, UriScheme,
};
use crate::spec::resize::RESIZABLE_RESOURCES;

const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

enum Rule {
    Refused,
    OneOf(&'static [&'static str]),
    Gated(Gate),
    /// Only these values need the gate.
    GatedValue(&'static [&'static str], Gate),
}

/// A path passes through lists. In it, `containers` stands for all three kinds, and `*` for any field.
#[rustfmt::skip]
const RULES: &[(&str, Rule)] = &[
    ("containers.lifecycle.stopSignal", Refused),
    ("containers.*.httpGet.protocol", Refused),
    ("containers.lifecycle.*.httpGet.protocol", Refused),
    ("containers.*.grpc.mode", OneOf(&["Plaintext"])),

    ("hostUsers", GatedValue(&["false"], Gate::UserNamespacesSupport)),
    ("hostnameOverride", Gated(Gate::HostnameOverride)),
    ("containers.env.valueFrom.fileKeyRef", Gated(Gate::EnvFiles)),
    ("containers.restartPolicy", GatedValue(&["OnFailure", "Never"], Gate::ContainerRestartRules)),
    ("containers.restartPolicyRules", Gated(Gate::ContainerRestartRules)),
    ("containers.restartPolicyRules.action", GatedValue(&["RestartAllContainers"], Gate::RestartAllContainersOnContainerExits)),
    ("volumes.image", Gated(Gate::ImageVolume)),
    ("volumes.projected.sources.clusterTrustBundle", Gated(Gate::ClusterTrustBundleProjection)),
    ("volumes.projected.sources.podCertificate", Gated(Gate::PodCertificateRequest)),

    ("dnsPolicy", OneOf(DnsPolicy::NAMES)),
    ("restartPolicy", OneOf(RestartPolicy::NAMES)),
    ("securityContext.appArmorProfile.type", OneOf(SecurityProfileType::NAMES)),
    ("securityContext.fsGroupChangePolicy", OneOf(FsGroupChangePolicy::NAMES)),
    ("securityContext.seLinuxChangePolicy", OneOf(&["MountOption", "Recursive"])),
    ("securityContext.seccompProfile.type", OneOf(SecurityProfileType::NAMES)),
    ("securityContext.supplementalGroupsPolicy", OneOf(SupplementalGroupsPolicy::NAMES)),
    ("tolerations.operator", OneOf(TolerationOperator::NAMES)),
    ("containers.*.httpGet.scheme", OneOf(UriScheme::NAMES)),
    ("containers.imagePullPolicy", OneOf(PULL_POLICIES)),
    ("containers.lifecycle.*.httpGet.scheme", OneOf(UriScheme::NAMES)),
    ("containers.ports.protocol", OneOf(&["TCP", "UDP", "SCTP"])),
    ("containers.resizePolicy.resourceName", OneOf(&RESIZABLE_RESOURCES)),
    ("containers.resizePolicy.restartPolicy", OneOf(ResizeRestartPolicy::NAMES)),
    ("containers.restartPolicy", OneOf(RestartPolicy::NAMES)),
    ("containers.restartPolicyRules.action", OneOf(RestartAction::NAMES)),
    ("containers.restartPolicyRules.exitCodes.operator", OneOf(ExitCodesOperator::NAMES)),
    ("containers.securityContext.appArmorProfile.type", OneOf(SecurityProfileType::NAMES)),
    ("containers.securityContext.procMount", OneOf(ProcMount::NAMES)),
    ("containers.securityContext.seccompProfile.type", OneOf(SecurityProfileType::NAMES)),
    ("containers.terminationMessagePolicy", OneOf(TerminationMessagePolicy::NAMES)),
    ("containers.volumeMounts.mountPropagation", OneOf(MountPropagation::NAMES)),
    ("containers.volumeMounts.recursiveReadOnly", OneOf(RecursiveReadOnly::NAMES)),
    ("volumes.image.pullPolicy", OneOf(PULL_POLICIES)),
];

/// Returns a message that names the first such field.
pub(crate) fn unsupported_field(pod: &Pod, features: Features) -> Option<String> {
    let spec = json!(pod.pod_spec());
    let by_rule = RULES.iter().find_map(|(path, rule)| {
        let steps: Vec<_> = path.split('.').collect();
        let problem = find(&spec, &steps, &|value| rule.problem(value, features))?;
        Some(format!("spec{problem}"))
    });
    by_rule
        .or_else(|| unsupported_combination(pod, features).map(str::to_owned))
        .or_else(|| crate::volumes::unsupported_volume_in_pod(pod))
}

fn unsupported_combination(pod: &Pod, features: Features) -> Option<&'static str> {
    let status = pod.pod_status();
    let mut claimed = status
        .node_allocatable_resource_claim_statuses
        .iter()
        .flatten();
    // The scheduler has met a plain request by a claim, of which the spec says nothing.
    if status.extended_resource_claim_status.is_some()
        && features.is_turned_off(Gate::DRAExtendedResource)
    {
        Some(
            "status.extendedResourceClaimStatus needs the feature gate DRAExtendedResource, which is turned off on this node",
        )
    } else if claimed.next().is_some() {
        Some("status.nodeAllocatableResourceClaimStatuses is not supported by kubelet-rs")
    } else if pod.uses_host_network() && pod.pod_spec().host_users == Some(false) {
        Some("spec.hostUsers: false with spec.hostNetwork is not supported by kubelet-rs")
    } else {
        None
    }
}

impl Rule {
    /// The end of the message, after the field's path.
    fn problem(&self, value: &Value, features: Features) -> Option<String> {
        let text = || {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        let needs = |gate: Gate| {
            let message =
                || format!(" needs the feature gate {gate}, which is turned off on this node");
            features.is_turned_off(gate).then(message)
        };
        match self {
            _ if value == "" || value.as_array().is_some_and(Vec::is_empty) => None,
            Refused => Some(" is not supported by kubelet-rs".to_owned()),
            OneOf(known) if known.contains(&text().as_str()) => None,
            OneOf(_) => Some(format!(": {value} is not supported by kubelet-rs")),
            Gated(gate) => needs(*gate),
            GatedValue(values, gate) => needs(*gate).filter(|_| values.contains(&text().as_str())),
        }
    }
}

/// The first problem among the values at the end of `steps`, with their path before it.
fn find(value: &Value, steps: &[&str], check: &dyn Fn(&Value) -> Option<String>) -> Option<String> {
    let Some((step, rest)) = steps.split_first() else {
        return check(value);
    };
    if let Value::Array(items) = value {
        let mut items = items.iter().enumerate();
        return items
            .find_map(|(index, item)| Some(format!("[{index}]{}", find(item, steps, check)?)));
    }
    let is_match = |name: &str| match *step {
        "*" => true,
        "containers" => CONTAINER_LISTS.contains(&name),
        _ => name == *step,
    };
    let mut fields = value.as_object()?.iter().filter(|(name, _)| is_match(name));
    fields.find_map(|(name, field)| Some(format!(".{name}{}", find(field, rest, check)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(pod: Value, features: Features) -> String {
        unsupported_field(&serde_json::from_value(pod).unwrap(), features).unwrap_or_default()
    }

    #[test]
    fn the_message_names_the_field_and_its_value() {
        for (pod, expected) in [
            (
                json!({"spec": {"containers": [{}, {"lifecycle": {"stopSignal": "SIGINT"}}]}}),
                "spec.containers[1].lifecycle.stopSignal is not supported by kubelet-rs",
            ),
            (
                json!({"spec": {"initContainers": [{"startupProbe": {"grpc": {"port": 1, "mode": "TLS"}}}]}}),
                r#"spec.initContainers[0].startupProbe.grpc.mode: "TLS" is not supported by kubelet-rs"#,
            ),
            (
                json!({"status": {"nodeAllocatableResourceClaimStatuses": [{"resourceClaimName": "cpu"}]}}),
                "status.nodeAllocatableResourceClaimStatuses is not supported by kubelet-rs",
            ),
            (
                json!({"spec": {"containers": [{"lifecycle": {"stopSignal": ""}}], "nodeSelector": {"restartPolicy": "Odd"}}}),
                "",
            ),
        ] {
            assert_eq!(problem(pod, Features::default()), expected);
        }
    }

    #[test]
    fn a_field_is_refused_only_if_its_gate_is_turned_off_by_name() {
        let pod = |policy| json!({"spec": {"initContainers": [{"restartPolicy": policy}]}});
        let turned_off = Features::default().with(Gate::ContainerRestartRules, false);
        assert_eq!(problem(pod("Never"), Features::default()), "");
        assert_eq!(problem(pod("Always"), turned_off), "", "it is a sidecar");
        assert_eq!(
            problem(pod("Never"), turned_off),
            "spec.initContainers[0].restartPolicy needs the feature gate ContainerRestartRules, \
             which is turned off on this node"
        );
    }

    #[test]
    fn a_claim_for_an_extended_resource_is_refused_only_if_its_gate_is_turned_off() {
        let pod = json!({"status": {"extendedResourceClaimStatus": {"resourceClaimName": "gpu"}}});
        let turned_off = Features::default().with(Gate::DRAExtendedResource, false);
        assert_eq!(problem(pod.clone(), Features::default()), "");
        assert!(problem(pod, turned_off).contains("DRAExtendedResource"));
    }

    /// The paths are text, so this shows that none is misspelt: the API's types keep a value that is put there.
    #[test]
    fn each_rule_names_a_field_of_the_api() {
        let lists = [
            "containers",
            "env",
            "ports",
            "resizePolicy",
            "restartPolicyRules",
            "sources",
            "tolerations",
            "volumeMounts",
            "volumes",
        ];
        for (path, rule) in RULES {
            let named = path
                .replace("lifecycle.*", "lifecycle.preStop")
                .replace('*', "livenessProbe");
            let leaves = [json!("Odd"), json!(true), json!({})];
            let is_kept = leaves.into_iter().any(|leaf| {
                let spec = named.rsplit('.').fold(leaf, |inner, step| {
                    json!({step: if lists.contains(&step) { json!([inner]) } else { inner }})
                });
                let steps: Vec<_> = path.split('.').collect();
                serde_json::from_value::<Pod>(json!({"spec": spec})).is_ok_and(|pod| {
                    find(&json!(pod.spec), &steps, &|_| Some(String::new())).is_some()
                })
            });
            assert!(is_kept, "{path}");
            if let OneOf(_) = rule {
                assert!(rule.problem(&json!("Odd"), Features::default()).is_some());
            }
        }
    }
}
