//! The configuration, checked and with its defaults filled in.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use component::document::ErrorKind;
use ipnet::IpNet;

use super::error::invalid_field;
use super::file::{Conntrack, KubeProxyConfiguration};
use crate::frontends::LocalNode;
use crate::model::{IpFamily, Node, parse_cidr};
use crate::network::{LocalTrafficDetector, NetworkConfig, supported_ip_families};

const DEFAULT_BIND_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);
const DEFAULT_HEALTHZ_BIND_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 10256);
const DEFAULT_METRICS_BIND_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 10249);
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
}

impl ProxyMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
        }
    }

    fn parse(name: &str) -> Result<Self, ErrorKind> {
        match name {
            "ebpf" => Ok(Self::Ebpf),
            "nftables" => Ok(Self::Nftables),
            "iptables" | "" => Ok(Self::Iptables),
            "ipvs" => Err(invalid_field(
                "mode",
                "there is no ipvs mode; use nftables, or ebpf",
            )),
            other => Err(invalid_field(
                "mode",
                format!("{other:?} is none of ebpf, nftables and iptables"),
            )),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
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
    families: Vec<IpFamily>,
    bind_address: Option<IpAddr>,
    /// How traffic from pods is recognised. `None` means by the Node's `podCIDRs`.
    detect_local: Option<Vec<LocalTrafficDetector>>,
    /// `nodePortAddresses`. `None` means the Node's primary addresses.
    node_port_cidrs: Option<Vec<IpNet>>,
    localhost_node_ports: bool,
    masquerade_all: bool,
    masquerade_mark: u32,
}

impl Config {
    pub(super) fn new(
        file: &KubeProxyConfiguration,
        master: Option<String>,
        ebpf: ebpf::Options,
    ) -> Result<Self, ErrorKind> {
        let mode = ProxyMode::parse(&file.mode)?;
        let (section, rules) = if mode == ProxyMode::Iptables {
            ("iptables", &file.iptables)
        } else {
            ("nftables", &file.nftables)
        };
        let masquerade_mark =
            1u32.checked_shl(rules.masquerade_bit.unwrap_or(DEFAULT_MASQUERADE_BIT));
        let oom_score_adj = Some(file.oom_score_adj.unwrap_or(DEFAULT_OOM_SCORE_ADJ))
            .filter(|score| OOM_SCORE_ADJ_RANGE.contains(score));
        let bind_address =
            parse_address("bindAddress", &file.bind_address, DEFAULT_BIND_ADDRESS)?.ip();
        Ok(Self {
            mode,
            node_name: node_name(&file.hostname_override)?,
            kubeconfig: Some(&file.client_connection.kubeconfig)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
            master,
            healthz_bind_address: Some(parse_address(
                "healthzBindAddress",
                &file.healthz_bind_address,
                DEFAULT_HEALTHZ_BIND_ADDRESS,
            )?),
            metrics_bind_address: Some(parse_address(
                "metricsBindAddress",
                &file.metrics_bind_address,
                DEFAULT_METRICS_BIND_ADDRESS,
            )?),
            bind_address_hard_fail: file.bind_address_hard_fail,
            sync_period: rules.sync_period.or(DEFAULT_SYNC_PERIOD),
            min_sync_period: rules.min_sync_period.or(DEFAULT_MIN_SYNC_PERIOD),
            conntrack: file.conntrack.clone(),
            oom_score_adj: oom_score_adj
                .ok_or_else(|| invalid_field("oomScoreAdj", "it must be from -1000 to 1000"))?,
            ebpf,
            families: supported_ip_families(),
            bind_address: Some(bind_address).filter(|ip| !ip.is_unspecified()),
            detect_local: detect_local(file)?,
            node_port_cidrs: node_port_cidrs(&file.node_port_addresses, mode)?,
            localhost_node_ports: mode != ProxyMode::Nftables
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
        }
    }

    /// What the data planes need to know about this node's network.
    pub fn network(&self, node: &Node) -> NetworkConfig {
        let primary = || {
            self.primary_ips(node)
                .into_iter()
                .map(IpNet::from)
                .collect()
        };
        let node_port_cidrs: Vec<IpNet> = self.node_port_cidrs.clone().unwrap_or_else(primary);
        let covers_loopback = node_port_cidrs
            .iter()
            .any(|cidr| cidr.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST)));
        NetworkConfig {
            local_traffic_detectors: self.detect_local.clone().unwrap_or_else(|| {
                node.pod_cidrs
                    .iter()
                    .copied()
                    .map(LocalTrafficDetector::Cidr)
                    .collect()
            }),
            localhost_node_ports: self.localhost_node_ports && covers_loopback,
            node_port_cidrs,
            masquerade_mark: self.masquerade_mark,
            conntrack_tcp_be_liberal: self.conntrack.tcp_be_liberal,
        }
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

/// Parses an IP address with an optional port. What is missing comes from `default`.
fn parse_address(field: &str, text: &str, default: SocketAddrV4) -> Result<SocketAddr, ErrorKind> {
    if text.is_empty() {
        return Ok(default.into());
    }
    let address = text
        .parse()
        .or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, default.port())));
    address.map_err(|_| invalid_field(field, format!("{text:?} is not an IP address")))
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

fn detect_local(
    file: &KubeProxyConfiguration,
) -> Result<Option<Vec<LocalTrafficDetector>>, ErrorKind> {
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
    let interface = |field, name: &String| {
        let is_valid = (1..libc::IFNAMSIZ).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| name.clone()).ok_or_else(|| {
            invalid_field(field, format!("{name:?} is not the name of an interface"))
        })
    };
    let local = &file.detect_local;
    Ok(Some(match file.detect_local_mode.as_str() {
        "" | "ClusterCIDR" => cluster_cidrs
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

/// A family for which no range is given has node ports on all its addresses.
fn node_port_cidrs(given: &[String], mode: ProxyMode) -> Result<Option<Vec<IpNet>>, ErrorKind> {
    if given == ["primary"] || (given.is_empty() && mode == ProxyMode::Nftables) {
        return Ok(None);
    }
    let mut cidrs = parse_cidrs("nodePortAddresses", given.iter().map(String::as_str))?;
    for family in IpFamily::ALL {
        if !cidrs.iter().any(|cidr| family.contains(cidr.addr())) {
            cidrs.push(family.zero_cidr());
        }
    }
    Ok(Some(IpNet::aggregate(&cidrs)))
}
