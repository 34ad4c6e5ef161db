//! Removes kube-proxy's iptables chains, and our own.

use std::collections::HashSet;

use super::binaries::{Iptables, Tables};
use super::entry::{is_marker, is_own_entry_rule, is_unshared_entry};
use super::names::{
    ACCEPT, FILTER, HEALTH_CHECKS, KUBE_PROXY_FIREWALL, KUBE_SERVICES, NAT, is_built_in,
    is_own_chain,
};
use super::save_restore::{RestoreScript, Rule, SaveOutput};
use crate::dataplane::Error;
use crate::model::IpFamily;

const KUBE_POSTROUTING: &str = "KUBE-POSTROUTING";
const KUBE_PROXY_CANARY: &str = "KUBE-PROXY-CANARY";
/// `KUBE-MARK-MASQ` is not listed, because CNI plugins jump to it. Nor are the kubelet's chains.
const KUBE_PROXY_CHAINS: [&str; 12] = [
    KUBE_SERVICES,
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    KUBE_POSTROUTING,
    "KUBE-FORWARD",
    KUBE_PROXY_FIREWALL,
    KUBE_PROXY_CANARY,
    // Of `ipvs` mode.
    "KUBE-NODE-PORT",
    "KUBE-LOAD-BALANCER",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
];
const KUBE_PROXY_CHAIN_PREFIXES: [&str; 6] = [
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-EXT-",
    "KUBE-FW-",
    "KUBE-SEP-",
    "KUBE-XLB-",
];

fn is_kube_proxy_chain(chain: &str) -> bool {
    KUBE_PROXY_CHAINS.contains(&chain)
        || KUBE_PROXY_CHAIN_PREFIXES
            .iter()
            .any(|prefix| chain.starts_with(prefix))
}

/// Removes kube-proxy's chains. Of ours, it keeps either those of `iptables` mode or the standby marker.
pub(crate) fn remove_previous_proxy_chains(
    family: IpFamily,
    keep_own_chains: bool,
) -> Result<(), Error> {
    in_each_back_end(family, |saved| {
        let is_unwanted = |table: &str, chain: &str| {
            if keep_own_chains {
                is_kube_proxy_chain(chain)
            } else {
                is_own_chain(chain)
                    || (is_kube_proxy_chain(chain) && !is_marker(saved, table, chain))
            }
        };
        removal(saved, is_unwanted, |_| false)
    })
}

/// A kube-proxy that still runs notices that its chains are gone, and writes them again within its sync period. So it
/// takes over once we have stopped, and one that has ended leaves no stale rules in place of ours.
pub(super) fn evict_kube_proxy(family: IpFamily) -> Result<(), Error> {
    tracing::warn!(%family, "removing the rules of a kube-proxy that has run beside this proxy");
    remove_previous_proxy_chains(family, true)
}

/// Removes our rules from kube-proxy's chains.
pub(super) fn remove_entries(family: IpFamily) -> Result<(), Error> {
    in_each_back_end(family, |saved| removal_with_entries(saved, |_| false))
}

pub(crate) fn remove_own_chains(family: IpFamily) -> Result<(), Error> {
    let is_own = |chain: &str| is_own_chain(chain) || [ACCEPT, HEALTH_CHECKS].contains(&chain);
    in_each_back_end(family, |saved| removal_with_entries(saved, is_own))
}

fn in_each_back_end(
    family: IpFamily,
    script: impl Fn(&SaveOutput) -> RestoreScript,
) -> Result<(), Error> {
    // Collect first, so that a failure in one back end does not skip the other.
    let results: Vec<_> = Iptables::with_tables(family, &[FILTER, NAT])
        .iter()
        .map(|iptables| iptables.restore(&script(&iptables.save()?)))
        .collect();
    results.into_iter().collect()
}

/// Removes these chains and our entries. Once a kube-proxy has started, the entry chains themselves stay: it makes
/// sure of the jumps to them before it fills them, and then not again for an hour.
fn removal_with_entries(saved: &SaveOutput, is_unwanted: impl Fn(&str) -> bool) -> RestoreScript {
    let has_kube_proxy_started = saved
        .chains()
        .any(|(_, chain)| [KUBE_PROXY_CANARY, KUBE_POSTROUTING].contains(&chain));
    let is_unwanted_chain = |table: &str, chain: &str| {
        is_unwanted(chain) || (!has_kube_proxy_started && is_unshared_entry(saved, table, chain))
    };
    removal(saved, is_unwanted_chain, is_own_entry_rule)
}

/// Removes rules, chains, and the jumps to those from built-in chains. A chain that another program's chain jumps to
/// cannot be deleted, so it is only flushed. One that our remaining chains jump to is an entry, and stays.
fn removal(
    saved: &SaveOutput,
    is_unwanted_chain: impl Fn(&str, &str) -> bool,
    is_unwanted_rule: impl Fn(&Rule<&str, &str>) -> bool,
) -> RestoreScript {
    let unwanted: HashSet<_> = saved
        .chains()
        .filter(|(table, chain)| is_unwanted_chain(table, chain))
        .collect();
    let mut script = RestoreScript::default();
    let mut entries = HashSet::new();
    let mut still_referenced = HashSet::new();
    for rule in saved.rules() {
        if unwanted.contains(&(rule.table, rule.chain)) {
            continue;
        }
        let target = (rule.table, rule.target());
        let is_jump_to_unwanted = unwanted.contains(&target);
        if is_unwanted_rule(&rule) || (is_jump_to_unwanted && is_built_in(rule.chain)) {
            script.delete(&rule);
        } else if is_jump_to_unwanted && is_own_chain(rule.chain) {
            entries.insert(target);
        } else if is_jump_to_unwanted {
            still_referenced.insert(target);
        }
    }
    for &(table, chain) in unwanted.difference(&entries) {
        if still_referenced.contains(&(table, chain)) {
            script.set_chain(table, chain, &[]);
        } else {
            script.remove_chain(table, chain);
        }
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHAIN: &str = "*nat\n:KUBE-SERVICES - [0:0]\n-A OUTPUT -j KUBE-SERVICES\n";
    const OURS: &str = "KUBE-SERVICES -m comment --comment proxy-rs -j PROXY-RS-FRONTENDS\n";

    fn script_for(saved: &str) -> String {
        removal_with_entries(&SaveOutput(saved.to_owned()), |_| false).text()
    }

    #[test]
    fn an_entry_chain_goes_with_our_rule_or_after_it_unless_kube_proxy_has_started() {
        let whole_chain =
            "*nat\n:KUBE-SERVICES - [0:0]\n-D OUTPUT -j KUBE-SERVICES\n-X KUBE-SERVICES\nCOMMIT\n";
        assert_eq!(script_for(&format!("{CHAIN}-A {OURS}")), whole_chain);
        assert_eq!(script_for(CHAIN), whole_chain);
        for sign in [
            ":KUBE-PROXY-CANARY - [0:0]",
            ":KUBE-POSTROUTING - [0:0]",
            "-A KUBE-SERVICES -j KUBE-NODEPORTS",
        ] {
            assert_eq!(
                script_for(&format!("{CHAIN}-A {OURS}{sign}\n")),
                format!("*nat\n-D {OURS}COMMIT\n")
            );
        }
    }
}
