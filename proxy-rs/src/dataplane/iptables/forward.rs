//! Lets Service traffic through a `FORWARD` chain whose policy is `DROP`.
//!
//! Every proxy mode needs this, because an accept in an nftables table cannot override a drop in iptables.

use component::Causes;

use super::binaries::{Iptables, Tables};
use super::names::{ACCEPT, FILTER};
use super::save_restore::{RestoreScript, Rule};
use crate::dataplane::Error;
use crate::model::IpFamily;

/// Accepts packets that have the masquerade `mark` or belong to an established connection. Failures are only logged.
pub(super) fn ensure_rules(family: IpFamily, mark: u32) {
    for iptables in Iptables::with_table(family, FILTER) {
        if let Err(error) = ensure_rules_in(&iptables, mark) {
            tracing::warn!(error = %Causes(&error), "cannot make sure that the FORWARD chain lets Services through");
        }
    }
}

fn ensure_rules_in(iptables: &Iptables, mark: u32) -> Result<(), Error> {
    let forward = iptables.list(FILTER, "FORWARD")?;
    if !forward.contains("-P FORWARD DROP") {
        return Ok(());
    }
    let accept_marked = format!("-m mark --mark {mark:#x}/{mark:#x} -j ACCEPT");
    let accept_established = "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".to_owned();
    let is_current = iptables
        .list(FILTER, ACCEPT)
        .is_ok_and(|rules| rules.contains(&accept_marked));
    let mut script = RestoreScript::default();
    if !is_current {
        script.set_chain(FILTER, ACCEPT, &[accept_marked, accept_established]);
    }
    if !forward.contains(ACCEPT) {
        // The jump is appended, so that it overrides only the policy and not anyone's drop rules.
        script.append(&Rule {
            table: FILTER,
            chain: "FORWARD",
            text: format!("-j {ACCEPT}"),
        });
    }
    iptables.restore(&script)
}
