//! What every mode does in iptables: lets Services through a closed `FORWARD` chain, and removes old rules.

use std::collections::HashSet;

use component::Causes;

use super::rules::{self, ACCEPT};
use super::tool::{Rule, Script, Tables, Tool, is_built_in};
use crate::dataplane::Error;
use crate::model::Family;

/// `KUBE-MARK-MASQ` stays, since CNI plugins jump to it; so do the kubelet's chains.
const UPSTREAM_CHAINS: [&str; 7] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-POSTROUTING",
    "KUBE-FORWARD",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
];
const UPSTREAM_PREFIXES: [&str; 6] = [
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-EXT-",
    "KUBE-FW-",
    "KUBE-SEP-",
    "KUBE-XLB-",
];

/// Accepts masqueraded Service traffic where the policy of `FORWARD` would drop it, which no other table can undo.
/// The rule goes last, so that it overrides no one's drop.
pub(crate) fn admit_forwarding(family: Family, mark: u32) {
    let admit = |tool: &Tool| {
        let forward = tool.list("filter", "FORWARD")?;
        if !forward.contains("-P FORWARD DROP") {
            return Ok(());
        }
        let marked = format!("-m mark --mark {mark:#x}/{mark:#x} -j ACCEPT");
        let mut script = Script::default();
        if !tool
            .list("filter", ACCEPT)
            .is_ok_and(|present| present.contains(&marked))
        {
            script.set_chain(
                "filter",
                ACCEPT,
                &[
                    marked,
                    "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".into(),
                ],
            );
        }
        if !forward.contains(ACCEPT) {
            script.append(&Rule {
                table: "filter",
                chain: "FORWARD",
                text: format!("-j {ACCEPT}"),
            });
        }
        tool.restore(&script)
    };
    for error in Tool::holding(family, "filter")
        .iter()
        .filter_map(|tool| admit(tool).err())
    {
        tracing::warn!(error = %Causes(&error), "cannot make sure that the FORWARD chain lets Services through");
    }
}

/// Removes kube-proxy's chains, and those of our `iptables` mode unless it is running.
pub(crate) fn retire(family: Family, keep_ours: bool) -> Result<(), Error> {
    let is_upstream = |chain: &str| {
        UPSTREAM_CHAINS.contains(&chain)
            || UPSTREAM_PREFIXES
                .iter()
                .any(|prefix| chain.starts_with(prefix))
    };
    purge(family, |chain| {
        is_upstream(chain) || (!keep_ours && rules::is_ours(chain))
    })
}

pub(crate) fn remove_ours(family: Family) -> Result<(), Error> {
    purge(family, |chain| rules::is_ours(chain) || chain == ACCEPT)
}

/// Removes chains and the jumps to them from built-in chains. One that someone else's chain leads to is only emptied.
fn purge(family: Family, doomed: impl Fn(&str) -> bool) -> Result<(), Error> {
    let purge_with = |tool: &Tool| {
        let saved = tool.save()?;
        let mut script = Script::default();
        let mut needed = HashSet::new();
        for jump in saved
            .rules()
            .filter(|rule| !doomed(rule.chain) && doomed(rule.target()))
        {
            if is_built_in(jump.chain) {
                script.delete(&jump);
            } else {
                needed.insert((jump.table, jump.target()));
            }
        }
        for (table, chain) in saved.chains().filter(|(_, chain)| doomed(chain)) {
            if needed.contains(&(table, chain)) {
                script.set_chain(table, chain, &[]);
            } else {
                script.remove_chain(table, chain);
            }
        }
        tool.restore(&script)
    };
    let outcomes: Vec<_> = Tool::holding(family, "filter")
        .iter()
        .map(purge_with)
        .collect();
    outcomes.into_iter().collect()
}
