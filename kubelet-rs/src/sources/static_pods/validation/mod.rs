//! The checks of upstream's `ValidatePodSpec` that the node relies on, for a pod that no API server has seen.

mod container;

use std::collections::HashSet;
use std::net::IpAddr;

use component::document::ErrorKind;
use k8s_openapi::api::core::v1::{HostPathVolumeSource, Pod, PodSpec, Volume};

use crate::runtime::translate::environment;
use crate::runtime::translate::hosts::MAX_KERNEL_HOSTNAME_LENGTH;
use crate::spec::api_values::StringEnum;
use crate::spec::pod_fields::{DnsPolicy, PULL_POLICIES, RestartPolicy};
use crate::spec::validation::{has_backsteps, is_dns_label, is_dns_subdomain};
use crate::spec::{PodExt, is_sidecar};

const NO_API_OBJECTS: &str = "a static pod may not refer to API objects";
const UNIQUE_LABEL: &str = "must be a DNS label, and unique in the pod";

pub(super) fn validate(pod: &Pod) -> Result<(), ErrorKind> {
    let spec = pod.pod_spec();
    require(
        is_dns_label(pod.pod_namespace()),
        "metadata.namespace",
        "must be a DNS label",
    )?;
    require(
        !spec.containers.is_empty(),
        "spec.containers",
        "a pod needs at least one",
    )?;
    require(
        spec.ephemeral_containers.is_none(),
        "spec.ephemeralContainers",
        "a static pod cannot have any",
    )?;
    one_of(
        &spec.restart_policy,
        "spec.restartPolicy",
        RestartPolicy::NAMES,
    )?;
    one_of(&spec.dns_policy, "spec.dnsPolicy", DnsPolicy::NAMES)?;
    validate_hostnames_and_dns(spec)?;
    validate_host_namespaces(spec)?;

    let mut volumes = HashSet::new();
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        let field = format!("spec.volumes[{index}]");
        require(
            is_dns_label(&volume.name) && volumes.insert(volume.name.as_str()),
            &format!("{field}.name"),
            UNIQUE_LABEL,
        )?;
        if let Some(source) = &volume.host_path {
            validate_host_path(source, &format!("{field}.hostPath"))?;
        }
        if let Some(source) = &volume.image {
            let field = |name: &str| format!("{field}.image.{name}");
            require(
                non_empty(&source.reference).is_some(),
                &field("reference"),
                "is required",
            )?;
            one_of(&source.pull_policy, &field("pullPolicy"), PULL_POLICIES)?;
        }
    }
    let mut names = HashSet::new();
    for (list, containers) in [
        ("initContainers", pod.init_containers()),
        ("containers", &spec.containers),
    ] {
        for (index, container) in containers.iter().enumerate() {
            let field = format!("spec.{list}[{index}]");
            require(
                is_dns_label(&container.name) && names.insert(&container.name),
                &format!("{field}.name"),
                UNIQUE_LABEL,
            )?;
            container::validate(container, &field, spec, &volumes)?;
        }
    }
    for (index, container) in pod.init_containers().iter().enumerate() {
        require(
            is_sidecar(container)
                || (container.lifecycle.is_none() && container::probes(container).next().is_none()),
            &format!("spec.initContainers[{index}]"),
            "may have probes and hooks only with restartPolicy Always",
        )?;
    }
    container::validate_host_ports(pod)
}

/// The rule of the `PreventStaticPodAPIReferences` gate.
pub(super) fn forbid_api_references(pod: &Pod) -> Result<(), ErrorKind> {
    let spec = pod.pod_spec();
    let account = spec.service_account_name.as_deref().unwrap_or_default();
    require(
        account.is_empty(),
        "spec.serviceAccountName",
        NO_API_OBJECTS,
    )?;
    require(
        spec.image_pull_secrets.iter().flatten().next().is_none(),
        "spec.imagePullSecrets",
        NO_API_OBJECTS,
    )?;
    require(
        spec.resource_claims.iter().flatten().next().is_none(),
        "spec.resourceClaims",
        NO_API_OBJECTS,
    )?;
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        let field = format!("spec.volumes[{index}]");
        require(!refers_to_api_object(volume), &field, NO_API_OBJECTS)?;
    }
    for (list, containers) in [
        ("initContainers", pod.init_containers()),
        ("containers", &spec.containers),
    ] {
        for (index, container) in containers.iter().enumerate() {
            require(
                environment::references(container).next().is_none(),
                &format!("spec.{list}[{index}].env"),
                NO_API_OBJECTS,
            )?;
        }
    }
    Ok(())
}

/// Checks the names and addresses that are written into the pod's `/etc/hosts` and `resolv.conf`.
fn validate_hostnames_and_dns(spec: &PodSpec) -> Result<(), ErrorKind> {
    for (field, name) in [
        ("spec.hostname", &spec.hostname),
        ("spec.subdomain", &spec.subdomain),
    ] {
        require(
            non_empty(name).is_none_or(is_dns_label),
            field,
            "must be a DNS label",
        )?;
    }
    if let Some(name) = &spec.hostname_override {
        require(
            is_dns_subdomain(name) && name.len() <= MAX_KERNEL_HOSTNAME_LENGTH,
            "spec.hostnameOverride",
            "must be a DNS name of at most 64 characters",
        )?;
        require(
            ![spec.host_network, spec.set_hostname_as_fqdn].contains(&Some(true)),
            "spec.hostnameOverride",
            "cannot be set with hostNetwork or setHostnameAsFQDN",
        )?;
    }
    for (index, alias) in spec.host_aliases.iter().flatten().enumerate() {
        let field = format!("spec.hostAliases[{index}]");
        require(
            is_ip_address(&alias.ip),
            &format!("{field}.ip"),
            "must be an IP address",
        )?;
        require(
            alias
                .hostnames
                .iter()
                .flatten()
                .all(|name| is_dns_subdomain(name)),
            &format!("{field}.hostnames"),
            "must be DNS names in lower case",
        )?;
    }
    let servers = spec
        .dns_config
        .as_ref()
        .and_then(|config| config.nameservers.as_ref());
    require(
        DnsPolicy::of(spec) != Some(DnsPolicy::None)
            || servers.is_some_and(|servers| !servers.is_empty()),
        "spec.dnsConfig",
        "needs a name server when dnsPolicy is None",
    )
}

fn validate_host_namespaces(spec: &PodSpec) -> Result<(), ErrorKind> {
    let shares_with_host = [spec.host_network, spec.host_pid, spec.host_ipc].contains(&Some(true));
    require(
        spec.host_users != Some(false) || !shares_with_host,
        "spec.hostUsers",
        "cannot be false with hostNetwork, hostPID or hostIPC",
    )?;
    require(
        spec.share_process_namespace != Some(true) || spec.host_pid != Some(true),
        "spec.shareProcessNamespace",
        "cannot be true with hostPID",
    )
}

fn validate_host_path(source: &HostPathVolumeSource, field: &str) -> Result<(), ErrorKind> {
    require(
        !source.path.is_empty() && !has_backsteps(&source.path),
        &format!("{field}.path"),
        "is required, and must not contain '..'",
    )?;
    one_of(
        &source.type_,
        &format!("{field}.type"),
        &[
            "Directory",
            "DirectoryOrCreate",
            "File",
            "FileOrCreate",
            "Socket",
            "CharDevice",
            "BlockDevice",
        ],
    )
}

/// Also accepts IPv4 octets with leading zeros, which the API allows and the standard library does not.
fn is_ip_address(text: &str) -> bool {
    let is_octet =
        |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) && part.parse::<u8>().is_ok();
    text.parse::<IpAddr>().is_ok()
        || (text.split('.').count() == 4 && text.split('.').all(is_octet))
}

/// The API treats an empty string as unset.
fn non_empty(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

fn refers_to_api_object(volume: &Volume) -> bool {
    let mut projections = volume
        .projected
        .iter()
        .flat_map(|projected| projected.sources.iter().flatten());
    volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.csi.is_some()
        || projections.any(|source| source.downward_api.is_none())
}

fn one_of(text: &Option<String>, field: &str, allowed: &[&str]) -> Result<(), ErrorKind> {
    require(
        non_empty(text).is_none_or(|text| allowed.contains(&text)),
        field,
        &format!("must be one of {}", allowed.join(", ")),
    )
}

pub(super) fn require(condition: bool, field: &str, cause: &str) -> Result<(), ErrorKind> {
    if condition {
        Ok(())
    } else {
        Err(invalid(field, cause))
    }
}

fn invalid(field: &str, cause: &str) -> ErrorKind {
    ErrorKind::Field {
        field: field.to_owned(),
        cause: cause.to_owned(),
    }
}
