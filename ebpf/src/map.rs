//! The operations on a BPF hash map, as a trait so that tests can use a map in memory.

use aya::Pod;
use aya::maps::{HashMap, MapData, MapError};

use crate::error::Error;

/// The update flag that creates an entry or replaces it.
pub(crate) const BPF_ANY: u64 = 0;
const NO_FLAGS: u64 = 0;

pub trait Map<K, V>: Send {
    fn get(&self, key: &K) -> Result<Option<V>, Error>;
    fn keys(&self) -> Result<Vec<K>, Error>;
    /// Fails if the key is new and the map is full.
    fn insert(&mut self, key: K, value: V) -> Result<(), Error>;
    /// Fails if the key is not there.
    fn remove(&mut self, key: &K) -> Result<(), Error>;
}

impl<K: Pod + Send, V: Pod + Send> Map<K, V> for HashMap<MapData, K, V> {
    fn get(&self, key: &K) -> Result<Option<V>, Error> {
        match HashMap::get(self, key, NO_FLAGS) {
            Err(MapError::KeyNotFound) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn keys(&self) -> Result<Vec<K>, Error> {
        Ok(HashMap::keys(self).collect::<Result<_, _>>()?)
    }

    fn insert(&mut self, key: K, value: V) -> Result<(), Error> {
        Ok(HashMap::insert(self, key, value, BPF_ANY)?)
    }

    fn remove(&mut self, key: &K) -> Result<(), Error> {
        Ok(HashMap::remove(self, key)?)
    }
}
