//! Compares our chains with the rules that they should have.
//!
//! `iptables-save` prints a rule differently from how it was written, so rules are compared by their main options only.

use std::collections::BTreeMap;

use super::entry::is_entry_chain;
use super::names::is_own_chain;
use super::save_restore::{Rule, SaveOutput};
use crate::dataplane::Difference;
use crate::model::IpFamily;

const COMPARED_OPTIONS: [&str; 12] = [
    "-s",
    "-d",
    "-i",
    "-p",
    "--dport",
    "--src-type",
    "--dst-type",
    "--name",
    "--seconds",
    "--every",
    "-j",
    "--to-destination",
];

pub(super) fn differences(
    family: IpFamily,
    desired: &SaveOutput,
    actual: &SaveOutput,
) -> Vec<Difference> {
    let count = |saved: &SaveOutput| {
        let mut counts = BTreeMap::<_, usize>::new();
        let rules = saved
            .rules()
            .filter(|rule| is_own_chain(rule.chain) || is_entry_chain(rule.table, rule.chain));
        for Rule { table, chain, text } in rules {
            *counts
                .entry((format!("{family} {table} {chain}"), signature(family, text)))
                .or_default() += 1;
        }
        counts
    };
    Difference::between(count(desired), count(actual), usize::eq)
}

/// The rule's compared options, in a fixed order and a normal form.
fn signature(family: IpFamily, rule: &str) -> String {
    let host_prefix = family.select("/32", "/128");
    // The empty word gives the first option a predecessor, where a `!` could be.
    let words: Vec<_> = std::iter::once("").chain(rule.split_whitespace()).collect();
    let option = |name: &&str| {
        words.windows(3).find_map(|window| match *window {
            // `iptables-save` leaves out a match on all addresses.
            [previous, option, value] if option == *name && !value.ends_with("/0") => {
                let negation = if previous == "!" { "! " } else { "" };
                Some(format!(
                    "{negation}{name} {}",
                    value.trim_end_matches(host_prefix)
                ))
            }
            _ => None,
        })
    };
    COMPARED_OPTIONS
        .iter()
        .filter_map(option)
        .collect::<Vec<_>>()
        .join(" ")
}
