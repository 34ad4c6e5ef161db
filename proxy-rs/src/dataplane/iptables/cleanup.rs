//! Removes kube-proxy's iptables chains, and our own.

use std::collections::HashSet;

use super::binaries::{Iptables, Tables};
use super::entry::{is_marker, is_own_entry};
use super::names::{
    ACCEPT, FILTER, HEALTH_CHECKS, KUBE_PROXY_FIREWALL, KUBE_SERVICES, is_built_in, is_own_chain,
};
use super::save_restore::{RestoreScript, SaveOutput};
use crate::dataplane::Error;
use crate::model::IpFamily;

/// `KUBE-MARK-MASQ` is not listed, because CNI plugins jump to it. Nor are the kubelet's chains.
const KUBE_PROXY_CHAINS: [&str; 12] = [
    KUBE_SERVICES,
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-POSTROUTING",
    "KUBE-FORWARD",
    KUBE_PROXY_FIREWALL,
    "KUBE-PROXY-CANARY",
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
    remove_chains(family, |saved, table, chain| {
        if keep_own_chains {
            is_kube_proxy_chain(chain)
        } else {
            is_own_chain(chain) || (is_kube_proxy_chain(chain) && !is_marker(saved, table, chain))
        }
    })
}

/// Removes those of kube-proxy's chains that hold our rules.
pub(super) fn remove_entries(family: IpFamily) -> Result<(), Error> {
    remove_chains(family, is_own_entry)
}

pub(crate) fn remove_own_chains(family: IpFamily) -> Result<(), Error> {
    remove_chains(family, |saved, table, chain| {
        is_own_chain(chain)
            || [ACCEPT, HEALTH_CHECKS].contains(&chain)
            || is_own_entry(saved, table, chain)
    })
}

/// Removes chains, and the jumps to them from built-in chains, in every back end. A chain that another program's chain
/// jumps to cannot be deleted, so it is only flushed. One that our remaining chains jump to is an entry, and stays.
fn remove_chains(
    family: IpFamily,
    should_remove: impl Fn(&SaveOutput, &str, &str) -> bool,
) -> Result<(), Error> {
    let remove_from = |iptables: &Iptables| {
        let saved = iptables.save()?;
        let unwanted: HashSet<_> = saved
            .chains()
            .filter(|(table, chain)| should_remove(&saved, table, chain))
            .collect();
        let mut script = RestoreScript::default();
        let mut entries = HashSet::new();
        let mut still_referenced = HashSet::new();
        for jump in saved.rules() {
            let target = (jump.table, jump.target());
            if unwanted.contains(&(jump.table, jump.chain)) || !unwanted.contains(&target) {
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
        iptables.restore(&script)
    };
    // Collect first, so that a failure in one back end does not skip the other.
    let results: Vec<_> = Iptables::with_table(family, FILTER)
        .iter()
        .map(remove_from)
        .collect();
    results.into_iter().collect()
}
