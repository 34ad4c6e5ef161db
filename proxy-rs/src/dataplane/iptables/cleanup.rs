//! Removes kube-proxy's iptables chains, and our own.

use std::collections::HashSet;

use super::binaries::{Iptables, Tables};
use super::entry::{is_marker, is_own_entry_rule, is_replaced, is_unshared_entry, marker_rule};
use super::names::{
    ACCEPT, FILTER, HEALTH_CHECKS, KUBE_PROXY_CANARY, KUBE_PROXY_FIREWALL, KUBE_SERVICES, NAT,
    is_built_in, is_own_chain,
};
use super::save_restore::{RestoreScript, SaveOutput};
use crate::dataplane::Error;
use crate::model::IpFamily;

const KUBE_POSTROUTING: &str = "KUBE-POSTROUTING";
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
        with_removal(RestoreScript::default(), saved, is_unwanted)
    })
}

/// Puts the standby marker in place of kube-proxy's chains. It is one step, so that Services are served even if the
/// daemon ends in the middle.
pub(super) fn replacement_with_marker(saved: &SaveOutput) -> RestoreScript {
    let mut script = RestoreScript::default();
    script.set_chain(NAT, KUBE_SERVICES, &[marker_rule()]);
    let is_unwanted = |table: &str, chain: &str| {
        is_kube_proxy_chain(chain) && (table, chain) != (NAT, KUBE_SERVICES)
    };
    with_removal(script, saved, is_unwanted)
}

/// A kube-proxy in `iptables` mode answers this within its sync period: it writes all its rules, and the canary, again.
pub(super) fn canary_removal(saved: &SaveOutput) -> RestoreScript {
    with_removal(RestoreScript::default(), saved, |_, chain| {
        chain == KUBE_PROXY_CANARY
    })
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
    // We may have overwritten its rules without its noticing. Without the canary, it writes them again.
    let needs_resync = !is_replaced(saved);
    let is_unwanted_chain = |table: &str, chain: &str| {
        is_unwanted(chain)
            || (!has_kube_proxy_started && is_unshared_entry(saved, table, chain))
            || (needs_resync && chain == KUBE_PROXY_CANARY)
    };
    let mut script = RestoreScript::default();
    for rule in saved.rules().filter(is_own_entry_rule) {
        if !is_unwanted_chain(rule.table, rule.chain) {
            script.delete(&rule);
        }
    }
    with_removal(script, saved, is_unwanted_chain)
}

/// Adds the removal of chains, and of the jumps to them from built-in chains. A chain that another program's chain
/// jumps to cannot be deleted, so it is only flushed. One that our remaining chains jump to is an entry, and stays.
fn with_removal(
    mut script: RestoreScript,
    saved: &SaveOutput,
    is_unwanted: impl Fn(&str, &str) -> bool,
) -> RestoreScript {
    let unwanted: HashSet<_> = saved
        .chains()
        .filter(|(table, chain)| is_unwanted(table, chain))
        .collect();
    let mut entries = HashSet::new();
    let mut still_referenced = HashSet::new();
    for jump in saved.rules() {
        let target = (jump.table, jump.target());
        let goes_anyway = unwanted.contains(&(jump.table, jump.chain))
            || script.declares(jump.table, jump.chain)
            || is_own_entry_rule(&jump);
        if goes_anyway || !unwanted.contains(&target) {
            continue;
        }
        if is_built_in(jump.chain) {
            script.delete(&jump);
        } else if is_own_chain(jump.chain) {
            entries.insert(target);
        } else {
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
            ":KUBE-POSTROUTING - [0:0]",
            ":KUBE-PROXY-CANARY - [0:0]\n-A KUBE-SERVICES -j KUBE-NODEPORTS",
        ] {
            assert_eq!(
                script_for(&format!("{CHAIN}-A {OURS}{sign}\n")),
                format!("*nat\n-D {OURS}COMMIT\n")
            );
        }
    }

    #[test]
    fn a_kube_proxy_that_has_a_canary_but_no_rules_is_made_to_write_them() {
        assert_eq!(
            script_for(&format!("{CHAIN}-A {OURS}:KUBE-PROXY-CANARY - [0:0]\n")),
            format!("*nat\n:KUBE-PROXY-CANARY - [0:0]\n-D {OURS}-X KUBE-PROXY-CANARY\nCOMMIT\n")
        );
    }

    #[test]
    fn the_marker_replaces_kube_proxy_in_one_transaction() {
        let saved = SaveOutput(format!(
            "{CHAIN}:KUBE-SVC-A - [0:0]\n-A KUBE-SERVICES -j KUBE-SVC-A\n"
        ));
        assert_eq!(
            replacement_with_marker(&saved).text(),
            format!(
                "*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-SVC-A - [0:0]\n-A KUBE-SERVICES {}\n-X KUBE-SVC-A\nCOMMIT\n",
                marker_rule()
            )
        );
    }
}
