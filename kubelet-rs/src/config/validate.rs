//! Validates what types cannot express: ranges, and settings that depend on each other.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::managers::{CpuManagerOptions, CpuManagerPolicy};
use super::memory::{MemoryReservationPolicy, OLD_THROTTLING_FACTOR};
use super::model::{Config, ImageVerificationPolicy};
use super::node_allocatable::{NodeAllocatableEnforcement, ReservedCgroup};
use super::sysctls;
use crate::quantity;
use component::features::{Gate, Release};

/// A setting that breaks a rule.
pub(super) struct Violation {
    pub(super) key: &'static str,
    pub(super) message: String,
}

const OOM_SCORE_ADJ_RANGE: RangeInclusive<i32> = -1000..=1000;
const CPU_CFS_QUOTA_PERIOD_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(1);
const RESTART_PERIOD_RANGE: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(300);

const USER_ID_UNIT: u32 = 1 << 16;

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
const KUBELET_LABELS: [&str; 10] = [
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
    validate_node(config)?;
    validate_credentials(config)?;
    validate_ranges(config)?;
    validate_image_verification(config)?;
    validate_pods(config)?;
    validate_shutdown(config)?;
    validate_reservations(config)?;
    validate_memory_qos(config)?;
    validate_eviction(config)
}

fn require(is_valid: bool, key: &'static str, message: impl Into<String>) -> Result<(), Violation> {
    if is_valid {
        Ok(())
    } else {
        Err(Violation {
            key,
            message: message.into(),
        })
    }
}

fn validate_node(config: &Config) -> Result<(), Violation> {
    require(
        !config.exit_on_lock_contention || config.lock_file.is_some(),
        "exit-on-lock-contention",
        "needs --lock-file",
    )?;
    require(
        config.system_cgroups.as_deref() != Some("/"),
        "systemCgroups",
        "cannot be the root cgroup",
    )?;
    let is_dual_stack = matches!(config.node_ips[..], [first, second]
        if first.is_ipv4() != second.is_ipv4() && !first.is_unspecified() && !second.is_unspecified());
    require(
        config.node_ips.len() < 2 || is_dual_stack,
        "node-ip",
        "must be one address, or one of each family",
    )?;
    for label in config.node_labels.keys() {
        require(
            is_allowed_node_label(label),
            "node-labels",
            format!("a node may not give itself the label {label}"),
        )?;
    }
    for taint in &config.register_with_taints {
        let known =
            ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&taint.effect.as_str());
        let message =
            "each taint needs a key, and the effect NoSchedule, PreferNoSchedule or NoExecute";
        require(
            known && !taint.key.is_empty(),
            "registerWithTaints",
            message,
        )?;
    }
    let is_cidr = |text: &str| text.trim().parse::<ipnet::IpNet>().is_ok();
    let are_cidrs = config
        .pod_cidr
        .iter()
        .flat_map(|cidrs| cidrs.split(','))
        .all(is_cidr);
    require(
        are_cidrs,
        "podCIDR",
        "must be an address range such as 10.244.0.0/24",
    )
}

/// Whether the NodeRestriction admission plugin lets a kubelet set this label. See upstream's `IsKubeletLabel`.
fn is_allowed_node_label(label: &str) -> bool {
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
        || KUBELET_LABELS.contains(&label)
}

fn validate_credentials(config: &Config) -> Result<(), Violation> {
    let paired = config.tls_cert_file.is_some() == config.tls_private_key_file.is_some();
    require(
        paired,
        "tlsCertFile",
        "tlsCertFile and tlsPrivateKeyFile must be given together",
    )?;
    let has_kubeconfig = config.kubeconfig.is_some();
    require(
        has_kubeconfig || config.bootstrap_kubeconfig.is_none(),
        "bootstrap-kubeconfig",
        "needs --kubeconfig",
    )?;
    require(
        has_kubeconfig || !config.server_tls_bootstrap,
        "serverTLSBootstrap",
        "needs --kubeconfig",
    )?;
    let may_rotate = config
        .features
        .enabled(Gate::RotateKubeletServerCertificate);
    let message = "needs the feature gate RotateKubeletServerCertificate";
    require(
        may_rotate || !config.server_tls_bootstrap,
        "serverTLSBootstrap",
        message,
    )
}

fn validate_ranges(config: &Config) -> Result<(), Violation> {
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
        OOM_SCORE_ADJ_RANGE.contains(&config.oom_score_adj),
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
    let low = config.image_gc_low_threshold_percent;
    let high = config.image_gc_high_threshold_percent;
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
    let max_age = config.image_maximum_gc_age;
    require(
        max_age.is_zero() || max_age > config.image_minimum_gc_age,
        "imageMaximumGCAge",
        "must be more than imageMinimumGCAge",
    )?;
    require(
        CPU_CFS_QUOTA_PERIOD_RANGE.contains(&config.cpu_cfs_quota_period),
        "cpuCFSQuotaPeriod",
        "must be from 1ms to 1s",
    )?;
    let key = "crashLoopBackOff.maxContainerRestartPeriod";
    require(
        RESTART_PERIOD_RANGE.contains(&config.max_container_restart_period),
        key,
        "must be from 1s to 5m",
    )?;
    let fits = |pulls| pulls == 1 || pulls > 1 && !config.serialize_image_pulls;
    let message = "must be 1, or more with serializeImagePulls off";
    require(
        config.max_parallel_image_pulls.is_none_or(fits),
        "maxParallelImagePulls",
        message,
    )
}

fn validate_image_verification(config: &Config) -> Result<(), Violation> {
    let gate = Gate::KubeletEnsureSecretPulledImages;
    let policy = config.image_pull_credentials_verification_policy;
    if !config.features.enabled(gate) {
        let key = "imagePullCredentialsVerificationPolicy";
        return require(
            policy.is_none(),
            key,
            format!("needs the feature gate {gate}"),
        );
    }
    let key = "preloadedImagesVerificationAllowlist";
    for pattern in &config.preloaded_images_verification_allowlist {
        require(
            policy == Some(ImageVerificationPolicy::NeverVerifyAllowlistedImages),
            key,
            "needs the policy NeverVerifyAllowlistedImages",
        )?;
        let prefix = pattern.strip_suffix("/*");
        let name = prefix.unwrap_or(pattern);
        let has_tag = prefix.is_none() && name.rsplit('/').take(1).any(|last| last.contains(':'));
        let is_stray = |c: char| c.is_whitespace() || c == '*' || c == '@';
        require(
            !(name.is_empty() || has_tag || name.contains(is_stray)),
            key,
            format!("{pattern:?} must be an image's name without tag or digest, or end with /*"),
        )?;
    }
    Ok(())
}

fn validate_pods(config: &Config) -> Result<(), Violation> {
    if let Some(message) = sysctls::first_problem(config.default_pod_sysctls.keys()) {
        let key = "defaultPodSysctls";
        return Err(Violation { key, message });
    }
    require(
        config.ids_per_pod.is_multiple_of(USER_ID_UNIT),
        "userNamespaces.idsPerPod",
        format!("must be a multiple of {USER_ID_UNIT}"),
    )?;
    let is_http =
        |url: &str| url::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    require(
        config.static_pod_url.as_deref().is_none_or(is_http),
        "staticPodURL",
        "must be an http or https URL",
    )?;
    require(
        config.static_pod_url.is_none() || !config.http_check_frequency.is_zero(),
        "httpCheckFrequency",
        "must be longer than zero",
    )
}

fn validate_shutdown(config: &Config) -> Result<(), Violation> {
    let fits = config.shutdown_grace_period_critical_pods <= config.shutdown_grace_period;
    require(
        fits,
        "shutdownGracePeriodCriticalPods",
        "must not be longer than shutdownGracePeriod",
    )?;
    let has_only_one = config.shutdown_grace_period.is_zero()
        || config.shutdown_grace_period_by_pod_priority.is_empty();
    require(
        has_only_one,
        "shutdownGracePeriodByPodPriority",
        "cannot be given together with shutdownGracePeriod",
    )
}

fn validate_reservations(config: &Config) -> Result<(), Violation> {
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
                is_non_negative_quantity(&amount.0),
                key,
                format!("{:?} is not a quantity such as 250m or 64Mi", amount.0),
            )?;
        }
    }
    require(
        config.cpu_manager_policy == CpuManagerPolicy::Static
            || config.cpu_manager_policy_options == CpuManagerOptions::default(),
        "cpuManagerPolicyOptions",
        "needs cpuManagerPolicy: static",
    )?;
    let has_reserved_cgroup =
        config.system_reserved_cgroup.is_some() || config.kube_reserved_cgroup.is_some();
    require(
        config.reserved_system_cpus.is_none() || !has_reserved_cgroup,
        "reservedSystemCPUs",
        "cannot be given together with systemReservedCgroup or kubeReservedCgroup",
    )?;
    let key = "enforceNodeAllocatable";
    for enforcement in &config.enforce_node_allocatable {
        require(
            config.cgroups_per_qos || *enforcement == NodeAllocatableEnforcement::None,
            "cgroupsPerQOS",
            "can be false only if enforceNodeAllocatable is empty",
        )?;
        match enforcement {
            NodeAllocatableEnforcement::Pods | NodeAllocatableEnforcement::PodsCompressible => {}
            NodeAllocatableEnforcement::None => require(
                config.enforce_node_allocatable.len() == 1,
                key,
                "none must stand alone",
            )?,
            NodeAllocatableEnforcement::Reserved {
                cgroup: ReservedCgroup::System,
                ..
            } => require(
                config.system_reserved_cgroup.is_some(),
                key,
                "needs systemReservedCgroup",
            )?,
            NodeAllocatableEnforcement::Reserved {
                cgroup: ReservedCgroup::Kube,
                ..
            } => require(
                config.kube_reserved_cgroup.is_some(),
                key,
                "needs kubeReservedCgroup",
            )?,
            NodeAllocatableEnforcement::Unknown(text) => {
                let message =
                    format!("{text:?} is not pods, system-reserved, kube-reserved or none");
                return Err(Violation { key, message });
            }
        }
    }
    Ok(())
}

fn validate_memory_qos(config: &Config) -> Result<(), Violation> {
    let factor = config.memory_throttling_factor;
    require(
        factor.is_none_or(|factor| factor > 0.0 && factor <= 1.0),
        "memoryThrottlingFactor",
        "must be more than 0, and 1 at most",
    )?;
    if config.features.enabled(Gate::MemoryQoS) {
        return Ok(());
    }
    let message = "needs the feature gate MemoryQoS";
    // The old default passes, since tools have written it into files.
    let is_chosen = factor.is_some_and(|factor| factor != OLD_THROTTLING_FACTOR);
    require(
        !is_chosen || config.features.release < Release::V1_37,
        "memoryThrottlingFactor",
        message,
    )?;
    require(
        config.memory_reservation_policy != Some(MemoryReservationPolicy::TieredReservation),
        "memoryReservationPolicy",
        message,
    )
}

fn validate_eviction(config: &Config) -> Result<(), Violation> {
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
                None => is_non_negative_quantity(amount),
            };
            require(
                valid,
                key,
                format!("{amount:?} is neither a quantity nor a percentage"),
            )?;
        }
    }
    config.eviction_soft.keys().try_for_each(|signal| {
        let message = format!("{signal} needs a period in evictionSoftGracePeriod");
        require(
            config.eviction_soft_grace_period.contains_key(signal),
            "evictionSoft",
            message,
        )
    })
}

fn is_non_negative_quantity(text: &str) -> bool {
    quantity::parse(text).is_ok_and(|amount| amount >= 0)
}
