//! The frontends of all Services by address, and how they differ from what was last handed out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use super::{Address, Frontend};
use crate::model::Name;

/// What an address had, and has now. The two differ.
#[derive(Debug)]
pub(crate) struct Change {
    pub address: Address,
    pub old: Option<Arc<Frontend>>,
    pub new: Option<Arc<Frontend>>,
}

impl Change {
    pub fn adding(frontend: &Arc<Frontend>) -> Self {
        Self {
            address: frontend.address,
            old: None,
            new: Some(frontend.clone()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Table {
    /// Anyone may name any external IP, so an address can have several claims. The first is served.
    claims: HashMap<Address, Vec<Arc<Frontend>>>,
    contested: BTreeSet<Address>,
    addresses_of: HashMap<Name, Vec<Address>>,
    before: BTreeMap<Address, Option<Arc<Frontend>>>,
}

impl Table {
    pub fn set(&mut self, service: &Name, frontends: Vec<Frontend>) {
        for address in self.addresses_of.remove(service).into_iter().flatten() {
            self.edit(address, |claims| {
                claims.retain(|claim| claim.service.name != *service)
            });
        }
        if !frontends.is_empty() {
            self.addresses_of.insert(
                service.clone(),
                frontends.iter().map(|frontend| frontend.address).collect(),
            );
        }
        for frontend in frontends {
            self.edit(frontend.address, |claims| {
                claims.push(Arc::new(frontend));
                claims.sort_by(|a, b| (a.kind, &a.service).cmp(&(b.kind, &b.service)));
            });
        }
    }

    fn edit(&mut self, address: Address, change: impl FnOnce(&mut Vec<Arc<Frontend>>)) {
        let mut claims = self.claims.remove(&address).unwrap_or_default();
        self.before
            .entry(address)
            .or_insert_with(|| claims.first().cloned());
        change(&mut claims);
        if claims.len() > 1 {
            self.contested.insert(address);
        } else {
            self.contested.remove(&address);
        }
        if !claims.is_empty() {
            self.claims.insert(address, claims);
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        let served = |address| {
            self.claims
                .get(&address)
                .and_then(|claims| claims.first().cloned())
        };
        let edited = mem::take(&mut self.before).into_iter();
        let changes = edited.map(|(address, old)| Change {
            address,
            old,
            new: served(address),
        });
        changes.filter(|change| change.old != change.new).collect()
    }

    pub fn served(&self) -> Vec<Arc<Frontend>> {
        self.claims
            .values()
            .filter_map(|claims| claims.first().cloned())
            .collect()
    }

    /// Each frontend that is not served, with the one that has its address.
    pub fn conflicts(&self) -> impl Iterator<Item = (&Frontend, &Frontend)> {
        let claims = self
            .contested
            .iter()
            .filter_map(|address| self.claims.get(address)?.split_first());
        claims.flat_map(|(winner, losers)| losers.iter().map(|loser| (&**loser, &**winner)))
    }
}
