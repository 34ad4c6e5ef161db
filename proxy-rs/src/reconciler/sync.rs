//! Brings a data plane in line with the store, leaving out any Service that the kernel will not take.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;
use std::sync::Arc;

use component::Causes;

use super::problems::Problem;
use crate::dataplane::{DataPlane, Difference, Error};
use crate::frontends::{Change, Frontend, Here, Table, derive};
use crate::metrics::METRICS;
use crate::model::{Name, Store};
use crate::network::Network;

/// With more refusals than this, the fault is hardly with the Services.
const MOST_REFUSALS: usize = 64;

pub(super) struct Synchronizer<P> {
    plane: P,
    table: Table,
    here: Here,
    network: Network,
    /// Whether the data plane holds what the table last handed out.
    in_step: bool,
    /// The changes since the last sync that succeeded, oldest first.
    unreported: Vec<Change>,
    refused: BTreeMap<Name, Problem>,
}

pub(super) struct Written {
    pub changes: Vec<Change>,
    /// All frontends, if all were written.
    pub everything: Option<Vec<Arc<Frontend>>>,
}

impl<P: DataPlane> Synchronizer<P> {
    pub fn new(plane: P) -> Self {
        let (table, here, network, unreported, refused) = Default::default();
        Self {
            plane,
            table,
            here,
            network,
            in_step: false,
            unreported,
            refused,
        }
    }

    pub fn plane(&self) -> &P {
        &self.plane
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn here(&self) -> &Here {
        &self.here
    }

    pub fn differences(&self) -> Result<Vec<Difference>, Error> {
        self.plane.differences(&self.network, &self.table.served())
    }

    pub fn configure(&mut self, store: &mut Store, here: Here, network: Network) {
        if here != self.here {
            store.touch_all();
        }
        self.in_step &= network == self.network;
        (self.here, self.network) = (here, network);
    }

    /// Has the next sync mend any damage, and try the refused Services again.
    pub fn check(&mut self, store: &mut Store) {
        store.touch(self.refused.keys().cloned());
        if !self.in_step {
            return;
        }
        match self.plane.is_intact(&self.network) {
            Ok(true) => {}
            Ok(false) => self.repair(&"someone has changed them"),
            Err(error) => self.repair(&Causes(&error)),
        }
    }

    fn repair(&mut self, cause: &dyn Display) {
        tracing::warn!(%cause, "writing all rules again");
        METRICS.repairs.inc();
        self.in_step = false;
    }

    pub fn sync(&mut self, store: &mut Store) -> Result<Written, Error> {
        for name in store.take_touched() {
            let frontends = store
                .service(&name)
                .map(|(service, slices)| derive(service, &slices, &self.here));
            self.set(&name, frontends.unwrap_or_default());
        }
        let changes = self.table.take_changes();
        if self.in_step
            && !changes.is_empty()
            && let Err(error) = self.plane.update(&self.network, &changes)
        {
            self.repair(&Causes(&error));
        }
        self.unreported.extend(changes);
        let everything = if self.in_step {
            None
        } else {
            Some(self.replace(store)?)
        };
        Ok(Written {
            changes: mem::take(&mut self.unreported),
            everything,
        })
    }

    fn set(&mut self, name: &Name, mut frontends: Vec<Frontend>) {
        if self.refused.contains_key(name) {
            let trial: Vec<_> = frontends.iter().cloned().map(Arc::new).collect();
            if trial.is_empty() || self.plane.rehearse(&self.network, &trial).is_ok() {
                self.refused.remove(name);
            } else {
                frontends.clear();
            }
        }
        self.table.set(name, frontends);
    }

    fn replace(&mut self, store: &mut Store) -> Result<Vec<Arc<Frontend>>, Error> {
        let mut frontends = self.table.served();
        if let Err(error) = self.plane.replace(&self.network, &frontends) {
            let refusals = self.find_refusals(&frontends).ok_or(error)?;
            refusals
                .keys()
                .for_each(|name| self.table.set(name, Vec::new()));
            self.unreported.extend(self.table.take_changes());
            self.refused.extend(refusals);
            frontends = self.table.served();
            // If this fails too, they may have been blamed for a fault of the node's.
            self.plane
                .replace(&self.network, &frontends)
                .inspect_err(|_| store.touch(self.refused.keys().cloned()))?;
        }
        self.in_step = true;
        Ok(frontends)
    }

    /// Halves the frontends until those that fail stand alone. `None` if the fault lies elsewhere.
    fn find_refusals(&mut self, frontends: &[Arc<Frontend>]) -> Option<BTreeMap<Name, Problem>> {
        let mut refusals = BTreeMap::new();
        let mut any_accepted = false;
        let mut groups = vec![frontends];
        self.plane.rehearse(&self.network, &[]).ok()?;
        while let Some(group) = groups.pop().filter(|_| refusals.len() <= MOST_REFUSALS) {
            match (self.plane.rehearse(&self.network, group), group) {
                (Ok(()), _) | (_, []) => any_accepted = true,
                (Err(error), [frontend]) => {
                    let message = format!(
                        "The kernel refuses the rules for {}: {}",
                        frontend.address,
                        Causes(&error)
                    );
                    refusals.insert(
                        frontend.service.name.clone(),
                        Problem {
                            service: frontend.service.clone(),
                            message,
                        },
                    );
                }
                (Err(_), _) => groups.extend(<[_; 2]>::from(group.split_at(group.len() / 2))),
            }
        }
        (any_accepted && (1..=MOST_REFUSALS).contains(&refusals.len())).then_some(refusals)
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let conflicts = self.table.conflicts().map(|(loser, winner)| Problem {
            service: loser.service.clone(),
            message: format!(
                "The address {} belongs to the Service {}",
                loser.address, winner.service.name
            ),
        });
        self.refused.values().cloned().chain(conflicts)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;
    use crate::frontends::tests::{here, service};
    use crate::model::{Update, Watched};

    /// Holds port numbers, and fails on request.
    #[derive(Default)]
    struct Plane {
        ports: BTreeSet<u16>,
        refuses: BTreeSet<u16>,
        broken: bool,
        replacements: u32,
    }

    impl DataPlane for Plane {
        fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
            self.rehearse(network, frontends)?;
            self.ports = frontends
                .iter()
                .map(|frontend| frontend.address.port)
                .collect();
            self.replacements += 1;
            Ok(())
        }

        fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error> {
            let new: Vec<_> = changes
                .iter()
                .filter_map(|change| change.new.clone())
                .collect();
            self.rehearse(network, &new)?;
            self.ports
                .retain(|port| changes.iter().all(|change| change.address.port != *port));
            self.ports
                .extend(new.iter().map(|frontend| frontend.address.port));
            Ok(())
        }

        fn rehearse(&mut self, _: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
            if self.broken
                || frontends
                    .iter()
                    .any(|frontend| self.refuses.contains(&frontend.address.port))
            {
                return Err(Error::Program {
                    program: "plane".into(),
                    message: "no".into(),
                });
            }
            Ok(())
        }

        fn is_intact(&mut self, _: &Network) -> Result<bool, Error> {
            Ok(!self.ports.is_empty())
        }

        fn differences(&self, _: &Network, _: &[Arc<Frontend>]) -> Result<Vec<Difference>, Error> {
            unreachable!("no test here asks")
        }
    }

    fn add(store: &mut Store, port: u16) {
        let service = service(&port.to_string(), json!({"ports": [{"port": port}]}));
        store.apply(Update::Service(Watched::Object(
            service.identity.name.clone(),
            Some(service),
        )));
    }

    fn serving_three() -> (Synchronizer<Plane>, Store) {
        let (mut rules, mut store) = (Synchronizer::new(Plane::default()), Store::default());
        rules.configure(&mut store, here(), Network::default());
        (1..=3).for_each(|port| add(&mut store, port));
        rules.sync(&mut store).unwrap();
        (rules, store)
    }

    #[test]
    fn a_change_writes_only_itself_and_damage_writes_everything() {
        let (mut rules, mut store) = serving_three();
        add(&mut store, 4);
        assert_eq!(
            (
                rules.sync(&mut store).unwrap().changes.len(),
                rules.plane.replacements
            ),
            (1, 1)
        );
        rules.plane.ports.clear();
        rules.check(&mut store);
        rules.sync(&mut store).unwrap();
        assert_eq!(rules.plane.ports, [1, 2, 3, 4].into());
    }

    #[test]
    fn a_refused_service_blocks_no_other_and_is_tried_again() {
        let (mut rules, mut store) = serving_three();
        rules.plane.refuses.insert(4);
        (4..=5).for_each(|port| add(&mut store, port));
        rules.sync(&mut store).unwrap();
        assert_eq!(rules.plane.ports, [1, 2, 3, 5].into());
        assert_eq!(
            rules
                .problems()
                .map(|problem| problem.service.name.to_string())
                .collect::<Vec<_>>(),
            ["n/4"]
        );
        rules.plane.refuses.clear();
        rules.check(&mut store);
        rules.sync(&mut store).unwrap();
        assert_eq!((rules.plane.ports.len(), rules.problems().count()), (5, 0));
    }

    #[test]
    fn a_broken_node_is_blamed_on_no_service_and_loses_no_change() {
        let (mut rules, mut store) = serving_three();
        rules.plane.broken = true;
        add(&mut store, 4);
        assert!(rules.sync(&mut store).is_err());
        assert_eq!(rules.problems().count(), 0);
        rules.plane.broken = false;
        assert_eq!(rules.sync(&mut store).unwrap().changes.len(), 1);
        assert_eq!(rules.plane.ports, [1, 2, 3, 4].into());
    }
}
