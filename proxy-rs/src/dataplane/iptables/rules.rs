//! Builds the iptables rules for frontends.
//!
//! The `nat` table translates connections that have a backend. The `filter` table rejects or drops those that are still
//! addressed to a frontend after that. Both tables use the same chains to match an address.

use std::net::IpAddr;

use super::load_balancing::{ChainRules, balance};
use super::names::{
    ADDRESSES, CHAIN_PREFIX, FILTER, FORWARD, FRONTENDS, HAIRPINS, INPUT, KUBE_PROXY_FIREWALL,
    KUBE_SERVICES, NAT, NODE_PORTS, OUTPUT, POSTROUTING, SERVICES, hashed_name,
};
use super::save_restore::Rule;
use crate::frontends::{Frontend, FrontendAddress, FrontendKind, Masquerade, Target};
use crate::model::{IpFamily, Protocol};
use crate::network::{LocalTrafficDetector, NetworkConfig};

/// A chain that exists whatever the Services are.
pub(super) struct BaseChain {
    pub table: &'static str,
    pub name: &'static str,
    pub rules: Vec<String>,
}

pub(super) struct RuleBuilder<'a> {
    family: IpFamily,
    network: &'a NetworkConfig,
    /// Matches packets that do not come from a pod. `None` if local traffic detection is off for this family.
    non_pod_match: Option<String>,
    /// Matches packets that are not known to come from a pod.
    unless_known_pod: String,
    mark_for_masquerade: String,
}

impl<'a> RuleBuilder<'a> {
    pub fn new(family: IpFamily, network: &'a NetworkConfig) -> Self {
        Self {
            family,
            network,
            non_pod_match: network.local_traffic_detector(family).map(non_pod_match),
            unless_known_pod: network
                .known_pod_detector(family)
                .as_ref()
                .map(non_pod_match)
                .unwrap_or_default(),
            mark_for_masquerade: format!("-j MARK --or-mark {:#x}", network.masquerade_mark),
        }
    }

    pub fn base_chains(&self) -> Vec<BaseChain> {
        let loopback = self.family.loopback();
        let mark = self.network.masquerade_mark;
        let localhost_node_ports = self.network.localhost_node_ports && self.family == IpFamily::V4;
        let mut frontends = vec![format!("-j {ADDRESSES}")];
        frontends.extend((!localhost_node_ports).then(|| format!("-d {loopback} -j RETURN")));
        let cidrs = self.network.node_port_cidrs(self.family);
        frontends.extend(
            cidrs.map(|cidr| format!("-d {cidr} -m addrtype --dst-type LOCAL -j {NODE_PORTS}")),
        );

        let postrouting = vec![
            format!("-m conntrack --ctstate DNAT -j {HAIRPINS}"),
            format!("-m mark ! --mark {mark:#x}/{mark:#x} -j RETURN"),
            // Clear the mark. A tunnel's outer packet would inherit it, and be masqueraded too.
            format!("-j MARK --xor-mark {mark:#x}"),
            "-j MASQUERADE --random-fully".to_owned(),
        ];
        let filter_hook_rules = |drop_rule: Option<String>| {
            drop_rule
                .into_iter()
                .chain([format!(
                    "-m conntrack --ctstate NEW -j {KUBE_PROXY_FIREWALL}"
                )])
                .collect()
        };
        // Loopback node ports need `route_localnet`. Without this rule, it lets other hosts reach anything that listens
        // on loopback.
        let drop_martians = format!(
            "! -s {loopback} -d {loopback} -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
        );
        // A strict conntrack does not translate a segment outside the window, so its receiver would reset the
        // connection. This also drops traffic that passes the node in only one direction, so it is the last resort.
        let drop_invalid = "-m conntrack --ctstate INVALID -j DROP".to_owned();
        let chain = |table, name, rules| BaseChain { table, name, rules };
        vec![
            chain(NAT, ADDRESSES, Vec::new()),
            chain(NAT, NODE_PORTS, Vec::new()),
            chain(NAT, HAIRPINS, Vec::new()),
            chain(NAT, FRONTENDS, frontends.clone()),
            chain(NAT, SERVICES, vec![format!("-j {KUBE_SERVICES}")]),
            chain(NAT, POSTROUTING, postrouting),
            chain(FILTER, ADDRESSES, Vec::new()),
            chain(FILTER, NODE_PORTS, Vec::new()),
            chain(FILTER, FRONTENDS, frontends),
            chain(
                FILTER,
                INPUT,
                filter_hook_rules(localhost_node_ports.then_some(drop_martians)),
            ),
            chain(
                FILTER,
                FORWARD,
                filter_hook_rules(self.network.is_conntrack_strict.then_some(drop_invalid)),
            ),
            chain(FILTER, OUTPUT, filter_hook_rules(None)),
        ]
    }

    /// The frontend's rules in the base chains. Other frontends may need the same hairpin rules.
    pub fn shared_rules(&self, frontend: &Frontend) -> Vec<Rule> {
        let chain = if frontend.address.is_node_port() {
            NODE_PORTS
        } else {
            ADDRESSES
        };
        let matching = format!(
            "{} -m comment --comment {}",
            destination_match(frontend.address),
            frontend.service.name
        );
        let mut rules = Vec::new();
        if let Some(action) = filter_action(frontend) {
            rules.push(Rule {
                table: FILTER,
                chain,
                text: format!("{matching} {action}"),
            });
        }
        if is_translated(frontend) {
            let jump = format!("{matching} -j {}", frontend_chain_name(frontend.address));
            let jumps = match &*frontend.source_ranges {
                [] => vec![jump],
                source_ranges => source_ranges
                    .iter()
                    .map(|cidr| format!("-s {cidr} {jump}"))
                    .collect(),
            };
            rules.extend(jumps.into_iter().map(|text| Rule {
                table: NAT,
                chain,
                text,
            }));
            rules.extend(frontend.hairpin_ips().map(|ip| self.hairpin_rule(ip)));
        }
        rules
    }

    fn hairpin_rule(&self, ip: IpAddr) -> Rule {
        Rule {
            table: NAT,
            chain: HAIRPINS,
            text: format!("-s {ip} -d {ip} {}", self.mark_for_masquerade),
        }
    }

    /// The chains that belong to this frontend only.
    pub fn frontend_chains(&self, frontend: &Frontend) -> ChainRules {
        let mut chains = ChainRules::new();
        if !is_translated(frontend) {
            return chains;
        }
        let mut rules = Vec::new();
        let non_pod = &self.unless_known_pod;
        if let Some(target) = &frontend.external_target {
            let external_clients = format!("{non_pod} -m addrtype ! --src-type LOCAL");
            rules.extend(balance(
                frontend,
                &external_clients,
                target.backends(),
                &mut chains,
            ));
            rules.push(format!("{external_clients} -j RETURN"));
        }
        let masqueraded = match frontend.masquerade {
            Masquerade::Always => Some(String::new()),
            Masquerade::UnlessPod => self.non_pod_match.clone(),
            Masquerade::FromNode => Some(format!("{non_pod} -m addrtype --src-type LOCAL")),
        };
        rules.extend(masqueraded.map(|clients| format!("{clients} {}", self.mark_for_masquerade)));
        rules.extend(balance(
            frontend,
            "",
            frontend.target.backends(),
            &mut chains,
        ));
        chains.insert(frontend_chain_name(frontend.address), rules);
        chains
    }

    /// Rules with the frontend's matches and targets, for a dry run. Jumps to our chains are left out, since those
    /// chains may not exist.
    pub fn dry_run_rules(&self, frontend: &Frontend) -> Vec<String> {
        let rules = self.frontend_chains(frontend).into_values().flatten();
        let is_self_contained = |rule: &String| !rule.contains(&format!("-j {CHAIN_PREFIX}"));
        rules
            .filter(is_self_contained)
            .chain([format!("{} -j RETURN", destination_match(frontend.address))])
            .collect()
    }
}

fn non_pod_match(detector: &LocalTrafficDetector) -> String {
    match detector {
        LocalTrafficDetector::Cidr(cidr) => format!("! -s {cidr}"),
        LocalTrafficDetector::BridgeInterface(name) => format!("! -i {name}"),
        LocalTrafficDetector::InterfaceNamePrefix(prefix) => format!("! -i {prefix}+"),
    }
}

fn frontend_chain_name(address: FrontendAddress) -> String {
    hashed_name(&address.to_string())
}

fn is_translated(frontend: &Frontend) -> bool {
    frontend.kind != FrontendKind::HealthCheck && frontend.backends().next().is_some()
}

/// The end of the rule in the `filter` table for connections to the frontend that were not translated.
fn filter_action(frontend: &Frontend) -> Option<&'static str> {
    match frontend.target {
        _ if frontend.kind == FrontendKind::HealthCheck => Some("-j ACCEPT"),
        // The kernel rate-limits ICMP errors, but not TCP resets.
        Target::Reject if frontend.address.protocol == Protocol::Tcp => {
            Some("-j REJECT --reject-with tcp-reset")
        }
        Target::Reject => Some("-j REJECT"),
        Target::Drop => Some("-j DROP"),
        Target::Backends(_) if !frontend.source_ranges.is_empty() => Some("-j DROP"),
        // The node's own connection may have been translated to a `hostNetwork` backend that has this very address.
        Target::Backends(_) if frontend.external_target == Some(Target::Drop) => {
            Some("-m addrtype ! --src-type LOCAL -j DROP")
        }
        Target::Backends(_) => None,
    }
}

fn destination_match(address: FrontendAddress) -> String {
    let FrontendAddress { ip, port, protocol } = address;
    let host = if address.is_node_port() {
        String::new()
    } else {
        format!("-d {ip} ")
    };
    format!("{host}-p {protocol} -m {protocol} --dport {port}")
}
