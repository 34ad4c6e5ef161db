//! The configuration, checked and with its defaults filled in.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use component::document::Problem;
use ipnet::IpNet;

use super::file::{Conntrack, File};
use super::invalid;
use crate::frontends::Here;
use crate::model::{Family, Node, parse_range};
use crate::network::{Network, PodTraffic, families};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Ebpf,
    Nftables,
    Iptables,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
        }
    }

    fn parse(name: &str) -> Result<Self, Problem> {
        match name {
            "ebpf" => Ok(Self::Ebpf),
            "nftables" => Ok(Self::Nftables),
            "iptables" | "" => Ok(Self::Iptables),
            "ipvs" => Err(invalid(
                "mode",
                "there is no ipvs mode; use nftables, or ebpf",
            )),
            other => Err(invalid(
                "mode",
                format!("{other:?} is none of ebpf, nftables and iptables"),
            )),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub mode: Mode,
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub must_bind: bool,
    pub sync_period: Duration,
    pub min_sync_period: Duration,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub ebpf: ebpf::Options,
    families: Vec<Family>,
    primary_address: Option<IpAddr>,
    /// `None` stands for the Node's own ranges.
    pods: Option<Vec<PodTraffic>>,
    /// `None` stands for the Node's primary addresses.
    node_port_ranges: Option<Vec<IpNet>>,
    loopback_node_ports: bool,
    masquerade_all: bool,
    mark: u32,
}

impl Config {
    pub(super) fn new(
        file: &File,
        master: Option<String>,
        ebpf: ebpf::Options,
    ) -> Result<Self, Problem> {
        let mode = Mode::parse(&file.mode)?;
        let (section, rules) = if mode == Mode::Iptables {
            ("iptables", &file.iptables)
        } else {
            ("nftables", &file.nftables)
        };
        let mark = 1u32.checked_shl(rules.masquerade_bit.unwrap_or(14));
        let oom_score_adj =
            Some(file.oom_score_adj.unwrap_or(-999)).filter(|score| (-1000..=1000).contains(score));
        let primary_address = listener(
            "bindAddress",
            &file.bind_address,
            (Ipv4Addr::UNSPECIFIED, 0),
        )?
        .ip();
        Ok(Self {
            mode,
            node_name: node_name(&file.hostname_override)?,
            kubeconfig: Some(&file.client_connection.kubeconfig)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
            master,
            healthz_address: Some(listener(
                "healthzBindAddress",
                &file.healthz_bind_address,
                (Ipv4Addr::UNSPECIFIED, 10256),
            )?),
            metrics_address: Some(listener(
                "metricsBindAddress",
                &file.metrics_bind_address,
                (Ipv4Addr::LOCALHOST, 10249),
            )?),
            must_bind: file.bind_address_hard_fail,
            sync_period: rules.sync_period.or(Duration::from_secs(30)),
            min_sync_period: rules.min_sync_period.or(Duration::from_secs(1)),
            conntrack: file.conntrack.clone(),
            oom_score_adj: oom_score_adj
                .ok_or_else(|| invalid("oomScoreAdj", "it must be from -1000 to 1000"))?,
            ebpf,
            families: families(),
            primary_address: Some(primary_address).filter(|ip| !ip.is_unspecified()),
            pods: pod_traffic(file)?,
            node_port_ranges: node_port_ranges(&file.node_port_addresses, mode)?,
            loopback_node_ports: mode != Mode::Nftables
                && file.iptables.localhost_node_ports != Some(false),
            masquerade_all: rules.masquerade_all,
            mark: mark.ok_or_else(|| {
                invalid(
                    &format!("{section}.masqueradeBit"),
                    "it must be from 0 to 31",
                )
            })?,
        })
    }

    pub fn here(&self, node: &Node) -> Here {
        let (families, zone) = (self.families.clone(), node.zone.clone());
        Here {
            families,
            zone,
            addresses: self.primary_addresses(node),
            masquerade_all: self.masquerade_all,
        }
    }

    pub fn network(&self, node: &Node) -> Network {
        let primary = || {
            self.primary_addresses(node)
                .into_iter()
                .map(IpNet::from)
                .collect()
        };
        let node_port_ranges: Vec<IpNet> = self.node_port_ranges.clone().unwrap_or_else(primary);
        let covers_loopback = node_port_ranges
            .iter()
            .any(|range| range.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST)));
        Network {
            pods: self.pods.clone().unwrap_or_else(|| {
                node.pod_ranges
                    .iter()
                    .copied()
                    .map(PodTraffic::Range)
                    .collect()
            }),
            loopback_node_ports: self.loopback_node_ports && covers_loopback,
            node_port_ranges,
            mark: self.mark,
            tcp_is_liberal: self.conntrack.tcp_be_liberal,
        }
    }

    fn primary_addresses(&self, node: &Node) -> Vec<IpAddr> {
        let known = self.primary_address.iter().chain(&node.addresses).copied();
        Family::BOTH
            .iter()
            .filter_map(|family| known.clone().find(|ip| family.has(*ip)))
            .collect()
    }
}

fn node_name(given: &str) -> Result<String, Problem> {
    let host = || nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned());
    let name = if given.is_empty() {
        host().unwrap_or_default()
    } else {
        given.to_owned()
    };
    let name = Some(name.trim().to_lowercase()).filter(|name| !name.is_empty());
    name.ok_or_else(|| invalid("hostnameOverride", "the node has no name"))
}

/// An address, with or without a port.
fn listener(field: &str, text: &str, default: (Ipv4Addr, u16)) -> Result<SocketAddr, Problem> {
    if text.is_empty() {
        return Ok(default.into());
    }
    let address = text
        .parse()
        .or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, default.1)));
    address.map_err(|_| invalid(field, format!("{text:?} is not an IP address")))
}

fn ranges<'a>(field: &str, texts: impl Iterator<Item = &'a str>) -> Result<Vec<IpNet>, Problem> {
    let range = |text| {
        parse_range(text)
            .ok_or_else(|| invalid(field, format!("{text:?} is not a range such as 10.0.0.0/8")))
    };
    texts.map(range).collect()
}

fn pod_traffic(file: &File) -> Result<Option<Vec<PodTraffic>>, Problem> {
    let cluster = ranges("clusterCIDR", component::flags::list(&file.cluster_cidr))?;
    if Family::BOTH.iter().any(|family| {
        cluster
            .iter()
            .filter(|range| family.has(range.addr()))
            .count()
            > 1
    }) {
        return Err(invalid(
            "clusterCIDR",
            "it may have only one range of each family",
        ));
    }
    let interface = |field, name: &String| {
        let fits = (1..libc::IFNAMSIZ).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_graphic());
        fits.then(|| name.clone())
            .ok_or_else(|| invalid(field, format!("{name:?} is not the name of an interface")))
    };
    let local = &file.detect_local;
    Ok(Some(match file.detect_local_mode.as_str() {
        "" | "ClusterCIDR" => cluster.into_iter().map(PodTraffic::Range).collect(),
        "NodeCIDR" => return Ok(None),
        "BridgeInterface" => {
            vec![PodTraffic::Interface(interface(
                "detectLocal.bridgeInterface",
                &local.bridge_interface,
            )?)]
        }
        "InterfaceNamePrefix" => {
            vec![PodTraffic::InterfacePrefix(interface(
                "detectLocal.interfaceNamePrefix",
                &local.interface_name_prefix,
            )?)]
        }
        other => {
            let known = "ClusterCIDR, NodeCIDR, BridgeInterface and InterfaceNamePrefix";
            return Err(invalid(
                "detectLocalMode",
                format!("{other:?} is none of {known}"),
            ));
        }
    }))
}

/// A family for which no range is given has node ports on all its addresses.
fn node_port_ranges(given: &[String], mode: Mode) -> Result<Option<Vec<IpNet>>, Problem> {
    if given == ["primary"] || (given.is_empty() && mode == Mode::Nftables) {
        return Ok(None);
    }
    let mut ranges = ranges("nodePortAddresses", given.iter().map(String::as_str))?;
    for family in Family::BOTH {
        if !ranges.iter().any(|range| family.has(range.addr())) {
            ranges.push(family.everything());
        }
    }
    Ok(Some(IpNet::aggregate(&ranges)))
}
