//! The configuration, checked and with its defaults filled in.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use component::document::ErrorKind;
use component::features::{Features, Gate, Release};
use component::zpages::Flags;
use ipnet::IpNet;

use super::error::invalid_field;
use super::file::{Conntrack, KubeProxyConfiguration};
use super::node_ports::NodePortAddresses;
use crate::frontends::LocalNode;
use crate::model::{Algorithm, IpFamily, Node, parse_cidr, parse_ip};
use crate::network::{LocalTrafficDetector, NetworkConfig, supported_ip_families};

const DEFAULT_HEALTHZ_PORT: u16 = 10256;
const DEFAULT_METRICS_PORT: u16 = 10249;
const DEFAULT_SYNC_PERIOD: Duration = Duration::from_secs(30);
const DEFAULT_MIN_SYNC_PERIOD: Duration = Duration::from_secs(1);
const DEFAULT_MASQUERADE_BIT: u32 = 14;
const DEFAULT_OOM_SCORE_ADJ: i32 = -999;
const OOM_SCORE_ADJ_RANGE: RangeInclusive<i32> = -1000..=1000;

/// The proxy mode, which chooses the data plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProxyMode {
    Ebpf,
    Nftables,
    Iptables,
    /// The table of `nftables` mode, with the settings and defaults of kube-proxy's `ipvs` mode.
    Ipvs,
}

impl ProxyMode {
    /// Calico chooses its own mode by that table, so we have it only where kube-proxy would.
    pub fn has_kube_proxy_table(self) -> bool {
        matches!(self, Self::Nftables | Self::Ebpf)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
        }
    }

    fn parse(name: &str) -> Result<Self, ErrorKind> {
        match name {
            "ebpf" => Ok(Self::Ebpf),
            "nftables" => Ok(Self::Nftables),
            "iptables" | "" => Ok(Self::Iptables),
            "ipvs" => Ok(Self::Ipvs),
            other => Err(invalid_field(
                "mode",
                format!("{other:?} is none of ebpf, nftables, iptables and ipvs"),
            )),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// The configuration file, if there is one.
    pub file: Option<PathBuf>,
    pub features: Features,
    pub offline_autonomy: bool,
    /// The value of each flag, for `/flagz`.
    pub flagz: Flags,
    pub mode: ProxyMode,
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    /// The API server's URL, if it overrides the kubeconfig's.
    pub master: Option<String>,
    pub healthz_bind_address: Option<SocketAddr>,
    pub metrics_bind_address: Option<SocketAddr>,
    /// Exit if the health or metrics port is taken, instead of retrying.
    pub bind_address_hard_fail: bool,
    pub sync_period: Duration,
    pub min_sync_period: Duration,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub ebpf: ebpf::Options,
    pub default_algorithm: Algorithm,
    pub strict_arp: bool,
    /// IPVS virtual servers in these ranges are not kube-proxy's.
    pub ipvs_exclude_cidrs: Vec<IpNet>,
    /// The families that the kernel can serve.
    pub families: Vec<IpFamily>,
    /// Set at the start if `nf_conntrack_tcp_be_liberal` could not be switched on.
    pub is_conntrack_strict: bool,
    bind_address: Option<IpAddr>,
    /// How traffic from pods is recognised. `None` means by the Node's `podCIDRs`.
    detect_local: Option<Vec<LocalTrafficDetector>>,
    node_port_addresses: NodePortAddresses,
    localhost_node_ports: bool,
    masquerade_all: bool,
    masquerade_mark: u32,
}

impl Config {
    pub(super) fn new(
        file: &KubeProxyConfiguration,
        release: Release,
        master: Option<String>,
        ebpf: ebpf::Options,
    ) -> Result<Self, ErrorKind> {
        let features = Features::new(release, &file.feature_gates)
            .map_err(|error| invalid_field("featureGates", error.to_string()))?;
        let mode = ProxyMode::parse(&file.mode)?;
        if mode == ProxyMode::Ipvs && !features.enabled(Gate::KubeProxyIPVS) {
            return Err(invalid_field("mode", "ipvs needs the gate KubeProxyIPVS"));
        }
        let (section, rules) = match mode {
            ProxyMode::Iptables | ProxyMode::Ipvs => ("iptables", &file.iptables),
            ProxyMode::Nftables | ProxyMode::Ebpf => ("nftables", &file.nftables),
        };
        let (sync_period, min_sync_period) = match mode {
            ProxyMode::Ipvs => (file.ipvs.sync_period, file.ipvs.min_sync_period),
            _ => (rules.sync_period, rules.min_sync_period),
        };
        let masquerade_mark =
            1u32.checked_shl(rules.masquerade_bit.unwrap_or(DEFAULT_MASQUERADE_BIT));
        let oom_score_adj = Some(file.oom_score_adj.unwrap_or(DEFAULT_OOM_SCORE_ADJ))
            .filter(|score| OOM_SCORE_ADJ_RANGE.contains(score));
        let any_address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, DEFAULT_HEALTHZ_PORT));
        let bind_address = parse_address("bindAddress", &file.bind_address, any_address)?.ip();
        let localhost: IpAddr = IpFamily::of(bind_address)
            .select(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        let exclude_cidrs = file.ipvs.exclude_cidrs.iter().map(String::as_str);
        Ok(Self {
            file: None,
            offline_autonomy: false,
            features,
            flagz: Flags::new(),
            mode,
            node_name: node_name(&file.hostname_override)?,
            kubeconfig: Some(&file.client_connection.kubeconfig)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
            master,
            healthz_bind_address: Some(parse_address(
                "healthzBindAddress",
                &file.healthz_bind_address,
                any_address,
            )?),
            metrics_bind_address: Some(parse_address(
                "metricsBindAddress",
                &file.metrics_bind_address,
                SocketAddr::new(localhost, DEFAULT_METRICS_PORT),
            )?),
            bind_address_hard_fail: file.bind_address_hard_fail,
            sync_period: sync_period.or(DEFAULT_SYNC_PERIOD),
            min_sync_period: min_sync_period.or(DEFAULT_MIN_SYNC_PERIOD),
            conntrack: file.conntrack.clone(),
            oom_score_adj: oom_score_adj
                .ok_or_else(|| invalid_field("oomScoreAdj", "it must be from -1000 to 1000"))?,
            ebpf,
            default_algorithm: default_algorithm(&file.ipvs.scheduler, mode),
            strict_arp: file.ipvs.strict_arp && mode == ProxyMode::Ipvs,
            ipvs_exclude_cidrs: match mode {
                ProxyMode::Ipvs => parse_cidrs("ipvs.excludeCIDRs", exclude_cidrs)?,
                // kube-proxy does not check the field in other modes.
                _ => exclude_cidrs.filter_map(parse_cidr).collect(),
            },
            families: supported_ip_families(),
            is_conntrack_strict: false,
            bind_address: Some(bind_address).filter(|ip| !ip.is_unspecified()),
            detect_local: detect_local(file)?,
            node_port_addresses: NodePortAddresses::parse(
                &file.node_port_addresses,
                mode == ProxyMode::Nftables,
            )?,
            localhost_node_ports: matches!(mode, ProxyMode::Iptables | ProxyMode::Ebpf)
                && file.iptables.localhost_node_ports != Some(false),
            masquerade_all: rules.masquerade_all,
            masquerade_mark: masquerade_mark.ok_or_else(|| {
                invalid_field(
                    &format!("{section}.masqueradeBit"),
                    "it must be from 0 to 31",
                )
            })?,
        })
    }

    /// What deriving frontends needs to know about this node.
    pub fn local_node(&self, node: &Node) -> LocalNode {
        LocalNode {
            families: self.families.clone(),
            zone: node.zone.clone(),
            node_ips: self.primary_ips(node),
            masquerade_all: self.masquerade_all,
            default_algorithm: self.default_algorithm,
            features: self.features,
        }
    }

    /// What the data planes need to know about this node's network.
    pub fn network(&self, node: &Node) -> NetworkConfig {
        let mut node_ips = self.primary_ips(node);
        node_ips.retain(|ip| !ip.is_loopback());
        let node_port_cidrs = self.node_port_addresses.cidrs(&node_ips);
        node_ips.retain(|ip| self.families.contains(&IpFamily::of(*ip)));
        NetworkConfig {
            local_traffic_detectors: self.detect_local.clone().unwrap_or_else(|| {
                node.pod_cidrs
                    .iter()
                    .copied()
                    .map(LocalTrafficDetector::Cidr)
                    .collect()
            }),
            localhost_node_ports: self.serves_localhost_node_ports(),
            node_port_cidrs,
            masquerade_mark: self.masquerade_mark,
            is_conntrack_strict: self.is_conntrack_strict,
            node_ips,
            node_pod_cidrs: node.pod_cidrs.clone(),
        }
    }

    pub fn serves_localhost_node_ports(&self) -> bool {
        self.localhost_node_ports && self.node_port_addresses.includes_ipv4_localhost()
    }

    /// The first address of each family, preferring `bindAddress` to the Node's addresses.
    fn primary_ips(&self, node: &Node) -> Vec<IpAddr> {
        let known = self.bind_address.iter().chain(&node.node_ips).copied();
        IpFamily::ALL
            .iter()
            .filter_map(|family| known.clone().find(|ip| family.contains(*ip)))
            .collect()
    }
}

fn node_name(hostname_override: &str) -> Result<String, ErrorKind> {
    let hostname = || nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned());
    let name = if hostname_override.is_empty() {
        hostname().unwrap_or_default()
    } else {
        hostname_override.to_owned()
    };
    let name = Some(name.trim().to_lowercase()).filter(|name| !name.is_empty());
    name.ok_or_else(|| invalid_field("hostnameOverride", "the node has no name"))
}

/// An IPVS scheduler that has no equivalent is served in turn, as is `ipvs` mode by default.
fn default_algorithm(scheduler: &str, mode: ProxyMode) -> Algorithm {
    if scheduler.is_empty() && mode != ProxyMode::Ipvs {
        return Algorithm::Random;
    }
    Algorithm::from_ipvs_scheduler(scheduler).unwrap_or(Algorithm::RoundRobin)
}

/// Parses an IP address with an optional port. What is missing comes from `default`.
fn parse_address(field: &str, text: &str, default: SocketAddr) -> Result<SocketAddr, ErrorKind> {
    if text.is_empty() {
        return Ok(default);
    }
    let with_port = || {
        let (host, port) = text.rsplit_once(':')?;
        let ip = parse_ip(host.trim_start_matches('[').trim_end_matches(']'))?;
        Some(SocketAddr::new(
            ip,
            port.parse().ok().filter(|port| *port != 0)?,
        ))
    };
    parse_ip(text)
        .map(|ip| SocketAddr::new(ip, default.port()))
        .or_else(with_port)
        .ok_or_else(|| {
            invalid_field(
                field,
                format!("{text:?} is not an IP address, or its port is not from 1 to 65535"),
            )
        })
}

fn parse_cidrs<'a>(
    field: &str,
    texts: impl Iterator<Item = &'a str>,
) -> Result<Vec<IpNet>, ErrorKind> {
    let parse = |text| {
        parse_cidr(text).ok_or_else(|| {
            invalid_field(field, format!("{text:?} is not a range such as 10.0.0.0/8"))
        })
    };
    texts.map(parse).collect()
}

fn cluster_cidrs(file: &KubeProxyConfiguration) -> Result<Vec<IpNet>, ErrorKind> {
    let cluster_cidrs = parse_cidrs(
        "clusterCIDR",
        component::flags::split_list(&file.cluster_cidr),
    )?;
    if IpFamily::ALL.iter().any(|family| {
        cluster_cidrs
            .iter()
            .filter(|cidr| family.contains(cidr.addr()))
            .count()
            > 1
    }) {
        return Err(invalid_field(
            "clusterCIDR",
            "it may have only one range of each family",
        ));
    }
    Ok(cluster_cidrs)
}

fn detect_local(
    file: &KubeProxyConfiguration,
) -> Result<Option<Vec<LocalTrafficDetector>>, ErrorKind> {
    let interface = |field, name: &String| {
        let is_valid = (1..libc::IFNAMSIZ).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| name.clone()).ok_or_else(|| {
            invalid_field(field, format!("{name:?} is not the name of an interface"))
        })
    };
    let local = &file.detect_local;
    Ok(Some(match file.detect_local_mode.as_str() {
        "" | "ClusterCIDR" => cluster_cidrs(file)?
            .into_iter()
            .map(LocalTrafficDetector::Cidr)
            .collect(),
        "NodeCIDR" => return Ok(None),
        "BridgeInterface" => {
            vec![LocalTrafficDetector::BridgeInterface(interface(
                "detectLocal.bridgeInterface",
                &local.bridge_interface,
            )?)]
        }
        "InterfaceNamePrefix" => {
            vec![LocalTrafficDetector::InterfaceNamePrefix(interface(
                "detectLocal.interfaceNamePrefix",
                &local.interface_name_prefix,
            )?)]
        }
        other => {
            let known = "ClusterCIDR, NodeCIDR, BridgeInterface and InterfaceNamePrefix";
            return Err(invalid_field(
                "detectLocalMode",
                format!("{other:?} is none of {known}"),
            ));
        }
    }))
}
