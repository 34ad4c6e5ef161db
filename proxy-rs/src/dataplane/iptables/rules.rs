//! Frontends in the words of iptables.
//!
//! The `nat` table sends on what has a backend. The `filter` table refuses or drops what is then still addressed to
//! a frontend. Both have the same chains for finding an address.

use std::net::IpAddr;

use super::choice::{ChainRules, choose};
use super::tool::Rule;
use crate::dataplane::digest;
use crate::frontends::{Address, Frontend, Kind, Masquerade, Target};
use crate::model::{Family, Protocol};
use crate::network::{Network, PodTraffic};

pub(super) const PREFIX: &str = "PROXY-RS-";
const SERVICES: &str = "PROXY-RS-SERVICES";
pub(super) const ADDRESSES: &str = "PROXY-RS-ADDRESSES";
pub(super) const NODE_PORTS: &str = "PROXY-RS-NODE-PORTS";
pub(super) const HAIRPINS: &str = "PROXY-RS-HAIRPINS";
const POSTROUTING: &str = "PROXY-RS-POSTROUTING";
const INPUT: &str = "PROXY-RS-INPUT";
const FORWARD: &str = "PROXY-RS-FORWARD";
const OUTPUT: &str = "PROXY-RS-OUTPUT";
pub(super) const REHEARSAL: &str = "PROXY-RS-REHEARSAL";
/// Every mode may have this chain, so it does not count as this mode's.
pub(super) const ACCEPT: &str = "PROXY-RS-ACCEPT";

/// Table, built-in chain, and our chain that it leads to.
pub(super) const JUMPS: [(&str, &str, &str); 6] = [
    ("nat", "PREROUTING", SERVICES),
    ("nat", "OUTPUT", SERVICES),
    ("nat", "POSTROUTING", POSTROUTING),
    ("filter", "INPUT", INPUT),
    ("filter", "FORWARD", FORWARD),
    ("filter", "OUTPUT", OUTPUT),
];

pub(super) fn is_ours(chain: &str) -> bool {
    chain.starts_with(PREFIX) && chain != ACCEPT
}

fn chain_of(address: Address) -> String {
    format!("{PREFIX}{}", digest(&address.to_string()))
}

pub(super) struct Writer<'a> {
    family: Family,
    network: &'a Network,
    /// Matches what is known not to come from a pod.
    stranger: Option<String>,
    set_mark: String,
}

impl<'a> Writer<'a> {
    pub fn new(family: Family, network: &'a Network) -> Self {
        let stranger = network.pod_traffic(family).map(|pods| match pods {
            PodTraffic::Range(range) => format!("! -s {range}"),
            PodTraffic::Interface(name) => format!("! -i {name}"),
            PodTraffic::InterfacePrefix(prefix) => format!("! -i {prefix}+"),
        });
        Self {
            family,
            network,
            stranger,
            set_mark: format!("-j MARK --or-mark {:#x}", network.mark),
        }
    }

    pub fn fixed_chains(&self) -> Vec<(&'static str, &'static str, Vec<String>)> {
        let (loopback, mark) = (self.family.loopback(), self.network.mark);
        let on_loopback = self.network.loopback_node_ports && self.family == Family::V4;
        let mut services = vec![format!("-j {ADDRESSES}")];
        services.extend((!on_loopback).then(|| format!("-d {loopback} -j RETURN")));
        let ranges = self.network.node_port_ranges(self.family);
        services.extend(
            ranges.map(|range| format!("-d {range} -m addrtype --dst-type LOCAL -j {NODE_PORTS}")),
        );

        let postrouting = vec![
            format!("-m conntrack --ctstate DNAT -j {HAIRPINS}"),
            format!("-m mark ! --mark {mark:#x}/{mark:#x} -j RETURN"),
            // A tunnel's outer packet inherits the mark, and would be masqueraded too if it were left set.
            format!("-j MARK --xor-mark {mark:#x}"),
            "-j MASQUERADE --random-fully".to_owned(),
        ];
        let screen = |first: Option<String>| {
            first
                .into_iter()
                .chain([format!("-m conntrack --ctstate NEW -j {SERVICES}")])
                .collect()
        };
        // `route_localnet` would otherwise let neighbours reach whatever listens on loopback.
        let martians = format!(
            "! -s {loopback} -d {loopback} -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
        );
        // Such a packet would go on untranslated, and be answered with a reset.
        let invalid = "-m conntrack --ctstate INVALID -j DROP".to_owned();
        vec![
            ("nat", ADDRESSES, Vec::new()),
            ("nat", NODE_PORTS, Vec::new()),
            ("nat", HAIRPINS, Vec::new()),
            ("nat", SERVICES, services.clone()),
            ("nat", POSTROUTING, postrouting),
            ("filter", ADDRESSES, Vec::new()),
            ("filter", NODE_PORTS, Vec::new()),
            ("filter", SERVICES, services),
            ("filter", INPUT, screen(on_loopback.then_some(martians))),
            (
                "filter",
                FORWARD,
                screen((!self.network.tcp_is_liberal).then_some(invalid)),
            ),
            ("filter", OUTPUT, screen(None)),
        ]
    }

    /// The frontend's rules in the fixed chains.
    pub fn shared_rules(&self, frontend: &Frontend) -> Vec<Rule> {
        let chain = if frontend.address.is_node_port() {
            NODE_PORTS
        } else {
            ADDRESSES
        };
        let matching = format!(
            "{} -m comment --comment {}",
            destination(frontend.address),
            frontend.service.name
        );
        let filter =
            untranslated_verdict(frontend).map(|verdict| format!("{matching} -j {verdict}"));
        let mut rules: Vec<_> = filter
            .map(|text| Rule {
                table: "filter",
                chain,
                text,
            })
            .into_iter()
            .collect();
        if is_translated(frontend) {
            let jump = format!("{matching} -j {}", chain_of(frontend.address));
            let jumps = match &*frontend.sources {
                [] => vec![jump],
                sources => sources
                    .iter()
                    .map(|range| format!("-s {range} {jump}"))
                    .collect(),
            };
            rules.extend(jumps.into_iter().map(|text| Rule {
                table: "nat",
                chain,
                text,
            }));
            rules.extend(frontend.hairpins().map(|ip| self.hairpin(ip)));
        }
        rules
    }

    fn hairpin(&self, ip: IpAddr) -> Rule {
        Rule {
            table: "nat",
            chain: HAIRPINS,
            text: format!("-s {ip} -d {ip} {}", self.set_mark),
        }
    }

    /// The chains that are the frontend's alone.
    pub fn own_chains(&self, frontend: &Frontend) -> ChainRules {
        let (mut chains, mut rules) = (ChainRules::new(), Vec::new());
        if !is_translated(frontend) {
            return chains;
        }
        let no_pod = self.stranger.as_deref().unwrap_or_default();
        if let Some(target) = &frontend.outside {
            let outsiders = format!("{no_pod} -m addrtype ! --src-type LOCAL");
            rules.extend(choose(frontend, &outsiders, target.backends(), &mut chains));
            rules.push(format!("{outsiders} -j RETURN"));
        }
        let masqueraded = match frontend.masquerade {
            Masquerade::Always => Some(String::new()),
            Masquerade::UnlessPod => self.stranger.clone(),
            Masquerade::FromNode => Some(format!("{no_pod} -m addrtype --src-type LOCAL")),
        };
        rules.extend(masqueraded.map(|clients| format!("{clients} {}", self.set_mark)));
        rules.extend(choose(
            frontend,
            "",
            frontend.target.backends(),
            &mut chains,
        ));
        chains.insert(chain_of(frontend.address), rules);
        chains
    }

    /// Rules that need all that the frontend needs of the kernel.
    pub fn rehearsal(&self, frontend: &Frontend) -> Vec<String> {
        let rules = self.own_chains(frontend).into_values().flatten();
        let leads_nowhere = |rule: &String| !rule.contains(&format!("-j {PREFIX}"));
        rules
            .filter(leads_nowhere)
            .chain([format!("{} -j RETURN", destination(frontend.address))])
            .collect()
    }
}

fn is_translated(frontend: &Frontend) -> bool {
    frontend.kind != Kind::HealthCheck && frontend.backends().next().is_some()
}

fn untranslated_verdict(frontend: &Frontend) -> Option<&'static str> {
    let drops_some = frontend.outside == Some(Target::Drop) || !frontend.sources.is_empty();
    match frontend.target {
        _ if frontend.kind == Kind::HealthCheck => Some("ACCEPT"),
        // The kernel limits the rate of ICMP errors, but not of resets.
        Target::Refuse if frontend.address.protocol == Protocol::Tcp => {
            Some("REJECT --reject-with tcp-reset")
        }
        Target::Refuse => Some("REJECT"),
        Target::Drop => Some("DROP"),
        Target::Backends(_) => drops_some.then_some("DROP"),
    }
}

fn destination(address: Address) -> String {
    let Address { ip, port, protocol } = address;
    let host = if address.is_node_port() {
        String::new()
    } else {
        format!("-d {ip} ")
    };
    format!("{host}-p {protocol} -m {protocol} --dport {port}")
}
