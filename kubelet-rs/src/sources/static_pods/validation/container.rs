//! The checks of one container.

use std::collections::HashSet;

use component::document::ErrorKind;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, Probe};

use super::{PULL_POLICIES, invalid, non_empty, one_of, require};
use crate::quantity::{self, Quantity};
use crate::runtime::translate::environment;
use crate::spec::PodExt;
use crate::spec::api_values::StringEnum;
use crate::spec::pod_fields::{
    ExitCodesOperator, MountPropagation, RestartAction, RestartPolicy, UriScheme,
};
use crate::spec::validation::{has_backsteps, is_descending_path};

const MAX_RESTART_RULES: usize = 20;
const MAX_EXIT_CODES: usize = 255;
const PORT_RANGE: &str = "must be between 1 and 65535";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProbeType {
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

pub(super) fn validate(
    container: &Container,
    field: &str,
    spec: &PodSpec,
    volumes: &HashSet<&str>,
) -> Result<(), ErrorKind> {
    validate_container(container, field)?;
    validate_restart_rules(container, field)?;
    validate_mounts(container, field, volumes)?;
    validate_env_files(container, field, spec)?;
    validate_ports(container, field)?;
    validate_resources(container, field)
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

pub(super) fn validate_host_ports(pod: &Pod) -> Result<(), ErrorKind> {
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

pub(super) fn probes(container: &Container) -> impl Iterator<Item = (ProbeType, &Probe)> {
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
