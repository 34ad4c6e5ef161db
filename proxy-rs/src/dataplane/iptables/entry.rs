//! Leads packets to our rules through chains that kube-proxy rewrites in its first sync, in `iptables` and `ipvs` mode.
//! That cuts off the stale rules of a proxy-rs that has ended, at the moment when kube-proxy has its own.
//!
//! Our `iptables` mode jumps through these chains. The other modes have one of the markers of `standby.rs` there.

use super::names::{FILTER, FRONTENDS, KUBE_PROXY_FIREWALL, KUBE_SERVICES, NAT};
use super::save_restore::{RestoreScript, Rule, SaveOutput};
use crate::dataplane::standby::ENTRY_MARK;

/// The table and the name of each chain. Both of those modes have these two.
const ENTRY_CHAINS: [(&str, &str); 2] = [(NAT, KUBE_SERVICES), (FILTER, KUBE_PROXY_FIREWALL)];

/// Tells our rule in such a chain from kube-proxy's.
const OWN_COMMENT: &str = "-m comment --comment proxy-rs ";

pub(crate) fn is_entry_chain(table: &str, chain: &str) -> bool {
    ENTRY_CHAINS.contains(&(table, chain))
}

pub(super) fn is_own_entry_rule(rule: &Rule<&str, &str>) -> bool {
    is_entry_chain(rule.table, rule.chain) && rule.text.starts_with(OWN_COMMENT)
}

/// Whether each entry chain holds our rule.
pub(super) fn has_entries(saved: &SaveOutput) -> bool {
    let own = saved.rules().filter(is_own_entry_rule);
    let chains: Vec<_> = own.map(|rule| (rule.table, rule.chain)).collect();
    ENTRY_CHAINS.iter().all(|chain| chains.contains(chain))
}

/// Whether this is an entry chain that holds no rule of another program's.
pub(super) fn is_unshared_entry(saved: &SaveOutput, table: &str, chain: &str) -> bool {
    is_entry_chain(table, chain)
        && saved
            .rules_in(table, chain)
            .all(|rule| rule.starts_with(OWN_COMMENT))
}

/// Whether a kube-proxy has its rules there.
pub(super) fn is_replaced(saved: &SaveOutput) -> bool {
    !is_unshared_entry(saved, NAT, KUBE_SERVICES)
}

pub(super) fn add_entries(script: &mut RestoreScript) {
    for (table, chain) in ENTRY_CHAINS {
        script.set_chain(table, chain, &[format!("{OWN_COMMENT}-j {FRONTENDS}")]);
    }
}

/// Written as iptables prints it.
pub(super) fn marker_rule() -> String {
    format!("{OWN_COMMENT}-j CONNMARK --set-xmark {ENTRY_MARK:#x}/{ENTRY_MARK:#x}")
}

/// Whether this chain holds the marker, and nothing else.
pub(super) fn is_marker(saved: &SaveOutput, table: &str, chain: &str) -> bool {
    is_entry_chain(table, chain) && saved.rules_in(table, chain).eq([marker_rule()])
}
