//! The frontends of all Services by address, and their changes since the last sync.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::frontend::{Frontend, FrontendAddress};
use crate::model::NamespacedName;

/// The old and the new frontend of an address. They are never equal.
#[derive(Debug)]
pub(crate) struct FrontendChange {
    pub address: FrontendAddress,
    pub old: Option<Arc<Frontend>>,
    pub new: Option<Arc<Frontend>>,
}

impl FrontendChange {
    pub fn added(frontend: &Arc<Frontend>) -> Self {
        Self {
            address: frontend.address,
            old: None,
            new: Some(frontend.clone()),
        }
    }
}

/// Nearly always one, which then needs no allocation.
type Candidates = SmallVec<[Arc<Frontend>; 1]>;

#[derive(Default)]
pub(crate) struct FrontendTable {
    /// Any Service may list any external IP, so an address can have several frontends. Only the first is active.
    by_address: HashMap<FrontendAddress, Candidates>,
    /// The addresses that have more than one frontend.
    conflicting: BTreeSet<FrontendAddress>,
    addresses_by_service: HashMap<NamespacedName, Box<[FrontendAddress]>>,
    /// For each address that was edited since the last `take_changes`, the frontend that was active then.
    previous: BTreeMap<FrontendAddress, Option<Arc<Frontend>>>,
}

impl FrontendTable {
    pub fn set(&mut self, service: &NamespacedName, frontends: Vec<Frontend>) {
        for address in self
            .addresses_by_service
            .remove(service)
            .into_iter()
            .flatten()
        {
            self.edit(address, |candidates| {
                candidates.retain(|frontend| frontend.service.name != *service)
            });
        }
        if !frontends.is_empty() {
            self.addresses_by_service.insert(
                service.clone(),
                frontends.iter().map(|frontend| frontend.address).collect(),
            );
        }
        for frontend in frontends {
            self.edit(frontend.address, |candidates| {
                candidates.push(Arc::new(frontend));
                candidates.sort_by(|a, b| a.precedence().cmp(&b.precedence()));
            });
        }
    }

    fn edit(&mut self, address: FrontendAddress, change: impl FnOnce(&mut Candidates)) {
        let mut frontends = self.by_address.remove(&address).unwrap_or_default();
        self.previous
            .entry(address)
            .or_insert_with(|| frontends.first().cloned());
        change(&mut frontends);
        if frontends.len() > 1 {
            self.conflicting.insert(address);
        } else {
            self.conflicting.remove(&address);
        }
        if !frontends.is_empty() {
            self.by_address.insert(address, frontends);
        }
    }

    /// Sorted by address.
    pub fn take_changes(&mut self) -> Vec<FrontendChange> {
        let active = |address| {
            self.by_address
                .get(&address)
                .and_then(|frontends| frontends.first().cloned())
        };
        let edited = mem::take(&mut self.previous).into_iter();
        let changes = edited.map(|(address, old)| FrontendChange {
            address,
            old,
            new: active(address),
        });
        changes.filter(|change| change.old != change.new).collect()
    }

    pub fn active(&self) -> Vec<Arc<Frontend>> {
        self.by_address
            .values()
            .filter_map(|frontends| frontends.first().cloned())
            .collect()
    }

    /// Each inactive frontend, with the active one that has its address.
    pub fn conflicts(&self) -> impl Iterator<Item = (&Frontend, &Frontend)> {
        let frontends = self
            .conflicting
            .iter()
            .filter_map(|address| self.by_address.get(address)?.split_first());
        frontends.flat_map(|(winner, losers)| losers.iter().map(|loser| (&**loser, &**winner)))
    }
}
