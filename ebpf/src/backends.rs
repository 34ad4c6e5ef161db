//! The maps from a frontend to its backends.

use std::net::SocketAddr;

use crate::layout::{Address, Pool, Slot};
use crate::{Error, Map};

pub struct Backends {
    pools: Box<dyn Map<Address, Pool>>,
    slots: Box<dyn Map<Slot, Address>>,
    last_pool: u32,
}

impl Backends {
    /// Takes two empty maps.
    pub fn new(
        pools: impl Map<Address, Pool> + 'static,
        slots: impl Map<Slot, Address> + 'static,
    ) -> Self {
        Self {
            pools: Box::new(pools),
            slots: Box::new(slots),
            last_pool: 0,
        }
    }

    /// Gives a frontend new backends in one step. With none, or if they do not fit, the programs forget the frontend.
    pub fn set(&mut self, frontend: SocketAddr, backends: &[SocketAddr]) -> Result<(), Error> {
        let frontend = Address::from(frontend);
        let old = self.pools.get(&frontend)?;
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
        outcome
    }

    pub fn frontends(&self) -> Result<Vec<SocketAddr>, Error> {
        Ok(self.pools.keys()?.into_iter().map(Into::into).collect())
    }

    /// What the maps hold for a frontend.
    pub fn of(&self, frontend: SocketAddr) -> Vec<SocketAddr> {
        let pool = self.pools.get(&frontend.into()).ok().flatten();
        pool.into_iter()
            .flat_map(Pool::slots)
            .map_while(|slot| self.slots.get(&slot).ok().flatten())
            .map(SocketAddr::from)
            .collect()
    }

    fn switch(&mut self, frontend: Address, backends: &[SocketAddr]) -> Result<(), Error> {
        self.last_pool = self.last_pool.wrapping_add(1);
        let pool = Pool {
            id: self.last_pool,
            size: backends.len() as u32,
        };
        let mut entries = pool.slots().zip(backends);
        entries
            .try_for_each(|(slot, backend)| self.slots.insert(slot, Address::from(*backend)))
            .and_then(|()| self.pools.insert(frontend, pool))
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
