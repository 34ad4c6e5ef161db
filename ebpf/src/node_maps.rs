//! The maps `node_addresses` and `pod_namespaces`, which decide whose connections the programs may translate.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use aya::maps::{HashMap, MapData};

use crate::error::Error;
use crate::layout::Address;
use crate::map::BPF_ANY;

/// The programs replace this with the namespace's cookie at its first connection.
const UNKNOWN_COOKIE: u64 = 0;
/// `node_addresses` is a set of IPs, so its keys have no port and its values no meaning.
const NO_PORT: u16 = 0;
const NO_VALUE: u8 = 0;

pub struct NodeMaps {
    pub(crate) addresses: HashMap<MapData, Address, u8>,
    pub(crate) pod_namespaces: HashMap<MapData, u32, u64>,
}

impl NodeMaps {
    /// The programs do not translate connections to these addresses.
    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let desired: HashSet<Address> = addresses
            .iter()
            .map(|ip| SocketAddr::new(*ip, NO_PORT).into())
            .collect();
        let current = self.addresses.keys().collect::<Result<HashSet<_>, _>>()?;
        for address in current.difference(&desired) {
            self.addresses.remove(address)?;
        }
        for address in desired.difference(&current) {
            self.addresses.insert(address, NO_VALUE, BPF_ANY)?;
        }
        Ok(())
    }

    /// Enables the programs in the network namespace that currently has this inode number.
    pub fn add_pod_namespace(&mut self, inode: u32) -> Result<(), Error> {
        Ok(self.pod_namespaces.insert(inode, UNKNOWN_COOKIE, BPF_ANY)?)
    }

    pub fn remove_pod_namespace(&mut self, inode: u32) -> Result<(), Error> {
        Ok(self.pod_namespaces.remove(&inode)?)
    }
}
