//! Keeps our table of one IP family in step with the frontends.

use std::sync::Arc;

use super::base_rules::{self, TABLE};
use super::batch::Batch;
use super::chains::Chain;
use super::connection::{Connection, confirm_mismatch};
use super::sets::{Element, Set};
use super::{audit, elements, entry};
use crate::dataplane::in_flight::wait_for_in_flight_packets;
use crate::dataplane::ref_counts::RefCounts;
use crate::dataplane::{DataPlane, Difference, Error};
use crate::frontends::{Frontend, FrontendChange, FrontendKind};
use crate::model::IpFamily;
use crate::netlink::Dump;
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

    /// How many rules and elements the table has.
    fn size_in_kernel(&self) -> Result<Dump<isize>, Error> {
        let mut size = 0;
        let mut dump = self
            .connection
            .visit_rules(self.family, TABLE, |_| size += 1)?;
        for set in Set::ALL {
            let elements =
                self.connection
                    .visit_elements(self.family, TABLE, set.name(), |_| size += 1)?;
            dump.is_interrupted |= elements.is_interrupted;
        }
        Ok(dump.with_value(size))
    }

    /// Commits new chains before the elements that refer to them, for the sake of packets in flight.
    fn commit(&mut self, chain_batch: Batch, element_batch: Batch) -> Result<(), Error> {
        self.expected_size += chain_batch.size_change() + element_batch.size_change();
        self.connection.commit(chain_batch)?;
        self.connection.commit(element_batch)
    }
}

fn delete_chains_and_sets(batch: &mut Batch, chains: &[String], sets: &[String]) {
    // Flush the chains first, since their rules may refer to each other and to the sets.
    for chain in chains {
        batch.flush_chain(chain);
    }
    for set in sets {
        batch.delete_set(set);
    }
    for chain in chains {
        batch.delete_chain(chain, 0);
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
        chain_batch.reuse_sets(&existing_sets.value);
        base_rules::add_table(&mut chain_batch);
        self.add_chains(&mut chain_batch, network, &changes);

        let mut element_batch = Batch::new(self.family, TABLE);
        base_rules::add_base_chains(&mut element_batch, network);
        for set in Set::ALL {
            element_batch.flush_set(set);
        }
        let mut stale_batch = Batch::new(self.family, TABLE);
        // A chain that an interrupted dump missed may refer to a stale chain or set, whose deletion would then fail the
        // whole transaction. The next check counts the stale rules that are left, and asks for a full sync.
        if !existing_sets.is_interrupted && !existing_chains.is_interrupted {
            let is_stale =
                |name: &String| !chain_batch.declares(name) && !element_batch.declares(name);
            let stale_sets: Vec<_> = existing_sets.value.into_iter().filter(is_stale).collect();
            let stale_chains: Vec<_> = existing_chains.value.into_iter().filter(is_stale).collect();
            delete_chains_and_sets(&mut stale_batch, &stale_chains, &stale_sets);
        }
        self.update_elements(&mut element_batch, network, &changes);
        self.commit(chain_batch, element_batch)?;
        // Any earlier, this would let rules that an earlier run has left win over kube-proxy's.
        entry::mark_while_running(&self.connection, self.family)?;
        if !stale_batch.is_empty() {
            wait_for_in_flight_packets();
        }
        self.connection.commit(stale_batch)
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
        let is_expected = |size: &isize| *size == self.expected_size;
        let size = confirm_mismatch(|| self.size_in_kernel(), is_expected)?;
        Ok(is_expected(&size))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::dataplane::nftables::fake::FakeNftables;
    use crate::dataplane::nftables::rule::Rule;
    use crate::frontends::derive;
    use crate::frontends::tests::{local_node, service};

    fn frontends(port: u16) -> Vec<Arc<Frontend>> {
        let service = service("s", json!({"ports": [{"port": port}]}));
        let frontends = derive(&service, &[], &local_node());
        frontends.into_iter().map(Arc::new).collect()
    }

    fn synced_table(kernel: &FakeNftables) -> Table {
        let connection = Arc::new(Connection::with_transport(kernel.clone()));
        let mut table = Table::new(connection, IpFamily::V4);
        table
            .full_sync(&NetworkConfig::default(), &frontends(80))
            .unwrap();
        table
    }

    #[test]
    fn an_interrupted_dump_is_repeated_and_never_reported_as_damage() {
        let network = NetworkConfig::default();
        let kernel = FakeNftables::default();
        let mut table = synced_table(&kernel);

        kernel.interrupt_dumps(1);
        assert!(table.is_intact(&network).unwrap());
        kernel.interrupt_dumps(1);
        assert!(
            table
                .differences(&network, &frontends(80))
                .unwrap()
                .is_empty()
        );

        kernel.interrupt_dumps(usize::MAX);
        assert!(matches!(
            table.is_intact(&network),
            Err(Error::DumpInterrupted)
        ));
        let differences = table.differences(&network, &frontends(80));
        assert!(matches!(differences, Err(Error::DumpInterrupted)));
    }

    #[test]
    fn a_full_sync_with_interrupted_dumps_writes_the_rules_and_deletes_stale_chains_later() {
        let network = NetworkConfig::default();
        let kernel = FakeNftables::default();
        let mut table = synced_table(&kernel);
        let mut batch = Batch::new(IpFamily::V4, TABLE);
        batch.add_chain("stale", &[Rule::new(IpFamily::V4).reject()]);
        table.connection.commit(batch).unwrap();

        kernel.interrupt_dumps(usize::MAX);
        table.full_sync(&network, &frontends(81)).unwrap();
        kernel.interrupt_dumps(0);
        let differences = table.differences(&network, &frontends(81)).unwrap();
        let locations: Vec<_> = differences
            .iter()
            .map(|difference| &difference.location)
            .collect();
        assert_eq!(locations, ["IPv4 chain stale"]);

        assert!(!table.is_intact(&network).unwrap());
        table.full_sync(&network, &frontends(81)).unwrap();
        assert!(
            table
                .differences(&network, &frontends(81))
                .unwrap()
                .is_empty()
        );
    }
}
