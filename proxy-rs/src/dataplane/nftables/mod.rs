//! The nftables data plane: a table for each family, changed in one transaction at a time.
//!
//! A frontend is one element of a verdict map, and one element of another map for each backend. Frontends of the
//! same shape share a chain, so the number of rules does not grow with the number of Services.

mod audit;
mod batch;
mod chains;
mod connection;
mod neighbours;
mod rule;
mod sets;
mod skeleton;

use std::collections::BTreeSet;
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
        Self { connection, family, chains, shared_elements, size: 0, checked_at: None }
    }

    /// Empties the table, except for the hooks, which traffic must never find missing, and the clients' affinities.
    fn clear(&self, batch: &mut Batch, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        let affinities: BTreeSet<_> = frontends.iter().flat_map(|frontend| chains::affinity_sets(frontend)).collect();
        batch.add_table();
        batch.flush_rules();
        for set in self.connection.sets(self.family, TABLE)? {
            if affinities.contains(&set) {
                batch.keep_set(set);
            } else {
                batch.delete_set(&set);
            }
        }
        let chains = self.connection.chains(self.family, TABLE)?;
        chains.iter().filter(|chain| !skeleton::is_hook(chain)).for_each(|chain| batch.delete_chain(chain, 0));
        Ok(())
    }

    fn fill(&mut self, batch: &mut Batch, network: &Network, frontends: &[Arc<Frontend>]) {
        (self.chains, self.shared_elements, self.size) = Default::default();
        skeleton::add(batch, network);
        self.write(batch, network, &frontends.iter().map(Change::adding).collect::<Vec<_>>());
    }

    /// A chain must exist for as long as an element leads to it.
    fn write(&mut self, batch: &mut Batch, network: &Network, changes: &[Change]) {
        let olds = || changes.iter().filter_map(|change| translated(&change.old));
        let news = || changes.iter().filter_map(|change| translated(&change.new));
        for chain in self.chains.acquire(news().flat_map(Chain::needed_by)) {
            chain.add(batch, network);
        }
        let mut added = self.shared_elements.acquire(news().flat_map(sets::shared_elements));
        let mut deleted = self.shared_elements.release(olds().flat_map(sets::shared_elements));
        for change in changes {
            let [old, new] = [&change.old, &change.new].map(|side| translated(side).map(sets::own_elements));
            let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
            deleted.extend(old.difference(&new).cloned());
            added.extend(new.difference(&old).cloned());
        }
        batch.delete_elements(deleted);
        batch.add_elements(added);
        for chain in self.chains.release(olds().flat_map(|old| Chain::needed_by(old).into_iter().rev())) {
            chain.delete(batch, network);
        }
    }

    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        self.size += batch.growth();
        self.connection.commit(batch)
    }
}

/// Packets to a health check port are for the proxy itself.
fn translated(frontend: &Option<Arc<Frontend>>) -> Option<&Frontend> {
    frontend.as_deref().filter(|frontend| frontend.kind != Kind::HealthCheck)
}

impl DataPlane for Table {
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        self.checked_at = Some(self.connection.foreign_transactions()?);
        let mut batch = Batch::new(self.family, TABLE);
        self.clear(&mut batch, frontends)?;
        self.fill(&mut batch, network, frontends);
        self.commit(batch)
    }

    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error> {
        let mut batch = Batch::new(self.family, TABLE);
        self.write(&mut batch, network, changes);
        self.commit(batch)
    }

    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        let mut batch = Batch::new(self.family, "proxy-rs-rehearsal");
        batch.add_table();
        Self::new(self.connection.clone(), self.family).fill(&mut batch, network, frontends);
        self.connection.rehearse(batch)
    }

    fn is_intact(&mut self, _: &Network) -> Result<bool, Error> {
        let now = Some(self.connection.foreign_transactions()?);
        if std::mem::replace(&mut self.checked_at, now) == now {
            return Ok(true);
        }
        let mut size = 0;
        self.connection.visit_rules(self.family, TABLE, |_| size += 1)?;
        for set in Set::ALL {
            self.connection.visit_elements(self.family, TABLE, set.name(), |elements| {
                size += elements.get(batch::ELEMENT_LIST).map_or(0, |list| list.attributes().count());
            })?;
        }
        Ok(size as isize == self.size)
    }

    fn differences(&self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<Vec<Difference>, Error> {
        let mut filling = Batch::new(self.family, TABLE);
        Self::new(self.connection.clone(), self.family).fill(&mut filling, network, frontends);
        audit::differences(&self.connection, &filling)
    }
}
