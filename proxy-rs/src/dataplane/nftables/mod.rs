//! The nftables data plane: a table for each family.
//!
//! A frontend is one element of a verdict map, and one element of another map for each backend. Frontends of the
//! same shape share a chain, so the number of rules does not grow with the number of Services.
//!
//! A packet that is on its way during a commit follows the old rules, but finds the new elements. To it, a deleted map
//! and a new chain are both empty, and it would go on untranslated. So maps are refilled and never made again, and new
//! chains are committed before the elements that lead to them.

mod audit;
mod batch;
mod chains;
mod connection;
#[cfg(test)]
pub(super) mod fake;
mod neighbours;
mod rule;
mod sets;
mod skeleton;

use std::sync::Arc;

use batch::Batch;
use chains::Chain;
pub(super) use connection::Connection;
pub(super) use neighbours::{remove_placeholder, remove_table, retire_upstream, watch};
use sets::{Element, Set};

use super::counted::Counted;
use super::{DataPlane, Difference, Error};
use crate::frontends::{Change, Frontend, Kind};
use crate::model::Family;
use crate::network::Network;

const TABLE: &str = "proxy-rs";

pub(super) struct Table {
    connection: Arc<Connection>,
    family: Family,
    chains: Counted<Chain>,
    shared_elements: Counted<Element>,
    /// How many rules and elements the table should have.
    size: isize,
    /// The count of other people's transactions when the table was last known to be whole.
    checked_at: Option<u32>,
}

impl Table {
    pub fn new(connection: Arc<Connection>, family: Family) -> Self {
        let (chains, shared_elements) = Default::default();
        Self {
            connection,
            family,
            chains,
            shared_elements,
            size: 0,
            checked_at: None,
        }
    }

    /// All of the table in one transaction, which must not be committed under traffic.
    fn draft(&self, name: &'static str, network: &Network, frontends: &[Arc<Frontend>]) -> Batch {
        let (mut table, mut batch) = (
            Self::new(self.connection.clone(), self.family),
            Batch::new(self.family, name),
        );
        let changes: Vec<_> = frontends.iter().map(Change::adding).collect();
        skeleton::add_base(&mut batch);
        table.add_chains(&mut batch, network, &changes);
        skeleton::add_hooks(&mut batch, network);
        table.write_elements(&mut batch, network, &changes);
        batch
    }

    fn add_chains(&mut self, batch: &mut Batch, network: &Network, changes: &[Change]) {
        let news = changes.iter().filter_map(|change| translated(&change.new));
        for chain in self.chains.acquire(news.flat_map(Chain::needed_by)) {
            chain.add(batch, network);
        }
    }

    /// A chain goes with the last element that leads to it.
    fn write_elements(&mut self, batch: &mut Batch, network: &Network, changes: &[Change]) {
        let olds = || changes.iter().filter_map(|change| translated(&change.old));
        let news = || changes.iter().filter_map(|change| translated(&change.new));
        let mut added = self
            .shared_elements
            .acquire(news().flat_map(sets::shared_elements));
        let mut deleted = self
            .shared_elements
            .release(olds().flat_map(sets::shared_elements));
        for change in changes {
            let [old, new] =
                [&change.old, &change.new].map(|side| translated(side).map(sets::own_elements));
            let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
            deleted.extend(old.difference(&new).cloned());
            added.extend(new.difference(&old).cloned());
        }
        batch.delete_elements(deleted);
        batch.add_elements(added);
        for chain in self
            .chains
            .release(olds().flat_map(|old| Chain::needed_by(old).into_iter().rev()))
        {
            chain.delete(batch, network);
        }
    }

    fn commit(&mut self, batches: [Batch; 2]) -> Result<(), Error> {
        self.size += batches.iter().map(Batch::growth).sum::<isize>();
        batches
            .into_iter()
            .try_for_each(|batch| self.connection.commit(batch))
    }
}

/// Packets to a health check port are for the proxy itself.
fn translated(frontend: &Option<Arc<Frontend>>) -> Option<&Frontend> {
    frontend
        .as_deref()
        .filter(|frontend| frontend.kind != Kind::HealthCheck)
}

impl DataPlane for Table {
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        self.checked_at = Some(self.connection.foreign_transactions()?);
        (self.chains, self.shared_elements, self.size) = Default::default();
        let mut old_sets = self.connection.sets(self.family, TABLE)?;
        let mut old_chains = self.connection.chains(self.family, TABLE)?;
        let changes: Vec<_> = frontends.iter().map(Change::adding).collect();
        let [mut first, mut second] = [(); 2].map(|()| Batch::new(self.family, TABLE));
        first.keep_sets(&old_sets);
        skeleton::add_base(&mut first);
        self.add_chains(&mut first, network, &changes);

        skeleton::add_hooks(&mut second, network);
        Set::ALL.into_iter().for_each(|set| second.flush_set(set));
        for names in [&mut old_sets, &mut old_chains] {
            names.retain(|name| !first.names().contains(name) && !second.names().contains(name));
        }
        // Their rules may refer to one another, and to the sets.
        old_chains
            .iter()
            .for_each(|chain| second.flush_chain(chain));
        old_sets.iter().for_each(|set| second.delete_set(set));
        old_chains
            .iter()
            .for_each(|chain| second.delete_chain(chain, 0));
        self.write_elements(&mut second, network, &changes);
        self.commit([first, second])
    }

    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error> {
        let [mut first, mut second] = [(); 2].map(|()| Batch::new(self.family, TABLE));
        self.add_chains(&mut first, network, changes);
        self.write_elements(&mut second, network, changes);
        self.commit([first, second])
    }

    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        self.connection
            .rehearse(self.draft("proxy-rs-rehearsal", network, frontends))
    }

    fn is_intact(&mut self, _: &Network) -> Result<bool, Error> {
        let now = Some(self.connection.foreign_transactions()?);
        if std::mem::replace(&mut self.checked_at, now) == now {
            return Ok(true);
        }
        let mut size = 0;
        self.connection
            .visit_rules(self.family, TABLE, |_| size += 1)?;
        for set in Set::ALL {
            self.connection
                .visit_elements(self.family, TABLE, set.name(), |elements| {
                    size += elements
                        .get(batch::ELEMENT_LIST)
                        .map_or(0, |list| list.attributes().count());
                })?;
        }
        Ok(size as isize == self.size)
    }

    fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        audit::differences(&self.connection, &self.draft(TABLE, network, frontends))
    }
}
