//! The eBPF maps, in memory.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ebpf::{Address, Backends, Error, Options, Pool, Slot};

use super::Sockets;
use crate::dataplane::fake::{Listing, Section};

pub(crate) struct Maps {
    frontends: Map<Address, Pool>,
    backends: Map<Slot, Address>,
}

impl Maps {
    pub fn new(options: &Options) -> Self {
        Self {
            frontends: Map::new(options.max_frontends()),
            backends: Map::new(options.max_backends),
        }
    }

    pub(in crate::dataplane) fn open(&self, options: &Options) -> Sockets {
        Sockets {
            backends: Backends::new(self.frontends.clone(), self.backends.clone()),
            waiting: None,
            left_out: HashSet::new(),
            bpffs: options.bpffs.clone(),
        }
    }

    /// Joins the two maps as the programs do, since a pool's number depends on the order of changes.
    pub fn list(&self) -> Listing {
        let mut slots = self.backends.entries.lock().unwrap().clone();
        let mut listing = Listing::new();
        for (frontend, pool) in self.frontends.entries.lock().unwrap().iter() {
            let title = format!("frontend {}", SocketAddr::from(*frontend));
            assert!(pool.size > 0, "{title} has an empty pool");
            let backend = |slot| match slots.remove(&slot) {
                Some(backend) => format!("backend {}", SocketAddr::from(backend)),
                None => panic!("{title} has an empty slot"),
            };
            let section = Section {
                lines: pool.slots().map(backend).collect(),
                is_skeleton: false,
            };
            listing.insert(title, section);
        }
        assert_eq!(slots.len(), 0, "backends of no frontend are left");
        listing
    }
}

#[derive(Clone)]
struct Map<K, V> {
    entries: Arc<Mutex<HashMap<K, V>>>,
    max_entries: usize,
}

impl<K, V> Map<K, V> {
    fn new(max_entries: u32) -> Self {
        Self {
            entries: Arc::default(),
            max_entries: max_entries as usize,
        }
    }
}

impl<K: Copy + Eq + Hash + Send, V: Copy + Send> ebpf::Map<K, V> for Map<K, V> {
    fn get(&self, key: &K) -> Result<Option<V>, Error> {
        Ok(self.entries.lock().unwrap().get(key).copied())
    }

    fn keys(&self) -> Result<Vec<K>, Error> {
        Ok(self.entries.lock().unwrap().keys().copied().collect())
    }

    fn insert(&mut self, key: K, value: V) -> Result<(), Error> {
        let mut entries = self.entries.lock().unwrap();
        if entries.len() == self.max_entries && !entries.contains_key(&key) {
            return Err(refusal(libc::E2BIG));
        }
        entries.insert(key, value);
        Ok(())
    }

    fn remove(&mut self, key: &K) -> Result<(), Error> {
        let removed = self.entries.lock().unwrap().remove(key);
        removed.map(drop).ok_or_else(|| refusal(libc::ENOENT))
    }
}

fn refusal(errno: i32) -> Error {
    Error::Kernel {
        action: "update an eBPF map".into(),
        source: io::Error::from_raw_os_error(errno).into(),
    }
}
