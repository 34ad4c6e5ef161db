//! The iptables rules that every proxy mode needs, for the sake of the node's other software.
//!
//! An accept in an nftables table cannot override a drop in iptables, and CNI plugins jump to a chain of kube-proxy's.

use component::Causes;

use super::binaries::{Iptables, Tables};
use super::jump_placement::{Position, place_jump, rules_of};
use super::names::{ACCEPT, FILTER, HEALTH_CHECKS, MARK_MASQ, NAT};
use super::save_restore::{RestoreScript, Rule};
use crate::dataplane::Error;
use crate::model::IpFamily;

/// What the rules of one IP family depend on.
pub(in crate::dataplane) struct HostRules {
    pub masquerade_mark: u32,
    pub health_check_ports: Vec<u16>,
}

impl HostRules {
    /// Failures are only logged, since most nodes serve Services without these rules.
    pub(super) fn ensure(&self, family: IpFamily) {
        let mark = self.masquerade_mark;
        let forwarded = [
            format!("-m mark --mark {mark:#x}/{mark:#x} -j ACCEPT"),
            "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".to_owned(),
        ];
        let ports = self.health_check_ports.iter();
        let health_checks: Vec<_> = ports
            .map(|port| format!("-p tcp -m tcp --dport {port} -j ACCEPT"))
            .collect();
        let back_ends = Iptables::with_tables(family, &[FILTER]);
        for iptables in &back_ends {
            for (built_in, chain, rules) in [
                ("FORWARD", ACCEPT, &forwarded[..]),
                ("INPUT", HEALTH_CHECKS, &health_checks[..]),
            ] {
                if let Err(error) = ensure_accept(iptables, built_in, chain, rules) {
                    tracing::warn!(error = %Causes(&error), "cannot make sure that the {built_in} chain lets Services through");
                }
            }
        }
        if !back_ends.is_empty()
            && let Err(error) = ensure_mark_masq(&Iptables::detect(family), mark)
        {
            tracing::warn!(error = %Causes(&error), "cannot create {MARK_MASQ}, which host ports may need");
        }
    }
}

/// The `portmap` plugin jumps to this chain if its `externalSetMarkChain` names it.
fn ensure_mark_masq(iptables: &Iptables, mark: u32) -> Result<(), Error> {
    let rules = [format!("-j MARK --set-xmark {mark:#x}/{mark:#x}")];
    let mut script = RestoreScript::default();
    if !has_rules(iptables, NAT, MARK_MASQ, &rules) {
        script.set_chain(NAT, MARK_MASQ, &rules);
    }
    iptables.restore(&script)
}

/// If `built_in` ends by dropping everything, makes it jump to `chain` just before that. So the chain overrides only
/// the firewall's default, and no drop of a NetworkPolicy.
fn ensure_accept(
    iptables: &Iptables,
    built_in: &'static str,
    chain: &str,
    rules: &[String],
) -> Result<(), Error> {
    let listing = iptables.list(FILTER, built_in)?;
    let list_chain = |chain: &str| iptables.list(FILTER, chain).unwrap_or_default();
    let jump = Rule {
        table: FILTER,
        chain: built_in,
        text: format!("-j {chain}"),
    };
    let placement = place_jump(&listing, &jump.text, !rules.is_empty(), list_chain);
    let mut script = RestoreScript::default();
    if placement.is_needed && !has_rules(iptables, FILTER, chain, rules) {
        script.set_chain(FILTER, chain, rules);
    }
    match placement.add {
        Some(Position::End) => script.append(&jump),
        Some(Position::Number(number)) => script.insert_at(&jump, number),
        None => {}
    }
    if placement.delete_first {
        script.delete(&jump);
    }
    iptables.restore(&script)
}

/// The rules must be written as iptables prints them.
fn has_rules(iptables: &Iptables, table: &str, chain: &str, rules: &[String]) -> bool {
    iptables
        .list(table, chain)
        .is_ok_and(|listing| rules_of(&listing).eq(rules))
}
