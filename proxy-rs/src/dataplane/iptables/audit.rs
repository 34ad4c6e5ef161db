//! Compares our chains with what they should hold. iptables respells rules, so it goes by their telling options.

use std::collections::BTreeMap;

use super::rules;
use super::tool::{Rule, Saved};
use crate::dataplane::Difference;
use crate::model::Family;

const TELLING: [&str; 11] = [
    "-s",
    "-d",
    "-i",
    "-p",
    "--dport",
    "--src-type",
    "--dst-type",
    "--name",
    "--seconds",
    "-j",
    "--to-destination",
];

pub(super) fn differences(family: Family, wanted: &Saved, found: &Saved) -> Vec<Difference> {
    let count = |saved: &Saved| {
        let mut counts = BTreeMap::<_, usize>::new();
        for Rule { table, chain, text } in saved.rules().filter(|rule| rules::is_ours(rule.chain)) {
            *counts
                .entry((format!("{family} {table} {chain}"), signature(family, text)))
                .or_default() += 1;
        }
        counts
    };
    Difference::between(count(wanted), count(found), usize::eq)
}

fn signature(family: Family, rule: &str) -> String {
    let words: Vec<_> = std::iter::once("").chain(rule.split_whitespace()).collect();
    let option = |name: &&str| {
        let found = words
            .windows(3)
            .find(|words| words[1] == *name && !words[2].ends_with("/0"))?;
        let negation = if found[0] == "!" { "! " } else { "" };
        Some(format!(
            "{negation}{name} {}",
            found[2].trim_end_matches(family.choose("/32", "/128"))
        ))
    };
    TELLING
        .iter()
        .filter_map(option)
        .collect::<Vec<_>>()
        .join(" ")
}
