//! Finds and calls the node's iptables programs, of the `nft` or the `legacy` back end.

use std::{env, fs};

use component::Causes;

use super::exec::run;
use super::names::MANGLE;
use super::save_restore::{RestoreScript, SaveOutput};
use crate::dataplane::Error;
use crate::model::IpFamily;

/// The kubelet creates this chain in the back end that the node uses.
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";
/// Waits up to five seconds for the xtables lock.
const WAIT_FLAGS: [&str; 2] = ["--wait", "5"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum BackEnd {
    Nft,
    Legacy,
}

impl BackEnd {
    /// Parses the output of `iptables --version`. Before 1.8 it names no back end, and there was only the legacy one.
    fn from_version(version: &str) -> Self {
        if version.contains("nf_tables") {
            Self::Nft
        } else {
            Self::Legacy
        }
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }
}

/// The programs of one IP family and one back end.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Iptables {
    /// Such as `ip6tables-legacy`. The other two programs add `-save` and `-restore` to it.
    program: String,
}

impl Iptables {
    /// The back end that has the kubelet's hint chain, or else the node's default.
    pub fn detect(family: IpFamily) -> Self {
        Self::with_tables(family, &[MANGLE])
            .into_iter()
            .find(|iptables| iptables.list(MANGLE, HINT_CHAIN).is_ok())
            .unwrap_or_else(|| Self {
                program: default_program(family).to_owned(),
            })
    }

    /// The installed back ends that may have one of these tables.
    pub fn with_tables(family: IpFamily, tables: &[&str]) -> Vec<Self> {
        let mut back_ends = vec![BackEnd::Nft];
        if tables.iter().any(|table| has_legacy_table(family, table)) {
            back_ends.push(BackEnd::Legacy);
        }
        let version = |program: &str| run(program.to_owned(), &["--version"], "");
        find_programs(default_program(family), &back_ends, is_in_path, version)
            .into_iter()
            .map(|program| Self { program })
            .collect()
    }

    pub fn list(&self, table: &str, chain: &str) -> Result<String, Error> {
        let arguments = [&WAIT_FLAGS[..], &["-t", table, "-S", chain]].concat();
        run(self.program.clone(), &arguments, "")
    }
}

/// The installed program of each of these back ends: `iptables-nft` or `iptables-legacy`, or else the plain `iptables`
/// if it has that back end.
fn find_programs(
    plain: &str,
    back_ends: &[BackEnd],
    is_installed: impl Fn(&str) -> bool,
    version: impl FnOnce(&str) -> Result<String, Error>,
) -> Vec<String> {
    let mut programs = Vec::new();
    let mut missing = Vec::new();
    for back_end in back_ends {
        let program = format!("{plain}-{}", back_end.suffix());
        if is_installed(&program) {
            programs.push(program);
        } else {
            missing.push(*back_end);
        }
    }
    if !missing.is_empty() && is_installed(plain) {
        match version(plain) {
            Ok(version) if missing.contains(&BackEnd::from_version(&version)) => {
                programs.push(plain.to_owned())
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(error = %Causes(&error), "cannot tell which back end iptables has")
            }
        }
    }
    programs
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

#[cfg(test)]
mod tests {
    use super::BackEnd::{Legacy, Nft};
    use super::*;

    const NFT: &str = "iptables v1.8.9 (nf_tables)";
    const LEGACY: &str = "iptables v1.8.9 (legacy)";

    fn find(installed: &[&str], version: &str, back_ends: &[BackEnd]) -> String {
        let is_installed = |program: &str| installed.contains(&program);
        find_programs("iptables", back_ends, is_installed, |_| {
            Ok(version.to_owned())
        })
        .join(" ")
    }

    #[test]
    fn a_plain_iptables_stands_for_its_own_back_end() {
        assert_eq!(find(&["iptables"], NFT, &[Nft]), "iptables");
        assert_eq!(find(&["iptables"], NFT, &[Nft, Legacy]), "iptables");
        assert_eq!(find(&["iptables"], LEGACY, &[Nft, Legacy]), "iptables");
        assert_eq!(
            find(&["iptables"], "iptables v1.6.1", &[Nft, Legacy]),
            "iptables"
        );
        let installed = ["iptables", "iptables-nft"];
        assert_eq!(
            find(&installed, LEGACY, &[Nft, Legacy]),
            "iptables-nft iptables"
        );
        assert_eq!(find(&[], NFT, &[Nft, Legacy]), "");
    }

    #[test]
    fn a_plain_iptables_neither_repeats_a_back_end_nor_creates_a_legacy_table() {
        let all = ["iptables", "iptables-nft", "iptables-legacy"];
        assert_eq!(
            find(&all, NFT, &[Nft, Legacy]),
            "iptables-nft iptables-legacy"
        );
        assert_eq!(find(&all[..2], NFT, &[Nft, Legacy]), "iptables-nft");
        assert_eq!(find(&["iptables"], LEGACY, &[Nft]), "");
    }
}
