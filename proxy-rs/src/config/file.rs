//! `KubeProxyConfiguration`, as it is written in a file, before validation.

use std::time::Duration;

use component::GoDuration;
use component::features::GivenGates;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct KubeProxyConfiguration {
    pub mode: String,
    pub feature_gates: GivenGates,
    pub hostname_override: String,
    pub client_connection: ClientConnection,
    pub logging: Logging,
    pub bind_address: String,
    pub bind_address_hard_fail: bool,
    pub healthz_bind_address: String,
    pub metrics_bind_address: String,
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: String,
    pub detect_local_mode: String,
    pub detect_local: DetectLocal,
    pub node_port_addresses: Vec<String>,
    pub iptables: RuleSettings,
    pub nftables: RuleSettings,
    pub ipvs: Ipvs,
    pub conntrack: Conntrack,
    pub oom_score_adj: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ClientConnection {
    pub kubeconfig: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Logging {
    pub format: String,
    pub verbosity: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DetectLocal {
    pub bridge_interface: String,
    pub interface_name_prefix: String,
}

/// The `iptables` or the `nftables` section.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "struct Rules")]
pub(super) struct RuleSettings {
    pub masquerade_all: bool,
    pub masquerade_bit: Option<u32>,
    pub localhost_node_ports: Option<bool>,
    pub sync_period: GoDuration,
    pub min_sync_period: GoDuration,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Ipvs {
    pub scheduler: String,
    #[serde(rename = "excludeCIDRs")]
    pub exclude_cidrs: Vec<String>,
    #[serde(rename = "strictARP")]
    pub strict_arp: bool,
    pub sync_period: GoDuration,
    pub min_sync_period: GoDuration,
}

/// The conntrack sysctls. A zero leaves the kernel's value alone.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: GoDuration,
    pub tcp_close_wait_timeout: GoDuration,
    pub udp_timeout: GoDuration,
    pub udp_stream_timeout: GoDuration,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self {
            max_per_core: 32768,
            min: 131072,
            tcp_established_timeout: GoDuration(Duration::from_hours(24)),
            tcp_close_wait_timeout: GoDuration(Duration::from_hours(1)),
            udp_timeout: GoDuration::default(),
            udp_stream_timeout: GoDuration::default(),
        }
    }
}
