//! The iptables programs: what they are called, what they are told, and what they say.

use std::collections::{BTreeMap, BTreeSet};

use super::program::run;
use crate::dataplane::Error;
use crate::model::Family;

/// The kubelet makes this chain with the back end that the node uses.
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";
const LOCK_WAIT: [&str; 2] = ["--wait", "5"];

pub(crate) fn is_built_in(chain: &str) -> bool {
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"].contains(&chain)
}

/// The programs of one family and one back end, such as `ip6tables-legacy`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Tool(String);

impl Tool {
    pub fn in_use(family: Family) -> Self {
        let hinted = Self::holding(family, "mangle")
            .into_iter()
            .find(|tool| tool.list("mangle", HINT_CHAIN).is_ok());
        hinted.unwrap_or_else(|| Self(family.choose("iptables", "ip6tables").to_owned()))
    }

    /// The installed back ends that may have this table. To ask the legacy one would create the table.
    pub fn holding(family: Family, table: &str) -> Vec<Self> {
        let (program, names) = family.choose(
            ("iptables", "ip_tables_names"),
            ("ip6tables", "ip6_tables_names"),
        );
        let legacy_tables =
            std::fs::read_to_string(format!("/proc/net/{names}")).unwrap_or_default();
        let legacy = legacy_tables
            .lines()
            .any(|name| name == table)
            .then_some("legacy");
        let tools = ["nft"]
            .into_iter()
            .chain(legacy)
            .map(|back_end| Self(format!("{program}-{back_end}")));
        let folders = std::env::var_os("PATH").unwrap_or_default();
        tools
            .filter(|tool| {
                std::env::split_paths(&folders).any(|folder| folder.join(&tool.0).exists())
            })
            .collect()
    }

    pub fn list(&self, table: &str, chain: &str) -> Result<String, Error> {
        run(
            self.0.clone(),
            &[&LOCK_WAIT[..], &["-t", table, "-S", chain]].concat(),
            "",
        )
    }
}

/// The tables of one family, as `iptables-save` and `iptables-restore --noflush` reach them.
pub(in crate::dataplane) trait Tables: Send + Sync {
    fn save_text(&self) -> Result<String, Error>;
    fn restore_text(&self, script: &str) -> Result<(), Error>;

    fn save(&self) -> Result<Saved, Error> {
        self.save_text().map(Saved)
    }

    fn restore(&self, script: &Script) -> Result<(), Error> {
        match script.text().as_str() {
            "" => Ok(()),
            text => self.restore_text(text),
        }
    }
}

impl Tables for Tool {
    fn save_text(&self) -> Result<String, Error> {
        run(format!("{}-save", self.0), &[], "")
    }

    fn restore_text(&self, script: &str) -> Result<(), Error> {
        let arguments = [&LOCK_WAIT[..], &["--noflush"]].concat();
        run(format!("{}-restore", self.0), &arguments, script).map(drop)
    }
}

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
pub(in crate::dataplane) struct Saved(String);

impl Saved {
    /// Each chain, after its table.
    pub fn chains(&self) -> impl Iterator<Item = (&str, &str)> {
        self.lines(":").map(|(table, chain, _)| (table, chain))
    }

    pub fn rules(&self) -> impl Iterator<Item = Rule<&str, &str>> {
        self.lines("-A ")
            .map(|(table, chain, text)| Rule { table, chain, text })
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
pub(in crate::dataplane) struct Script(BTreeMap<String, Section>);

#[derive(Default)]
struct Section {
    /// To declare a chain makes it, or empties it.
    declared: BTreeSet<String>,
    additions: String,
    deletions: String,
    removals: String,
}

impl Script {
    pub fn set_chain(&mut self, table: &str, chain: &str, rules: &[String]) {
        let section = self.section(table);
        section.declared.insert(chain.to_owned());
        section
            .additions
            .extend(rules.iter().map(|rule| format!("-A {chain} {rule}\n")));
    }

    pub fn sets(&self, table: &str, chain: &str) -> bool {
        self.0
            .get(table)
            .is_some_and(|section| section.declared.contains(chain))
    }

    pub fn remove_chain(&mut self, table: &str, chain: &str) {
        self.set_chain(table, chain, &[]);
        self.section(table).removals += &format!("-X {chain}\n");
    }

    pub fn append(&mut self, rule: &Rule) {
        self.section(rule.table).additions += &format!("-A {} {}\n", rule.chain, rule.text);
    }

    pub fn insert(&mut self, rule: &Rule) {
        self.section(rule.table).additions += &format!("-I {} {}\n", rule.chain, rule.text);
    }

    pub fn delete(&mut self, rule: &Rule<&str, impl std::fmt::Display>) {
        self.section(rule.table).deletions += &format!("-D {} {}\n", rule.chain, rule.text);
    }

    /// What it would leave in empty tables.
    pub fn into_saved(self) -> Saved {
        Saved(self.text())
    }

    fn section(&mut self, table: &str) -> &mut Section {
        self.0.entry(table.to_owned()).or_default()
    }

    /// Each table is a transaction of its own. A connection that falls between `nat` and `filter` would hang, so
    /// what `filter` loses goes last.
    fn text(&self) -> String {
        let (mut first, mut last) = (String::new(), String::new());
        for (
            table,
            Section {
                declared,
                additions,
                deletions,
                removals,
            },
        ) in &self.0
        {
            let declarations: String = declared
                .iter()
                .map(|chain| format!(":{chain} - [0:0]\n"))
                .collect();
            let (gains, losses) = (declarations + additions, format!("{deletions}{removals}"));
            let transaction = |lines: &str| match lines {
                "" => String::new(),
                lines => format!("*{table}\n{lines}COMMIT\n"),
            };
            if table == "filter" {
                first += &transaction(&gains);
                last += &transaction(&losses);
            } else {
                first += &transaction(&(gains + &losses));
            }
        }
        first + &last
    }
}
