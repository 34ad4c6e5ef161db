//! `iptables-restore --noflush` and `iptables-save`, on tables in memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::binaries::Tables;
use super::names::{
    ADDRESSES, CHAIN_PREFIX, FRONTENDS, HAIRPINS, JUMPS, KUBE_PROXY_FIREWALL, KUBE_SERVICES,
    NODE_PORTS, is_built_in,
};
use super::{Host, HostRules};
use crate::dataplane::Error;
use crate::dataplane::fake::{Listing, Section};
use crate::dataplane::standby::{IptablesMarker, Marker, MarkerState};
use crate::model::IpFamily;

const MAX_CHAIN_NAME_LENGTH: usize = 28;

/// The rules of each chain.
type Table = BTreeMap<String, Vec<String>>;

#[derive(Clone, Default)]
pub(crate) struct FakeHost {
    v4: Arc<FakeTables>,
    v6: Arc<FakeTables>,
}

#[derive(Default)]
struct FakeTables(Mutex<BTreeMap<String, Table>>);

impl Host for FakeHost {
    fn tables(&self, family: IpFamily) -> Arc<dyn Tables> {
        family.select(&self.v4, &self.v6).clone()
    }

    /// The fake has no firewall and no CNI, so there is nothing to do.
    fn ensure_host_rules(&self, _: IpFamily, _: &HostRules) {}

    fn marker(&self, _: IpFamily) -> Box<dyn IptablesMarker> {
        Box::new(LastingMarker)
    }
}

/// No kube-proxy ever runs on the fake.
struct LastingMarker;

impl Marker for LastingMarker {
    fn state(&self) -> Result<MarkerState, Error> {
        Ok(MarkerState::Set)
    }

    fn set(&self) -> Result<(), Error> {
        unreachable!("it is set")
    }

    fn remove(&self) -> Result<(), Error> {
        unreachable!("nothing replaces us")
    }
}

impl IptablesMarker for LastingMarker {
    fn take_canary(&self) -> Result<bool, Error> {
        unreachable!("nothing replaces us")
    }

    fn replace_kube_proxy(&self) -> Result<(), Error> {
        unreachable!("nothing replaces us")
    }
}

impl FakeHost {
    pub fn list(&self) -> Listing {
        let mut listing = Listing::new();
        for (family, tables) in [("ip", &self.v4), ("ip6", &self.v6)] {
            for (name, table) in tables.0.lock().unwrap().iter() {
                for (chain, rules) in table {
                    let title = format!("{family} {name} {chain}");
                    listing.extend(section(chain, rules).map(|section| (title, section)));
                }
            }
        }
        listing
    }
}

fn section(chain: &str, rules: &[String]) -> Option<Section> {
    let mut lines = rules.to_vec();
    // Each rule in these chains matches a different address, so their order does not matter.
    if [ADDRESSES, NODE_PORTS, HAIRPINS].contains(&chain) {
        if lines.is_empty() {
            return None;
        }
        lines.sort();
    }
    let is_base = [FRONTENDS, KUBE_SERVICES, KUBE_PROXY_FIREWALL].contains(&chain)
        || JUMPS
            .iter()
            .any(|jump| [jump.from, jump.to].contains(&chain));
    Some(Section { lines, is_base })
}

impl Tables for FakeTables {
    fn save_text(&self) -> Result<String, Error> {
        let mut lines = Vec::new();
        for (name, table) in self.0.lock().unwrap().iter() {
            lines.push(format!("*{name}"));
            lines.extend(table.keys().map(|chain| format!(":{chain} - [0:0]")));
            for (chain, rules) in table {
                lines.extend(rules.iter().map(|rule| format!("-A {chain} {rule}")));
            }
            lines.push("COMMIT".into());
        }
        Ok(lines.join("\n"))
    }

    fn restore_text(&self, script: &str) -> Result<(), Error> {
        assert!(script.ends_with("COMMIT\n"), "no COMMIT ends:\n{script}");
        let mut tables = self.0.lock().unwrap();
        for transaction in script.split_terminator("COMMIT\n") {
            let mut lines = transaction.lines();
            let name = lines.next().and_then(|line| line.strip_prefix('*'));
            let name = name.expect("a transaction names its table");
            let table = tables.entry(name.to_owned()).or_default();
            lines.for_each(|line| execute(table, line));
        }
        Ok(())
    }
}

fn execute(table: &mut Table, line: &str) {
    let words: Vec<_> = line.split_whitespace().collect();
    match words[..] {
        [declaration, "-", "[0:0]"] => {
            let chain = declaration.strip_prefix(':').expect("a declaration");
            assert!(!is_built_in(chain), "{line}: empties a built-in chain");
            assert!(chain.len() <= MAX_CHAIN_NAME_LENGTH, "{line}: too long");
            table.insert(chain.to_owned(), Vec::new());
        }
        ["-X", chain] => {
            assert_eq!(table.remove(chain), Some(Vec::new()), "{line}");
            let is_used = table.values().flatten().any(|rule| rule.ends_with(chain));
            assert!(!is_used, "{line}: a rule still leads there");
        }
        [command, chain, ref rule @ ..] => {
            if let [.., "-j", target] = rule
                && target.starts_with(CHAIN_PREFIX)
            {
                assert!(table.contains_key(*target), "{line}: no such target");
            }
            let exists = is_built_in(chain) || table.contains_key(chain);
            assert!(exists, "{line}: no such chain");
            let rules = table.entry(chain.to_owned()).or_default();
            let rule = rule.join(" ");
            match (command, rules.iter().position(|other| *other == rule)) {
                ("-A", _) => rules.push(rule),
                ("-I", _) => rules.insert(0, rule),
                ("-D", Some(position)) => {
                    rules.remove(position);
                }
                _ => panic!("{line}: no such rule or command"),
            }
        }
        _ => panic!("{line}: not a command"),
    }
}
