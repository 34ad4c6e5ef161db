//! The maps that tell the programs about the node.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use aya::maps::{HashMap, MapData};

use crate::Error;
use crate::layout::Address;

pub struct Surroundings {
    pub(crate) addresses: HashMap<MapData, Address, u8>,
    pub(crate) namespaces: HashMap<MapData, u32, u64>,
}

impl Surroundings {
    /// The programs leave connections to these addresses alone.
    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let wanted: HashSet<Address> = addresses
            .iter()
            .map(|ip| SocketAddr::new(*ip, 0).into())
            .collect();
        let present = self.addresses.keys().collect::<Result<HashSet<_>, _>>()?;
        present
            .difference(&wanted)
            .try_for_each(|address| self.addresses.remove(address))?;
        Ok(wanted
            .difference(&present)
            .try_for_each(|address| self.addresses.insert(address, 0, 0))?)
    }

    /// Lets the programs act in the network namespace that now has this inode number.
    pub fn add_pod_namespace(&mut self, inode: u32) -> Result<(), Error> {
        Ok(self.namespaces.insert(inode, 0, 0)?)
    }

    pub fn remove_pod_namespace(&mut self, inode: u32) -> Result<(), Error> {
        Ok(self.namespaces.remove(&inode)?)
    }
}
