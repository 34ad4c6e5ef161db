//! The iptables data plane: a chain for each frontend, and `iptables-restore --noflush` for those that changed.

mod audit;
mod choice;
#[cfg(test)]
pub(super) mod fake;
mod neighbours;
mod program;
mod rules;
mod tool;

use std::sync::Arc;

pub(super) use neighbours::{remove_ours, retire};
use rules::Writer;
pub(super) use tool::is_built_in;
use tool::{Rule, Saved, Script, Tables, Tool};

use super::counted::Counted;
use super::{DataPlane, Difference, Error};
use crate::frontends::{Change, Frontend};
use crate::model::Family;
use crate::network::Network;

/// The node's iptables, so that tests can stand in for it.
pub(super) trait Installation: Send {
    fn tables(&self, family: Family) -> Arc<dyn Tables>;
    /// Lets Services' traffic pass a `FORWARD` policy of drop.
    fn admit_forwarding(&self, family: Family, mark: u32);
}

/// The programs in `PATH`.
pub(super) struct Installed;

impl Installation for Installed {
    fn tables(&self, family: Family) -> Arc<dyn Tables> {
        Arc::new(Tool::in_use(family))
    }

    fn admit_forwarding(&self, family: Family, mark: u32) {
        neighbours::admit_forwarding(family, mark);
    }
}

pub(super) struct Chains {
    tool: Arc<dyn Tables>,
    family: Family,
    /// The rules that frontends put in the fixed chains.
    shared: Counted<Rule>,
    /// How many rules our chains should have.
    size: usize,
}

impl Chains {
    pub fn new(tool: Arc<dyn Tables>, family: Family) -> Self {
        Self {
            tool,
            family,
            shared: Counted::default(),
            size: 0,
        }
    }

    fn fill(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Script {
        let (writer, mut script) = (Writer::new(self.family, network), Script::default());
        (self.shared, self.size) = Default::default();
        for (table, chain, rules) in writer.fixed_chains() {
            self.size += rules.len();
            script.set_chain(table, chain, &rules);
        }
        self.write(
            &mut script,
            &writer,
            &frontends.iter().map(Change::adding).collect::<Vec<_>>(),
        );
        script
    }

    fn write(&mut self, script: &mut Script, writer: &Writer<'_>, changes: &[Change]) {
        let olds = changes.iter().filter_map(|change| change.old.as_deref());
        let news = changes.iter().filter_map(|change| change.new.as_deref());
        for rule in self
            .shared
            .acquire(news.flat_map(|new| writer.shared_rules(new)))
        {
            self.size += 1;
            script.append(&rule);
        }
        for rule in self
            .shared
            .release(olds.flat_map(|old| writer.shared_rules(old)))
        {
            self.size -= 1;
            script.delete(&rule);
        }
        for change in changes {
            let [mut old, new] = [&change.old, &change.new].map(|side| {
                side.as_ref()
                    .map(|frontend| writer.own_chains(frontend))
                    .unwrap_or_default()
            });
            self.size -= old.values().map(Vec::len).sum::<usize>();
            for (chain, rules) in new {
                self.size += rules.len();
                if old.remove(&chain).as_ref() != Some(&rules) {
                    script.set_chain("nat", &chain, &rules);
                }
            }
            old.keys()
                .for_each(|chain| script.remove_chain("nat", chain));
        }
    }
}

impl DataPlane for Chains {
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        let saved = self.tool.save()?;
        let mut script = self.fill(network, frontends);
        // A jump that is there stays where it is, behind any that a policy engine has put first.
        missing_jumps(&saved).for_each(|jump| script.insert(&jump));
        for (table, chain) in saved.chains().filter(|(_, chain)| rules::is_ours(chain)) {
            if !script.sets(table, chain) {
                script.remove_chain(table, chain);
            }
        }
        self.tool.restore(&script)
    }

    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error> {
        let mut script = Script::default();
        self.write(&mut script, &Writer::new(self.family, network), changes);
        self.tool.restore(&script)
    }

    /// `--test` would not ask the kernel, so the rules go into a chain that nothing leads to.
    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        let writer = Writer::new(self.family, network);
        let rules: Vec<_> = frontends
            .iter()
            .flat_map(|frontend| writer.rehearsal(frontend))
            .collect();
        let (mut trial, mut undo) = (Script::default(), Script::default());
        trial.set_chain("nat", rules::REHEARSAL, &rules);
        undo.remove_chain("nat", rules::REHEARSAL);
        self.tool.restore(&trial)?;
        self.tool.restore(&undo)
    }

    fn is_intact(&mut self, _: &Network) -> Result<bool, Error> {
        let saved = self.tool.save()?;
        let size = saved
            .rules()
            .filter(|rule| rules::is_ours(rule.chain))
            .count();
        Ok(size == self.size && missing_jumps(&saved).next().is_none())
    }

    fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let mut blank = Self::new(self.tool.clone(), self.family);
        let saved = self.tool.save()?;
        let mut differences = audit::differences(
            self.family,
            &blank.fill(network, frontends).into_saved(),
            &saved,
        );
        differences.extend(
            missing_jumps(&saved).map(|Rule { table, chain, text }| Difference {
                place: format!("{} {table} {chain}", self.family),
                entry: text,
                fault: "is missing",
            }),
        );
        Ok(differences)
    }
}

pub(super) fn probe() -> Result<(), Error> {
    Tool::in_use(Family::V4).save().map(drop)
}

fn missing_jumps(saved: &Saved) -> impl Iterator<Item = Rule> {
    let is_there = |table, from, to| {
        saved
            .rules()
            .any(|rule| (rule.table, rule.chain, rule.target()) == (table, from, to))
    };
    let missing = rules::JUMPS
        .into_iter()
        .filter(move |(table, from, to)| !is_there(*table, *from, *to));
    missing.map(|(table, chain, to)| Rule {
        table,
        chain,
        text: format!("-j {to}"),
    })
}
