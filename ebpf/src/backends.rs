//! The maps from a frontend to its backends.

use std::net::SocketAddr;

use aya::maps::{HashMap, MapData, MapError};

use crate::Error;
use crate::layout::{Address, Pool, Slot};

pub struct Backends {
    pub(crate) pools: HashMap<MapData, Address, Pool>,
    pub(crate) slots: HashMap<MapData, Slot, Address>,
    pub(crate) last_pool: u32,
}

impl Backends {
    /// Gives a frontend new backends in one step. With none, or if they do not fit, the programs forget the frontend.
    pub fn set(&mut self, frontend: SocketAddr, backends: &[SocketAddr]) -> Result<(), Error> {
        let frontend = Address::from(frontend);
        let old = match self.pools.get(&frontend, 0) {
            Err(MapError::KeyNotFound) => None,
            found => Some(found?),
        };
        let outcome = if backends.is_empty() {
            Ok(())
        } else {
            self.switch(frontend, backends)
        };
        if let Some(old) = old {
            if backends.is_empty() || outcome.is_err() {
                self.pools.remove(&frontend)?;
            }
            self.empty(old);
        }
        Ok(outcome?)
    }

    pub fn frontends(&self) -> Result<Vec<SocketAddr>, Error> {
        self.pools.keys().map(|key| Ok(key?.into())).collect()
    }

    /// What the maps hold for a frontend.
    pub fn of(&self, frontend: SocketAddr) -> Vec<SocketAddr> {
        let slots = self
            .pools
            .get(&frontend.into(), 0)
            .into_iter()
            .flat_map(Pool::slots);
        slots
            .map_while(|slot| self.slots.get(&slot, 0).ok())
            .map(SocketAddr::from)
            .collect()
    }

    fn switch(&mut self, frontend: Address, backends: &[SocketAddr]) -> Result<(), MapError> {
        self.last_pool = self.last_pool.wrapping_add(1);
        let pool = Pool {
            id: self.last_pool,
            size: backends.len() as u32,
        };
        let mut entries = pool.slots().zip(backends);
        entries
            .try_for_each(|(slot, backend)| self.slots.insert(slot, Address::from(*backend), 0))
            .and_then(|()| self.pools.insert(frontend, pool, 0))
            .inspect_err(|_| self.empty(pool))
    }

    /// Slots are filled in order, so the first that is missing ends the pool.
    fn empty(&mut self, pool: Pool) {
        for slot in pool.slots() {
            if self.slots.remove(&slot).is_err() {
                break;
            }
        }
    }
}
