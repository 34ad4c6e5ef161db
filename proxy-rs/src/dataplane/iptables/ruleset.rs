//! Keeps our iptables chains of one IP family in sync with the frontends.

use std::sync::Arc;

use super::binaries::Tables;
use super::cleanup::remove_previous_proxy_chains;
use super::entry;
use super::names::{DRY_RUN, JUMPS, Jump, NAT, is_own_chain};
use super::rules::RuleBuilder;
use super::save_restore::{RestoreScript, Rule, SaveOutput};
use super::verify;
use crate::dataplane::ref_counts::RefCounts;
use crate::dataplane::{DataPlane, Difference, DifferenceKind, Error};
use crate::frontends::{Frontend, FrontendChange};
use crate::model::IpFamily;
use crate::network::NetworkConfig;

pub(in crate::dataplane) struct Ruleset {
    tables: Arc<dyn Tables>,
    family: IpFamily,
    /// The rules that frontends have in the base chains.
    shared_rules: RefCounts<Rule>,
    /// How many rules our chains should have.
    rule_count: usize,
    /// The takeover removes the rules of a kube-proxy that ran before the first sync.
    has_synced: bool,
}

impl Ruleset {
    pub fn new(tables: Arc<dyn Tables>, family: IpFamily) -> Self {
        Self {
            tables,
            family,
            shared_rules: RefCounts::default(),
            rule_count: 0,
            has_synced: false,
        }
    }

    /// A script that writes all of our chains. It also resets the counts to match.
    fn full_script(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> RestoreScript {
        self.shared_rules = RefCounts::default();
        self.rule_count = 0;
        let builder = RuleBuilder::new(self.family, network);
        let mut script = RestoreScript::default();
        for chain in builder.base_chains() {
            self.rule_count += chain.rules.len();
            script.set_chain(chain.table, chain.name, &chain.rules);
        }
        entry::add_entries(&mut script);
        let changes: Vec<_> = frontends.iter().map(FrontendChange::added).collect();
        self.add_changes(&mut script, &builder, &changes);
        script
    }

    fn add_changes(
        &mut self,
        script: &mut RestoreScript,
        builder: &RuleBuilder<'_>,
        changes: &[FrontendChange],
    ) {
        let old_frontends = changes.iter().filter_map(|change| change.old.as_deref());
        let new_frontends = changes.iter().filter_map(|change| change.new.as_deref());
        for rule in self
            .shared_rules
            .acquire(new_frontends.flat_map(|new| builder.shared_rules(new)))
        {
            self.rule_count += 1;
            script.append(&rule);
        }
        for rule in self
            .shared_rules
            .release(old_frontends.flat_map(|old| builder.shared_rules(old)))
        {
            self.rule_count -= 1;
            script.delete(&rule);
        }
        for change in changes {
            let chains_of = |frontend: &Arc<Frontend>| builder.frontend_chains(frontend);
            let mut old = change.old.as_ref().map(chains_of).unwrap_or_default();
            let new = change.new.as_ref().map(chains_of).unwrap_or_default();
            self.rule_count -= old.values().map(Vec::len).sum::<usize>();
            for (chain, rules) in new {
                self.rule_count += rules.len();
                if old.remove(&chain).as_ref() != Some(&rules) {
                    script.set_chain(NAT, &chain, &rules);
                }
            }
            for chain in old.keys() {
                script.remove_chain(NAT, chain);
            }
        }
    }
}

impl DataPlane for Ruleset {
    fn full_sync(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let saved = self.tables.save()?;
        let mut script = self.full_script(network, frontends);
        // An existing jump is not moved, so it stays behind any rules that a network policy engine has put first.
        missing_jumps(&saved).for_each(|jump| script.insert(&jump));
        for (table, chain) in saved.chains().filter(|(_, chain)| is_own_chain(chain)) {
            if !script.declares(table, chain) {
                script.remove_chain(table, chain);
            }
        }
        self.tables.restore(&script)?;
        // A kube-proxy that still runs notices that its chains are gone, and writes them again within its sync period.
        // So it takes over once we have stopped, and one that has ended does not keep us cut off.
        if self.has_synced && entry::is_replaced(&saved) {
            tracing::warn!(family = %self.family, "removing the rules of a kube-proxy that has run beside this proxy");
            remove_previous_proxy_chains(self.family, true)?;
        }
        self.has_synced = true;
        Ok(())
    }

    fn partial_sync(
        &mut self,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) -> Result<(), Error> {
        let mut script = RestoreScript::default();
        self.add_changes(
            &mut script,
            &RuleBuilder::new(self.family, network),
            changes,
        );
        self.tables.restore(&script)
    }

    /// `iptables-restore --test` does not ask the kernel, so the rules go into a temporary, unreferenced chain.
    fn dry_run(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let builder = RuleBuilder::new(self.family, network);
        let rules: Vec<_> = frontends
            .iter()
            .flat_map(|frontend| builder.dry_run_rules(frontend))
            .collect();
        let mut create = RestoreScript::default();
        create.set_chain(NAT, DRY_RUN, &rules);
        self.tables.restore(&create)?;
        let mut delete = RestoreScript::default();
        delete.remove_chain(NAT, DRY_RUN);
        self.tables.restore(&delete)
    }

    fn is_intact(&mut self, _: &NetworkConfig) -> Result<bool, Error> {
        let saved = self.tables.save()?;
        let rule_count = saved
            .rules()
            .filter(|rule| is_own_chain(rule.chain))
            .count();
        Ok(rule_count == self.rule_count
            && entry::has_entries(&saved)
            && missing_jumps(&saved).next().is_none())
    }

    fn differences(
        &self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let actual = self.tables.save()?;
        let desired = Self::new(self.tables.clone(), self.family)
            .full_script(network, frontends)
            .into_save_output();
        let mut differences = verify::differences(self.family, &desired, &actual);
        differences.extend(
            missing_jumps(&actual).map(|Rule { table, chain, text }| Difference {
                location: format!("{} {table} {chain}", self.family),
                entry: text,
                kind: DifferenceKind::Missing,
            }),
        );
        Ok(differences)
    }
}

fn missing_jumps(saved: &SaveOutput) -> impl Iterator<Item = Rule> {
    let exists = |jump: &Jump| {
        saved.rules().any(|rule| {
            rule.table == jump.table && rule.chain == jump.from && rule.target() == jump.to
        })
    };
    JUMPS
        .into_iter()
        .filter(move |jump| !exists(jump))
        .map(|jump| Rule {
            table: jump.table,
            chain: jump.from,
            text: format!("-j {}", jump.to),
        })
}
