//! The rules that a type cannot hold: ranges, and settings that depend on each other.

use std::time::Duration;

use super::Config;
use crate::quantity;

/// The key of a setting, and what is wrong with it.
type Violation = (&'static str, String);

const EVICTION_SIGNALS: [&str; 9] = [
    "memory.available",
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];

/// The labels in Kubernetes' own namespaces that a node may give itself, besides those under `kubelet.` and `node.`.
const OWN_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
];

pub(super) fn validate(config: &Config) -> Result<(), Violation> {
    [node, identity, ranges, shutdown, reservations, eviction]
        .iter()
        .try_for_each(|rules| rules(config))
}

fn require(holds: bool, key: &'static str, cause: impl Into<String>) -> Result<(), Violation> {
    if holds {
        Ok(())
    } else {
        Err((key, cause.into()))
    }
}

fn node(config: &Config) -> Result<(), Violation> {
    let is_dual_stack = matches!(config.node_ips[..], [first, second]
        if first.is_ipv4() != second.is_ipv4() && !first.is_unspecified() && !second.is_unspecified());
    require(
        config.node_ips.len() < 2 || is_dual_stack,
        "node-ip",
        "must be one address, or one of each family",
    )?;
    for label in config.node_labels.keys() {
        require(
            may_label_itself(label),
            "node-labels",
            format!("a node may not give itself the label {label}"),
        )?;
    }
    for taint in &config.register_with_taints {
        let known =
            ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&taint.effect.as_str());
        let cause =
            "each taint needs a key, and the effect NoSchedule, PreferNoSchedule or NoExecute";
        require(known && !taint.key.is_empty(), "registerWithTaints", cause)?;
    }
    let is_range = |text: &str| text.trim().parse::<ipnet::IpNet>().is_ok();
    let ranges_parse = config
        .pod_cidr
        .iter()
        .flat_map(|ranges| ranges.split(','))
        .all(is_range);
    require(
        ranges_parse,
        "podCIDR",
        "must be an address range such as 10.244.0.0/24",
    )
}

fn may_label_itself(label: &str) -> bool {
    let Some((namespace, _)) = label.split_once('/') else {
        return true;
    };
    let under = |domain: &str| {
        namespace
            .strip_suffix(domain)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    let reserved = under("kubernetes.io") || under("k8s.io");
    !reserved
        || under("kubelet.kubernetes.io")
        || under("node.kubernetes.io")
        || OWN_LABELS.contains(&label)
}

fn identity(config: &Config) -> Result<(), Violation> {
    let paired = config.tls_cert_file.is_some() == config.tls_private_key_file.is_some();
    require(
        paired,
        "tlsCertFile",
        "tlsCertFile and tlsPrivateKeyFile must be given together",
    )?;
    let has_cluster = config.kubeconfig.is_some();
    require(
        has_cluster || config.bootstrap_kubeconfig.is_none(),
        "bootstrap-kubeconfig",
        "needs --kubeconfig",
    )?;
    require(
        has_cluster || !config.server_tls_bootstrap,
        "serverTLSBootstrap",
        "needs --kubeconfig",
    )?;
    let may_rotate = config
        .feature_gates
        .enabled("RotateKubeletServerCertificate");
    let cause = "needs the feature gate RotateKubeletServerCertificate";
    require(
        may_rotate || !config.server_tls_bootstrap,
        "serverTLSBootstrap",
        cause,
    )
}

fn ranges(config: &Config) -> Result<(), Violation> {
    let periods = [
        (
            "nodeStatusUpdateFrequency",
            config.node_status_update_frequency,
        ),
        (
            "nodeStatusReportFrequency",
            config.node_status_report_frequency,
        ),
        ("runtimeRequestTimeout", config.runtime_request_timeout),
        (
            "containerLogMonitorInterval",
            config.container_log_monitor_interval,
        ),
    ];
    periods.into_iter().try_for_each(|(key, period)| {
        require(!period.is_zero(), key, "must be longer than zero")
    })?;
    require(
        (-1000..=1000).contains(&config.oom_score_adj),
        "oomScoreAdj",
        "must be from -1000 to 1000",
    )?;
    require(
        config.node_status_max_images >= -1,
        "nodeStatusMaxImages",
        "must be -1 or more",
    )?;
    require(
        config.container_log_max_files >= 2,
        "containerLogMaxFiles",
        "must be 2 or more",
    )?;
    require(
        config.container_log_max_workers >= 1,
        "containerLogMaxWorkers",
        "must be 1 or more",
    )?;
    let (low, high) = (
        config.image_gc_low_threshold_percent,
        config.image_gc_high_threshold_percent,
    );
    require(
        high <= 100,
        "imageGCHighThresholdPercent",
        "must be 100 at most",
    )?;
    require(
        low < high,
        "imageGCLowThresholdPercent",
        format!("must be less than the high threshold, {high}"),
    )?;
    let (youngest, oldest) = (config.image_minimum_gc_age, config.image_maximum_gc_age);
    require(
        oldest.is_zero() || oldest > youngest,
        "imageMaximumGCAge",
        "must be more than imageMinimumGCAge",
    )?;
    let quota_periods = Duration::from_millis(1)..=Duration::from_secs(1);
    require(
        quota_periods.contains(&config.cpu_cfs_quota_period),
        "cpuCFSQuotaPeriod",
        "must be from 1ms to 1s",
    )?;
    let back_offs = Duration::from_secs(1)..=Duration::from_secs(300);
    let key = "crashLoopBackOff.maxContainerRestartPeriod";
    require(
        back_offs.contains(&config.max_container_restart_period),
        key,
        "must be from 1s to 5m",
    )?;
    let fits = |pulls| pulls == 1 || pulls > 1 && !config.serialize_image_pulls;
    let cause = "must be 1, or more with serializeImagePulls off";
    require(
        config.max_parallel_image_pulls.is_none_or(fits),
        "maxParallelImagePulls",
        cause,
    )
}

fn shutdown(config: &Config) -> Result<(), Violation> {
    let fits = config.shutdown_grace_period_critical_pods <= config.shutdown_grace_period;
    require(
        fits,
        "shutdownGracePeriodCriticalPods",
        "must not be longer than shutdownGracePeriod",
    )?;
    let one_way = config.shutdown_grace_period.is_zero()
        || config.shutdown_grace_period_by_pod_priority.is_empty();
    require(
        one_way,
        "shutdownGracePeriodByPodPriority",
        "cannot be given together with shutdownGracePeriod",
    )
}

fn reservations(config: &Config) -> Result<(), Violation> {
    for (key, reserved) in [
        ("systemReserved", &config.system_reserved),
        ("kubeReserved", &config.kube_reserved),
    ] {
        for (resource, amount) in reserved {
            let known = ["cpu", "memory", "ephemeral-storage", "pid"].contains(&resource.as_str());
            require(
                known,
                key,
                format!("{resource} is not cpu, memory, ephemeral-storage or pid"),
            )?;
            require(
                is_amount(&amount.0),
                key,
                format!("{:?} is not a quantity such as 250m or 64Mi", amount.0),
            )?;
        }
    }
    let key = "enforceNodeAllocatable";
    for level in &config.enforce_node_allocatable {
        match level.trim_end_matches("-compressible") {
            "pods" => {}
            "none" => require(
                config.enforce_node_allocatable.len() == 1,
                key,
                "none must stand alone",
            )?,
            "system-reserved" => require(
                config.system_reserved_cgroup.is_some(),
                key,
                "needs systemReservedCgroup",
            )?,
            "kube-reserved" => require(
                config.kube_reserved_cgroup.is_some(),
                key,
                "needs kubeReservedCgroup",
            )?,
            _ => {
                return Err((
                    key,
                    format!("{level:?} is not pods, system-reserved, kube-reserved or none"),
                ));
            }
        }
    }
    Ok(())
}

fn eviction(config: &Config) -> Result<(), Violation> {
    let maps = [
        ("evictionHard", &config.eviction_hard),
        ("evictionSoft", &config.eviction_soft),
        ("evictionMinimumReclaim", &config.eviction_minimum_reclaim),
    ];
    for (key, thresholds) in maps {
        for (signal, amount) in thresholds {
            require(
                EVICTION_SIGNALS.contains(&signal.as_str()),
                key,
                format!("{signal} is not an eviction signal"),
            )?;
            let valid = match amount.strip_suffix('%') {
                Some(percent) => percent
                    .parse()
                    .is_ok_and(|percent: f64| (0.0..=100.0).contains(&percent)),
                None => is_amount(amount),
            };
            require(
                valid,
                key,
                format!("{amount:?} is neither a quantity nor a percentage"),
            )?;
        }
    }
    config.eviction_soft.keys().try_for_each(|signal| {
        let cause = format!("{signal} needs a period in evictionSoftGracePeriod");
        require(
            config.eviction_soft_grace_period.contains_key(signal),
            "evictionSoft",
            cause,
        )
    })
}

fn is_amount(text: &str) -> bool {
    quantity::parse(text).is_ok_and(|amount| amount >= 0)
}
