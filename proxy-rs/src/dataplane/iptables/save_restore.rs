//! The text format of `iptables-save` and `iptables-restore`.

use std::collections::{BTreeMap, BTreeSet};

use super::names::FILTER;

/// `text` is what follows the chain's name: the matches and the target.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::dataplane) struct Rule<Name = &'static str, Text = String> {
    pub table: Name,
    pub chain: Name,
    pub text: Text,
}

impl<'a> Rule<&'a str, &'a str> {
    pub fn target(&self) -> &'a str {
        self.text
            .rsplit_once("-j ")
            .or_else(|| self.text.rsplit_once("-g "))
            .map_or("", |(_, target)| target)
    }
}

/// The output of `iptables-save`.
pub(in crate::dataplane) struct SaveOutput(pub(super) String);

impl SaveOutput {
    /// The table and the name of each chain.
    pub fn chains(&self) -> impl Iterator<Item = (&str, &str)> {
        self.lines(":").map(|(table, chain, _)| (table, chain))
    }

    pub fn rules(&self) -> impl Iterator<Item = Rule<&str, &str>> {
        self.lines("-A ")
            .map(|(table, chain, text)| Rule { table, chain, text })
    }

    /// The text of each rule in one chain.
    pub fn rules_in(&self, table: &str, chain: &str) -> impl Iterator<Item = &str> {
        self.rules()
            .filter(move |rule| rule.table == table && rule.chain == chain)
            .map(|rule| rule.text)
    }

    fn lines(&self, prefix: &'static str) -> impl Iterator<Item = (&str, &str, &str)> {
        let mut table = "";
        self.0.lines().filter_map(move |line| {
            table = line.strip_prefix('*').unwrap_or(table);
            let (chain, rest) = line.strip_prefix(prefix)?.split_once(' ')?;
            Some((table, chain, rest))
        })
    }
}

/// Input for `iptables-restore --noflush`, by table.
#[derive(Default)]
pub(in crate::dataplane) struct RestoreScript(BTreeMap<String, TableChanges>);

#[derive(Default)]
struct TableChanges {
    /// Declaring a chain creates it, or flushes it if it exists.
    declared_chains: BTreeSet<String>,
    additions: String,
    rule_deletions: String,
    chain_deletions: String,
}

impl RestoreScript {
    pub fn set_chain(&mut self, table: &str, chain: &str, rules: &[String]) {
        let changes = self.changes(table);
        changes.declared_chains.insert(chain.to_owned());
        changes
            .additions
            .extend(rules.iter().map(|rule| format!("-A {chain} {rule}\n")));
    }

    /// The script fails if the chain exists.
    pub fn create_chain(&mut self, table: &str, chain: &str) {
        self.changes(table).additions += &format!("-N {chain}\n");
    }

    pub fn declares(&self, table: &str, chain: &str) -> bool {
        self.0
            .get(table)
            .is_some_and(|changes| changes.declared_chains.contains(chain))
    }

    pub fn remove_chain(&mut self, table: &str, chain: &str) {
        self.set_chain(table, chain, &[]);
        self.changes(table).chain_deletions += &format!("-X {chain}\n");
    }

    pub fn append(&mut self, rule: &Rule) {
        self.changes(rule.table).additions += &format!("-A {} {}\n", rule.chain, rule.text);
    }

    pub fn insert(&mut self, rule: &Rule) {
        self.changes(rule.table).additions += &format!("-I {} {}\n", rule.chain, rule.text);
    }

    /// Rules are numbered from 1.
    pub fn insert_at(&mut self, rule: &Rule, number: usize) {
        self.changes(rule.table).additions +=
            &format!("-I {} {number} {}\n", rule.chain, rule.text);
    }

    pub fn delete(&mut self, rule: &Rule<&str, impl std::fmt::Display>) {
        self.changes(rule.table).rule_deletions += &format!("-D {} {}\n", rule.chain, rule.text);
    }

    /// What `iptables-save` would print after this script was applied to empty tables.
    pub fn into_save_output(self) -> SaveOutput {
        SaveOutput(self.text())
    }

    fn changes(&mut self, table: &str) -> &mut TableChanges {
        self.0.entry(table.to_owned()).or_default()
    }

    /// Each table is committed separately. A connection that matched neither a `nat` nor a `filter` rule in between
    /// would hang, so additions to `filter` go first and deletions from it go last.
    pub(super) fn text(&self) -> String {
        let mut script = String::new();
        let mut filter_deletions = String::new();
        for (table, changes) in &self.0 {
            let declarations: String = changes
                .declared_chains
                .iter()
                .map(|chain| format!(":{chain} - [0:0]\n"))
                .collect();
            let additions = declarations + &changes.additions;
            let deletions = format!("{}{}", changes.rule_deletions, changes.chain_deletions);
            if table == FILTER {
                script += &transaction(table, &additions);
                filter_deletions = transaction(table, &deletions);
            } else {
                script += &transaction(table, &(additions + &deletions));
            }
        }
        script + &filter_deletions
    }
}

fn transaction(table: &str, lines: &str) -> String {
    if lines.is_empty() {
        return String::new();
    }
    format!("*{table}\n{lines}COMMIT\n")
}
