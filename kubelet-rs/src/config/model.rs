//! The honoured settings as one typed value. `settings.txt` says what each of them means.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use component::features::{Features, Release};
use component::logging::Format;
use component::{GoDuration, flags};
use k8s_openapi::api::core::v1::Taint;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::cpu_set::CpuSet;
use super::managers::{
    CpuManagerOptions, CpuManagerPolicy, MemoryManagerPolicy, ReservedMemory, TopologyPolicy,
    TopologyScope,
};
use super::memory::{MemoryReservationPolicy, QosReserved};
use super::node_allocatable::NodeAllocatableEnforcement;
use crate::quantity::{self, ResourceList};

/// Every field that has a default has it applied. A string that is not set is empty.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Config {
    /// From `--emulated-version` and the feature gates. It is read first, since it decides other settings' defaults.
    #[serde(skip)]
    pub(crate) features: Features,
    /// The release in `features` is older than this while the API server is.
    #[serde(rename = "emulated-version")]
    pub(crate) requested_release: Release,
    #[serde(rename = "root-dir")]
    pub(crate) root_dir: PathBuf,
    #[serde(rename = "lock-file")]
    pub(crate) lock_file: Option<PathBuf>,
    #[serde(rename = "exit-on-lock-contention")]
    pub(crate) exit_on_lock_contention: bool,
    #[serde(rename = "offline-autonomy")]
    pub(crate) offline_autonomy: bool,

    pub(crate) kubeconfig: Option<PathBuf>,
    #[serde(rename = "bootstrap-kubeconfig")]
    pub(crate) bootstrap_kubeconfig: Option<PathBuf>,
    #[serde(rename = "cert-dir")]
    pub(crate) cert_dir: PathBuf,
    pub(crate) rotate_certificates: bool,
    #[serde(rename = "serverTLSBootstrap")]
    pub(crate) server_tls_bootstrap: bool,
    pub(crate) tls_cert_file: Option<PathBuf>,
    pub(crate) tls_private_key_file: Option<PathBuf>,

    #[serde(rename = "hostname-override", default)]
    pub(crate) node_name: String,
    #[serde(rename = "node-ip", default, deserialize_with = "deserialize_node_ips")]
    pub(crate) node_ips: Vec<IpAddr>,
    #[serde(rename = "node-labels", default)]
    pub(crate) node_labels: BTreeMap<String, String>,
    pub(crate) register_node: bool,
    pub(crate) enable_controller_attach_detach: bool,
    #[serde(default)]
    pub(crate) register_with_taints: Vec<Taint>,
    #[serde(rename = "providerID")]
    pub(crate) provider_id: Option<String>,
    #[serde(
        rename = "cloud-provider",
        default,
        deserialize_with = "deserialize_cloud_provider"
    )]
    pub(crate) external_cloud_provider: bool,
    pub(crate) node_status_update_frequency: Duration,
    pub(crate) node_status_report_frequency: Duration,
    pub(crate) node_lease_duration_seconds: u32,
    pub(crate) node_status_max_images: i32,
    #[serde(rename = "eventRecordQPS")]
    pub(crate) event_record_qps: u32,
    pub(crate) event_burst: u32,
    pub(crate) shutdown_grace_period: Duration,
    pub(crate) shutdown_grace_period_critical_pods: Duration,
    #[serde(default)]
    pub(crate) shutdown_grace_period_by_pod_priority: Vec<ShutdownGracePeriodByPodPriority>,

    pub(crate) oom_score_adj: i32,
    pub(crate) max_open_files: u64,
    pub(crate) protect_kernel_defaults: bool,
    pub(crate) fail_swap_on: bool,
    pub(crate) fail_cgroup_v1: bool,
    #[serde(rename = "makeIPTablesUtilChains")]
    pub(crate) make_iptables_util_chains: bool,

    pub(crate) static_pod_path: Option<PathBuf>,
    pub(crate) file_check_frequency: Duration,
    #[serde(rename = "staticPodURL")]
    pub(crate) static_pod_url: Option<String>,
    #[serde(rename = "staticPodURLHeader", default)]
    pub(crate) static_pod_url_header: BTreeMap<String, Vec<String>>,
    pub(crate) http_check_frequency: Duration,
    pub(crate) max_pods: u32,
    pub(crate) pods_per_core: u32,
    #[serde(rename = "podCIDR")]
    pub(crate) pod_cidr: Option<String>,
    #[serde(rename = "clusterDNS", default)]
    pub(crate) cluster_dns: Vec<IpAddr>,
    #[serde(default)]
    pub(crate) cluster_domain: String,
    pub(crate) resolv_conf: Option<PathBuf>,
    #[serde(default)]
    pub(crate) allowed_unsafe_sysctls: Vec<String>,
    #[serde(default)]
    pub(crate) default_pod_sysctls: BTreeMap<String, String>,
    pub(crate) seccomp_default: bool,
    #[serde(rename = "crashLoopBackOff.maxContainerRestartPeriod")]
    pub(crate) max_container_restart_period: Duration,
    #[serde(rename = "userNamespaces.idsPerPod")]
    pub(crate) ids_per_pod: u32,
    #[serde(rename = "experimental-mounter-path")]
    pub(crate) mounter_path: Option<PathBuf>,

    #[serde(rename = "tracing.endpoint")]
    pub(crate) tracing_endpoint: Option<String>,
    #[serde(rename = "tracing.samplingRatePerMillion", default)]
    pub(crate) traces_per_million: u32,

    pub(crate) container_runtime_endpoint: String,
    #[serde(default)]
    pub(crate) image_service_endpoint: String,
    pub(crate) runtime_request_timeout: Duration,
    pub(crate) serialize_image_pulls: bool,
    pub(crate) max_parallel_image_pulls: Option<u32>,
    #[serde(rename = "registryPullQPS")]
    pub(crate) registry_pull_qps: u32,
    pub(crate) registry_burst: u32,
    #[serde(rename = "image-credential-provider-config")]
    pub(crate) image_credential_provider_config: Option<PathBuf>,
    #[serde(rename = "image-credential-provider-bin-dir")]
    pub(crate) image_credential_provider_bin_dir: Option<PathBuf>,
    pub(crate) image_pull_credentials_verification_policy: Option<ImageVerificationPolicy>,
    #[serde(default)]
    pub(crate) preloaded_images_verification_allowlist: Vec<String>,
    #[serde(rename = "imageMinimumGCAge")]
    pub(crate) image_minimum_gc_age: Duration,
    #[serde(rename = "imageMaximumGCAge")]
    pub(crate) image_maximum_gc_age: Duration,
    #[serde(rename = "imageGCHighThresholdPercent")]
    pub(crate) image_gc_high_threshold_percent: u32,
    #[serde(rename = "imageGCLowThresholdPercent")]
    pub(crate) image_gc_low_threshold_percent: u32,

    pub(crate) pod_logs_dir: PathBuf,
    #[serde(deserialize_with = "deserialize_log_size")]
    pub(crate) container_log_max_size: u64,
    pub(crate) container_log_max_files: usize,
    pub(crate) container_log_monitor_interval: Duration,
    pub(crate) container_log_max_workers: usize,

    pub(crate) cgroup_driver: CgroupDriver,
    #[serde(default)]
    pub(crate) cgroup_root: String,
    #[serde(rename = "cgroupsPerQOS")]
    pub(crate) cgroups_per_qos: bool,
    #[serde(rename = "runtime-cgroups")]
    pub(crate) runtime_cgroups: Option<String>,
    pub(crate) kubelet_cgroups: Option<String>,
    pub(crate) system_cgroups: Option<String>,
    #[serde(default)]
    pub(crate) system_reserved: ResourceList,
    #[serde(default)]
    pub(crate) kube_reserved: ResourceList,
    #[serde(rename = "reservedSystemCPUs")]
    pub(crate) reserved_system_cpus: Option<CpuSet>,
    pub(crate) cpu_manager_policy: CpuManagerPolicy,
    #[serde(default)]
    pub(crate) cpu_manager_policy_options: CpuManagerOptions,
    pub(crate) cpu_manager_reconcile_period: Duration,
    pub(crate) memory_manager_policy: MemoryManagerPolicy,
    #[serde(default)]
    pub(crate) reserved_memory: ReservedMemory,
    pub(crate) topology_manager_policy: TopologyPolicy,
    #[serde(default)]
    /// As upstream, these are not even checked under the policy `none`.
    pub(crate) topology_manager_policy_options: BTreeMap<String, String>,
    pub(crate) topology_manager_scope: TopologyScope,
    pub(crate) system_reserved_cgroup: Option<String>,
    pub(crate) kube_reserved_cgroup: Option<String>,
    pub(crate) enforce_node_allocatable: Vec<NodeAllocatableEnforcement>,
    #[serde(rename = "cpuCFSQuota")]
    pub(crate) cpu_cfs_quota: bool,
    #[serde(rename = "cpuCFSQuotaPeriod")]
    pub(crate) cpu_cfs_quota_period: Duration,
    pub(crate) pod_pids_limit: i64,
    #[serde(rename = "memorySwap.swapBehavior", default)]
    pub(crate) swap_behavior: SwapBehavior,
    #[serde(rename = "singleProcessOOMKill", default)]
    pub(crate) single_process_oom_kill: bool,
    pub(crate) local_storage_capacity_isolation: bool,
    pub(crate) memory_throttling_factor: Option<f64>,
    /// Has no default before 1.36.
    pub(crate) memory_reservation_policy: Option<MemoryReservationPolicy>,
    #[serde(default)]
    pub(crate) qos_reserved: QosReserved,

    pub(crate) eviction_hard: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) eviction_soft: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) eviction_soft_grace_period: BTreeMap<String, GoDuration>,
    pub(crate) eviction_max_pod_grace_period: i64,
    #[serde(default)]
    pub(crate) eviction_minimum_reclaim: BTreeMap<String, String>,
    pub(crate) eviction_pressure_transition_period: Duration,
    #[serde(rename = "experimental-allocatable-ignore-eviction")]
    pub(crate) allocatable_ignores_eviction: bool,

    pub(crate) enable_server: bool,
    pub(crate) address: IpAddr,
    pub(crate) port: u16,
    pub(crate) read_only_port: u16,
    pub(crate) healthz_bind_address: IpAddr,
    pub(crate) healthz_port: u16,
    pub(crate) tls_min_version: Option<TlsVersion>,
    #[serde(default)]
    pub(crate) tls_cipher_suites: Vec<String>,
    #[serde(default)]
    pub(crate) tls_curve_preferences: Vec<u16>,
    #[serde(rename = "authentication.x509.clientCAFile")]
    pub(crate) client_ca_file: Option<PathBuf>,
    #[serde(rename = "authentication.anonymous.enabled")]
    pub(crate) anonymous_auth: bool,
    #[serde(rename = "authentication.webhook.enabled")]
    pub(crate) authentication_token_webhook: bool,
    #[serde(rename = "authentication.webhook.cacheTTL")]
    pub(crate) authentication_cache_ttl: Duration,
    #[serde(rename = "authorization.mode")]
    pub(crate) authorization_mode: AuthorizationMode,
    #[serde(rename = "authorization.webhook.cacheAuthorizedTTL")]
    pub(crate) authorized_cache_ttl: Duration,
    #[serde(rename = "authorization.webhook.cacheUnauthorizedTTL")]
    pub(crate) unauthorized_cache_ttl: Duration,
    pub(crate) enable_debugging_handlers: bool,
    pub(crate) enable_system_log_handler: bool,
    pub(crate) enable_system_log_query: bool,
    pub(crate) streaming_connection_idle_timeout: Duration,
    pub(crate) volume_stats_agg_period: Duration,

    #[serde(rename = "logging.verbosity")]
    pub(crate) verbosity: u32,
    #[serde(rename = "logging.format")]
    pub(crate) logging_format: Format,

    /// All fields as a `KubeletConfiguration`, for `/configz`.
    #[serde(skip)]
    pub(crate) configz: serde_json::Value,
    /// The value of each flag, for `/flagz`.
    #[serde(skip)]
    pub(crate) flagz: component::zpages::Flags,
    /// Warnings about settings that were accepted but have no effect.
    #[serde(skip)]
    pub(crate) warnings: Vec<String>,
}

impl Config {
    /// Starts logging as configured, and logs the warnings about the configuration.
    pub(crate) fn start_logging(&self) {
        component::logging::init(self.verbosity, self.logging_format);
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
    }

    /// Whether `enforceNodeAllocatable` holds all pods together to the node's allocatable resources.
    pub(crate) fn enforces_allocatable_on_pods(&self) -> bool {
        self.enforce_node_allocatable
            .contains(&NodeAllocatableEnforcement::Pods)
    }

    /// The paths of the self-signed serving certificate and its key, which are used if none is given or issued.
    pub(crate) fn self_signed_certificate_paths(&self) -> (PathBuf, PathBuf) {
        (
            self.cert_dir.join("kubelet.crt"),
            self.cert_dir.join("kubelet.key"),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum ImageVerificationPolicy {
    NeverVerify,
    #[default]
    NeverVerifyPreloadedImages,
    NeverVerifyAllowlistedImages,
    AlwaysVerify,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum SwapBehavior {
    #[default]
    NoSwap,
    LimitedSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum AuthorizationMode {
    AlwaysAllow,
    Webhook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum TlsVersion {
    #[serde(
        rename = "VersionTLS12",
        alias = "VersionTLS11",
        alias = "VersionTLS10"
    )]
    Tls12,
    #[serde(rename = "VersionTLS13")]
    Tls13,
}

/// One entry of `shutdownGracePeriodByPodPriority`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[serde(expecting = "struct ShutdownPeriod")]
pub(crate) struct ShutdownGracePeriodByPodPriority {
    pub(crate) priority: i32,
    pub(crate) shutdown_grace_period_seconds: u64,
}

fn deserialize_node_ips<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<IpAddr>, D::Error> {
    let address = |text: &str| {
        text.parse()
            .map_err(|_| D::Error::custom(format!("{text:?} is not an IP address")))
    };
    flags::split_list(&String::deserialize(deserializer)?)
        .map(address)
        .collect()
}

fn deserialize_cloud_provider<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<bool, D::Error> {
    match String::deserialize(deserializer)?.as_str() {
        "external" => Ok(true),
        other => Err(D::Error::custom(format!(
            "{other:?} is not `external`, the only provider that is left"
        ))),
    }
}

fn deserialize_log_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let size = quantity::parse(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    // A negative size switches rotation off.
    Ok(u64::try_from(size).unwrap_or(u64::MAX))
}
