//! Finds and calls the node's iptables programs, of the `nft` or the `legacy` back end.

use std::{env, fs};

use super::exec::run;
use super::names::MANGLE;
use super::save_restore::{RestoreScript, SaveOutput};
use crate::dataplane::Error;
use crate::model::IpFamily;

/// The kubelet creates this chain in the back end that the node uses.
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";
/// Waits up to five seconds for the xtables lock.
const WAIT_FLAGS: [&str; 2] = ["--wait", "5"];

/// The programs of one IP family and one back end.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Iptables {
    /// Such as `ip6tables-legacy`. The other two programs add `-save` and `-restore` to it.
    program: String,
}

impl Iptables {
    /// The back end that has the kubelet's hint chain, or else the node's default.
    pub fn detect(family: IpFamily) -> Self {
        Self::with_table(family, MANGLE)
            .into_iter()
            .find(|iptables| iptables.list(MANGLE, HINT_CHAIN).is_ok())
            .unwrap_or_else(|| Self {
                program: default_program(family).to_owned(),
            })
    }

    /// The installed back ends that may have this table.
    pub fn with_table(family: IpFamily, table: &str) -> Vec<Self> {
        let mut back_ends = vec!["nft"];
        if has_legacy_table(family, table) {
            back_ends.push("legacy");
        }
        back_ends
            .into_iter()
            .map(|back_end| format!("{}-{back_end}", default_program(family)))
            .filter(|program| is_in_path(program))
            .map(|program| Self { program })
            .collect()
    }

    pub fn list(&self, table: &str, chain: &str) -> Result<String, Error> {
        let arguments = [&WAIT_FLAGS[..], &["-t", table, "-S", chain]].concat();
        run(self.program.clone(), &arguments, "")
    }
}

fn default_program(family: IpFamily) -> &'static str {
    family.select("iptables", "ip6tables")
}

/// Reads `/proc`, because listing a table with `iptables-legacy` would create it.
fn has_legacy_table(family: IpFamily, table: &str) -> bool {
    let path = family.select("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
    let tables = fs::read_to_string(path).unwrap_or_default();
    tables.lines().any(|name| name == table)
}

fn is_in_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).exists())
}

/// The tables of one IP family, read with `iptables-save` and written with `iptables-restore --noflush`.
pub(in crate::dataplane) trait Tables: Send + Sync {
    fn save_text(&self) -> Result<String, Error>;
    fn restore_text(&self, script: &str) -> Result<(), Error>;

    fn save(&self) -> Result<SaveOutput, Error> {
        self.save_text().map(SaveOutput)
    }

    fn restore(&self, script: &RestoreScript) -> Result<(), Error> {
        match script.text().as_str() {
            "" => Ok(()),
            text => self.restore_text(text),
        }
    }
}

impl Tables for Iptables {
    fn save_text(&self) -> Result<String, Error> {
        run(format!("{}-save", self.program), &[], "")
    }

    fn restore_text(&self, script: &str) -> Result<(), Error> {
        let arguments = [&WAIT_FLAGS[..], &["--noflush"]].concat();
        run(format!("{}-restore", self.program), &arguments, script)?;
        Ok(())
    }
}
