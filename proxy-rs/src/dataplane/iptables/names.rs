//! The names of tables and chains. Those of our chains are stored state: a later release must recognise them.

use crate::dataplane::hash::short_hash;

pub(super) const NAT: &str = "nat";
pub(super) const FILTER: &str = "filter";
pub(super) const MANGLE: &str = "mangle";

pub(super) const CHAIN_PREFIX: &str = "PROXY-RS-";
pub(super) const SERVICES: &str = "PROXY-RS-SERVICES";
pub(super) const FRONTENDS: &str = "PROXY-RS-FRONTENDS";
pub(super) const ADDRESSES: &str = "PROXY-RS-ADDRESSES";
pub(super) const NODE_PORTS: &str = "PROXY-RS-NODE-PORTS";
pub(super) const HAIRPINS: &str = "PROXY-RS-HAIRPINS";
pub(super) const POSTROUTING: &str = "PROXY-RS-POSTROUTING";
pub(super) const INPUT: &str = "PROXY-RS-INPUT";
pub(super) const FORWARD: &str = "PROXY-RS-FORWARD";
pub(super) const OUTPUT: &str = "PROXY-RS-OUTPUT";
pub(super) const DRY_RUN: &str = "PROXY-RS-REHEARSAL";
/// Accepts forwarded Service traffic. Every proxy mode may create it.
pub(super) const ACCEPT: &str = "PROXY-RS-ACCEPT";
/// Accepts connections to health check node ports. Every proxy mode may create it.
pub(super) const HEALTH_CHECKS: &str = "PROXY-HEALTH-CHECK-PORTS";
/// kube-proxy's chain that requests masquerading. Every proxy mode keeps it, and none removes it.
pub(super) const MARK_MASQ: &str = "KUBE-MARK-MASQ";
/// Two more of kube-proxy's chains, through which packets reach ours: see `entry.rs`.
pub(super) const KUBE_SERVICES: &str = "KUBE-SERVICES";
pub(super) const KUBE_PROXY_FIREWALL: &str = "KUBE-PROXY-FIREWALL";
/// kube-proxy's `iptables` mode polls this empty chain to learn that its rules were flushed.
pub(super) const KUBE_PROXY_CANARY: &str = "KUBE-PROXY-CANARY";

/// A rule in a built-in chain that jumps to one of ours, as upstream's `iptablesJumpChain`.
pub(super) struct Jump {
    pub table: &'static str,
    pub from: &'static str,
    pub to: &'static str,
}

impl Jump {
    const fn new(table: &'static str, from: &'static str, to: &'static str) -> Self {
        Self { table, from, to }
    }
}

pub(super) const JUMPS: [Jump; 6] = [
    Jump::new(NAT, "PREROUTING", SERVICES),
    Jump::new(NAT, "OUTPUT", SERVICES),
    Jump::new(NAT, "POSTROUTING", POSTROUTING),
    Jump::new(FILTER, "INPUT", INPUT),
    Jump::new(FILTER, "FORWARD", FORWARD),
    Jump::new(FILTER, "OUTPUT", OUTPUT),
];

pub(crate) fn is_built_in(chain: &str) -> bool {
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"].contains(&chain)
}

/// Whether the chain belongs to our `iptables` mode. [`ACCEPT`] does not, since all modes share it.
pub(super) fn is_own_chain(chain: &str) -> bool {
    chain.starts_with(CHAIN_PREFIX) && chain != ACCEPT
}

/// The name of the chain or `recent` list that `key` identifies.
pub(super) fn hashed_name(key: &str) -> String {
    format!("{CHAIN_PREFIX}{}", short_hash(key))
}
