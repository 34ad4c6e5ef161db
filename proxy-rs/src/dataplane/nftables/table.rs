//! Keeps our table of one IP family in step with the frontends.

use std::sync::Arc;

use super::base_rules::{self, TABLE};
use super::batch::Batch;
use super::chains::Chain;
use super::connection::Connection;
use super::sets::{Element, Set};
use super::{audit, elements};
use crate::dataplane::ref_counts::RefCounts;
use crate::dataplane::{DataPlane, Difference, Error};
use crate::frontends::{Frontend, FrontendChange, FrontendKind};
use crate::model::IpFamily;
use crate::network::NetworkConfig;

const DRY_RUN_TABLE: &str = "proxy-rs-rehearsal";

pub(crate) struct Table {
    connection: Arc<Connection>,
    family: IpFamily,
    chains: RefCounts<Chain>,
    shared_elements: RefCounts<Element>,
    /// How many rules and elements the table should have.
    expected_size: isize,
    /// The number of other programs' transactions when the table was last written in full or checked.
    foreign_transactions_seen: Option<u32>,
}

impl Table {
    pub fn new(connection: Arc<Connection>, family: IpFamily) -> Self {
        Self {
            connection,
            family,
            chains: RefCounts::default(),
            shared_elements: RefCounts::default(),
            expected_size: 0,
            foreign_transactions_seen: None,
        }
    }

    /// Builds the whole table in one batch, for a dry run or an audit. It is not safe to commit under traffic.
    fn full_batch(
        &self,
        name: &'static str,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Batch {
        let mut table = Self::new(self.connection.clone(), self.family);
        let mut batch = Batch::new(self.family, name);
        let changes: Vec<_> = frontends.iter().map(FrontendChange::added).collect();
        base_rules::add_table(&mut batch);
        table.add_chains(&mut batch, network, &changes);
        base_rules::add_base_chains(&mut batch, network);
        table.update_elements(&mut batch, network, &changes);
        batch
    }

    fn add_chains(
        &mut self,
        batch: &mut Batch,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) {
        let needed = new_frontends(changes).flat_map(Chain::needed_by);
        for chain in self.chains.acquire(needed) {
            chain.add(batch, network);
        }
    }

    /// Adds and deletes elements, and then deletes the chains that no element refers to any more.
    fn update_elements(
        &mut self,
        batch: &mut Batch,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) {
        let acquired = new_frontends(changes).flat_map(elements::shared);
        let mut added = self.shared_elements.acquire(acquired);
        let released = old_frontends(changes).flat_map(elements::shared);
        let mut deleted = self.shared_elements.release(released);
        for change in changes {
            let old = proxied(&change.old)
                .map(elements::exclusive)
                .unwrap_or_default();
            let new = proxied(&change.new)
                .map(elements::exclusive)
                .unwrap_or_default();
            deleted.extend(old.difference(&new).cloned());
            added.extend(new.difference(&old).cloned());
        }
        batch.delete_elements(deleted);
        batch.add_elements(added);

        let released =
            old_frontends(changes).flat_map(|old| Chain::needed_by(old).into_iter().rev());
        for chain in self.chains.release(released) {
            chain.delete(batch, network);
        }
    }

    /// Commits new chains before the elements that refer to them, for the sake of packets in flight.
    fn commit(&mut self, chain_batch: Batch, element_batch: Batch) -> Result<(), Error> {
        self.expected_size += chain_batch.size_change() + element_batch.size_change();
        self.connection.commit(chain_batch)?;
        self.connection.commit(element_batch)
    }
}

fn old_frontends(changes: &[FrontendChange]) -> impl Iterator<Item = &Frontend> {
    changes.iter().filter_map(|change| proxied(&change.old))
}

fn new_frontends(changes: &[FrontendChange]) -> impl Iterator<Item = &Frontend> {
    changes.iter().filter_map(|change| proxied(&change.new))
}

/// Leaves out a health check node port, which needs no rules because the proxy itself answers on it.
fn proxied(frontend: &Option<Arc<Frontend>>) -> Option<&Frontend> {
    frontend
        .as_deref()
        .filter(|frontend| frontend.kind != FrontendKind::HealthCheck)
}

impl DataPlane for Table {
    fn full_sync(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        self.foreign_transactions_seen = Some(self.connection.foreign_transactions()?);
        self.chains = RefCounts::default();
        self.shared_elements = RefCounts::default();
        self.expected_size = 0;
        let existing_sets = self.connection.set_names(self.family, TABLE)?;
        let existing_chains = self.connection.chain_names(self.family, TABLE)?;
        let changes: Vec<_> = frontends.iter().map(FrontendChange::added).collect();

        let mut chain_batch = Batch::new(self.family, TABLE);
        chain_batch.reuse_sets(&existing_sets);
        base_rules::add_table(&mut chain_batch);
        self.add_chains(&mut chain_batch, network, &changes);

        let mut element_batch = Batch::new(self.family, TABLE);
        base_rules::add_base_chains(&mut element_batch, network);
        for set in Set::ALL {
            element_batch.flush_set(set);
        }
        let is_stale = |name: &String| !chain_batch.declares(name) && !element_batch.declares(name);
        let stale_sets: Vec<_> = existing_sets.into_iter().filter(is_stale).collect();
        let stale_chains: Vec<_> = existing_chains.into_iter().filter(is_stale).collect();
        // Flush the stale chains first, since their rules may refer to each other and to the stale sets.
        for chain in &stale_chains {
            element_batch.flush_chain(chain);
        }
        for set in &stale_sets {
            element_batch.delete_set(set);
        }
        for chain in &stale_chains {
            element_batch.delete_chain(chain, 0);
        }
        self.update_elements(&mut element_batch, network, &changes);
        self.commit(chain_batch, element_batch)
    }

    fn partial_sync(
        &mut self,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) -> Result<(), Error> {
        let mut chain_batch = Batch::new(self.family, TABLE);
        self.add_chains(&mut chain_batch, network, changes);
        let mut element_batch = Batch::new(self.family, TABLE);
        self.update_elements(&mut element_batch, network, changes);
        self.commit(chain_batch, element_batch)
    }

    fn dry_run(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let batch = self.full_batch(DRY_RUN_TABLE, network, frontends);
        self.connection.dry_run(batch)
    }

    fn is_intact(&mut self, _: &NetworkConfig) -> Result<bool, Error> {
        let transactions = self.connection.foreign_transactions()?;
        if self.foreign_transactions_seen.replace(transactions) == Some(transactions) {
            return Ok(true);
        }
        let mut size = 0;
        self.connection
            .visit_rules(self.family, TABLE, |_| size += 1)?;
        for set in Set::ALL {
            self.connection
                .visit_elements(self.family, TABLE, set.name(), |_| size += 1)?;
        }
        Ok(size == self.expected_size)
    }

    fn differences(
        &self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let expected = self.full_batch(TABLE, network, frontends);
        audit::differences(&self.connection, &expected)
    }
}
