//! The maps `frontends` and `backends`, in which the programs look up a Service's address.

use std::net::SocketAddr;

use crate::error::Error;
use crate::layout::{Address, BackendKey, BackendSet};
use crate::map::Map;

pub struct ServiceMaps {
    frontends: Box<dyn Map<Address, BackendSet>>,
    backends: Box<dyn Map<BackendKey, Address>>,
    last_set_id: u32,
}

impl ServiceMaps {
    /// Both maps must be empty.
    pub fn new(
        frontends: impl Map<Address, BackendSet> + 'static,
        backends: impl Map<BackendKey, Address> + 'static,
    ) -> Self {
        Self {
            frontends: Box::new(frontends),
            backends: Box::new(backends),
            last_set_id: 0,
        }
    }

    /// Replaces a frontend's backends atomically. If there are none, or they do not fit, the frontend is removed.
    pub fn set(&mut self, frontend: SocketAddr, backends: &[SocketAddr]) -> Result<(), Error> {
        let frontend = Address::from(frontend);
        let old_set = self.frontends.get(&frontend)?;
        let result = if backends.is_empty() {
            Ok(())
        } else {
            self.insert_set(frontend, backends)
        };
        if let Some(old_set) = old_set {
            if backends.is_empty() || result.is_err() {
                self.frontends.remove(&frontend)?;
            }
            self.remove_set(old_set);
        }
        result
    }

    pub fn frontends(&self) -> Result<Vec<SocketAddr>, Error> {
        Ok(self.frontends.keys()?.into_iter().map(Into::into).collect())
    }

    /// Reads a frontend's backends back from the kernel.
    pub fn backends(&self, frontend: SocketAddr) -> Vec<SocketAddr> {
        let set = self.frontends.get(&frontend.into()).ok().flatten();
        set.into_iter()
            .flat_map(BackendSet::keys)
            .map_while(|key| self.backends.get(&key).ok().flatten())
            .map(SocketAddr::from)
            .collect()
    }

    /// Writes the backends under a new ID, and only then points the frontend at them, so no program sees a partial set.
    fn insert_set(&mut self, frontend: Address, backends: &[SocketAddr]) -> Result<(), Error> {
        self.last_set_id = self.last_set_id.wrapping_add(1);
        let set = BackendSet {
            id: self.last_set_id,
            size: backends.len() as u32,
        };
        set.keys()
            .zip(backends)
            .try_for_each(|(key, backend)| self.backends.insert(key, Address::from(*backend)))
            .and_then(|()| self.frontends.insert(frontend, set))
            .inspect_err(|_| self.remove_set(set))
    }

    fn remove_set(&mut self, set: BackendSet) {
        for key in set.keys() {
            // Backends are inserted in order, so none follows a missing one.
            if self.backends.remove(&key).is_err() {
                break;
            }
        }
    }
}
