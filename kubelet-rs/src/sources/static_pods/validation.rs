//! The checks of upstream's `ValidatePodSpec` that the node relies on, for a pod that no API server has seen.

use std::collections::HashSet;
use std::net::IpAddr;

use component::document::ErrorKind;
use k8s_openapi::api::core::v1::{Container, HostPathVolumeSource, Pod, PodSpec, Probe, Volume};

use crate::quantity::{self, Quantity};
use crate::runtime::translate::environment;
use crate::runtime::translate::hosts::MAX_KERNEL_HOSTNAME_LENGTH;
use crate::spec::api_values::StringEnum;
use crate::spec::pod_fields::{
    DnsPolicy, ExitCodesOperator, MountPropagation, RestartAction, RestartPolicy, UriScheme,
};
use crate::spec::validation::{has_backsteps, is_descending_path, is_dns_label, is_dns_subdomain};
use crate::spec::{PodExt, is_sidecar};

const NO_API_OBJECTS: &str = "a static pod may not refer to API objects";
const UNIQUE_LABEL: &str = "must be a DNS label, and unique in the pod";
const PULL_POLICIES: &[&str] = &["Always", "IfNotPresent", "Never"];
const MAX_RESTART_RULES: usize = 20;
const MAX_EXIT_CODES: usize = 255;
const PORT_RANGE: &str = "must be between 1 and 65535";

#[derive(Clone, Copy, PartialEq)]
enum ProbeType {
    Liveness,
    Readiness,
    Startup,
}

impl ProbeType {
    fn field_name(self) -> &'static str {
        match self {
            Self::Liveness => "livenessProbe",
            Self::Readiness => "readinessProbe",
            Self::Startup => "startupProbe",
        }
    }
}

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
            validate_container(container, &field)?;
            validate_restart_rules(container, &field)?;
            validate_mounts(container, &field, &volumes)?;
            validate_env_files(container, &field, spec)?;
            validate_ports(container, &field)?;
            validate_resources(container, &field)?;
        }
    }
    for (index, container) in pod.init_containers().iter().enumerate() {
        require(
            is_sidecar(container)
                || (container.lifecycle.is_none() && probes(container).next().is_none()),
            &format!("spec.initContainers[{index}]"),
            "may have probes and hooks only with restartPolicy Always",
        )?;
    }
    validate_host_ports(pod)
}

/// Checks the names and addresses that are written into the pod's `/etc/hosts` and `resolv.conf`.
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

fn validate_restart_rules(container: &Container, field: &str) -> Result<(), ErrorKind> {
    let policy = &container.restart_policy;
    let rules = container
        .restart_policy_rules
        .as_deref()
        .unwrap_or_default();
    let policy_field = format!("{field}.restartPolicy");
    one_of(policy, &policy_field, RestartPolicy::NAMES)?;
    require(
        rules.is_empty() || policy.is_some(),
        &policy_field,
        "is required with restartPolicyRules",
    )?;
    for (index, rule) in rules.iter().enumerate() {
        let field = format!("{field}.restartPolicyRules[{index}]");
        require(
            index < MAX_RESTART_RULES,
            &field,
            "is one too many: the limit is 20",
        )?;
        let is_known = RestartAction::parse(&rule.action).is_some();
        require(
            is_known,
            &format!("{field}.action"),
            "must be Restart or RestartAllContainers",
        )?;
        let is_valid = rule.exit_codes.as_ref().is_some_and(|codes| {
            ExitCodesOperator::parse(&codes.operator).is_some()
                && codes.values.iter().flatten().count() <= MAX_EXIT_CODES
        });
        require(
            is_valid,
            &format!("{field}.exitCodes"),
            "needs the operator In or NotIn, and at most 255 values",
        )?;
    }
    Ok(())
}

fn validate_container(container: &Container, field: &str) -> Result<(), ErrorKind> {
    let field = |name: &str| format!("{field}.{name}");
    require(
        container
            .image
            .as_ref()
            .is_some_and(|image| !image.is_empty()),
        &field("image"),
        "is required",
    )?;
    one_of(
        &container.image_pull_policy,
        &field("imagePullPolicy"),
        PULL_POLICIES,
    )?;
    let forbids_escalation = container
        .security_context
        .as_ref()
        .is_some_and(|context| context.allow_privilege_escalation == Some(false));
    require(
        !(forbids_escalation && is_privileged(container)),
        &field("securityContext"),
        "allowPrivilegeEscalation cannot be false in a privileged container",
    )?;
    probes(container)
        .try_for_each(|(kind, probe)| validate_probe(probe, kind, &field(kind.field_name())))
}

fn validate_env_files(container: &Container, field: &str, spec: &PodSpec) -> Result<(), ErrorKind> {
    let field = |name: &str| format!("{field}.env[].valueFrom.fileKeyRef.{name}");
    for selector in environment::file_references(container) {
        let mut volumes = spec.volumes.iter().flatten();
        require(
            volumes.any(|volume| volume.name == selector.volume_name && volume.empty_dir.is_some()),
            &field("volumeName"),
            "must name an emptyDir volume",
        )?;
        require(!selector.key.is_empty(), &field("key"), "is required")?;
        require(
            !selector.path.is_empty() && !has_backsteps(&selector.path),
            &field("path"),
            "is required, and must not contain '..'",
        )?;
    }
    Ok(())
}

fn validate_probe(probe: &Probe, kind: ProbeType, field: &str) -> Result<(), ErrorKind> {
    let handlers = [
        probe.exec.is_some(),
        probe.http_get.is_some(),
        probe.tcp_socket.is_some(),
        probe.grpc.is_some(),
    ];
    require(
        handlers.into_iter().filter(|is_set| *is_set).count() == 1,
        field,
        "needs exactly one of exec, httpGet, tcpSocket and grpc",
    )?;
    if let Some(request) = &probe.http_get {
        one_of(
            &request.scheme,
            &format!("{field}.httpGet.scheme"),
            UriScheme::NAMES,
        )?;
    }
    for (name, number) in [
        ("initialDelaySeconds", probe.initial_delay_seconds),
        ("timeoutSeconds", probe.timeout_seconds),
        ("periodSeconds", probe.period_seconds),
        ("successThreshold", probe.success_threshold),
        ("failureThreshold", probe.failure_threshold),
    ] {
        require(
            number.unwrap_or_default() >= 0,
            &format!("{field}.{name}"),
            "is negative",
        )?;
    }
    require(
        kind == ProbeType::Readiness || probe.success_threshold.unwrap_or_default() <= 1,
        &format!("{field}.successThreshold"),
        "must be 1",
    )
}

fn validate_mounts(
    container: &Container,
    field: &str,
    volumes: &HashSet<&str>,
) -> Result<(), ErrorKind> {
    let mut paths = HashSet::new();
    for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
        let field = |name: &str| format!("{field}.volumeMounts[{index}].{name}");
        require(
            volumes.contains(mount.name.as_str()),
            &field("name"),
            &format!("there is no volume {:?}", mount.name),
        )?;
        require(
            !mount.mount_path.is_empty() && paths.insert(&mount.mount_path),
            &field("mountPath"),
            "is required, and must be unique in the container",
        )?;
        let sub_path = non_empty(&mount.sub_path);
        let sub_path_expr = non_empty(&mount.sub_path_expr);
        require(
            sub_path.is_none() || sub_path_expr.is_none(),
            &field("subPath"),
            "cannot be set with subPathExpr",
        )?;
        require(
            sub_path.or(sub_path_expr).is_none_or(is_descending_path),
            &field("subPath"),
            "must be a relative path, and must not contain '..'",
        )?;
        one_of(
            &mount.mount_propagation,
            &field("mountPropagation"),
            MountPropagation::NAMES,
        )?;
        require(
            MountPropagation::of(mount) != Ok(MountPropagation::Bidirectional)
                || is_privileged(container),
            &field("mountPropagation"),
            "can be Bidirectional only in a privileged container",
        )?;
    }
    Ok(())
}

fn validate_ports(container: &Container, field: &str) -> Result<(), ErrorKind> {
    let is_port = |number: i32| u16::try_from(number).is_ok();
    for (index, port) in container.ports.iter().flatten().enumerate() {
        let field = |name: &str| format!("{field}.ports[{index}].{name}");
        require(
            port.container_port != 0 && is_port(port.container_port),
            &field("containerPort"),
            PORT_RANGE,
        )?;
        require(
            port.host_port.is_none_or(is_port),
            &field("hostPort"),
            PORT_RANGE,
        )?;
        one_of(&port.protocol, &field("protocol"), &["TCP", "UDP", "SCTP"])?;
    }
    Ok(())
}

fn validate_host_ports(pod: &Pod) -> Result<(), ErrorKind> {
    let mut used_ports = HashSet::new();
    for (position, container) in pod.pod_spec().containers.iter().enumerate() {
        for (index, port) in container.ports.iter().flatten().enumerate() {
            let Some(number) = port.host_port.filter(|number| *number != 0) else {
                continue;
            };
            let field = format!("spec.containers[{position}].ports[{index}].hostPort");
            require(
                !pod.uses_host_network() || number == port.container_port,
                &field,
                "must match containerPort with hostNetwork",
            )?;
            require(
                used_ports.insert((&port.protocol, non_empty(&port.host_ip), number)),
                &field,
                "is used twice",
            )?;
        }
    }
    Ok(())
}

fn validate_resources(container: &Container, field: &str) -> Result<(), ErrorKind> {
    let Some(resources) = &container.resources else {
        return Ok(());
    };
    let field = format!("{field}.resources");
    let parse = |name: &str, amount: &Quantity| -> Result<i64, ErrorKind> {
        let parsed = quantity::parse(&amount.0)
            .map_err(|error| invalid(&field, &format!("{name}: {error}")))?;
        require(parsed >= 0, &field, &format!("{name} is negative"))?;
        Ok(quantity::amount(name, amount))
    };
    // This covers every limit too, because a missing request defaults to its limit.
    for (name, request) in resources.requests.iter().flatten() {
        let request = parse(name, request)?;
        if let Some(limit) = resources
            .limits
            .as_ref()
            .and_then(|limits| limits.get(name))
        {
            require(
                request <= parse(name, limit)?,
                &format!("{field}.requests"),
                &format!("{name} is above its limit"),
            )?;
        }
    }
    Ok(())
}

fn probes(container: &Container) -> impl Iterator<Item = (ProbeType, &Probe)> {
    let probes = [
        (ProbeType::Liveness, &container.liveness_probe),
        (ProbeType::Readiness, &container.readiness_probe),
        (ProbeType::Startup, &container.startup_probe),
    ];
    probes
        .into_iter()
        .filter_map(|(kind, probe)| Some((kind, probe.as_ref()?)))
}

fn is_privileged(container: &Container) -> bool {
    container
        .security_context
        .as_ref()
        .is_some_and(|context| context.privileged == Some(true))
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
