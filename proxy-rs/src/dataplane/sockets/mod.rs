//! The short cut of `ebpf` mode: which frontends the socket programs serve, ahead of the nftables table.

#[cfg(test)]
pub(super) mod fake;
mod surroundings;

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use component::{Causes, Tasks};

use super::{Difference, Error};
use crate::frontends::{Backend, Change, Frontend, Kind, Masquerade};
use crate::metrics::METRICS;
use crate::model::{Family, Policy, Protocol};
use crate::network::Network;

pub(super) struct Sockets {
    backends: ebpf::Backends,
    /// Attached once the maps are full.
    waiting: Option<ebpf::Programs>,
    /// The frontends that did not fit in the maps.
    left_out: HashSet<SocketAddr>,
    bpffs: PathBuf,
}

impl Sockets {
    pub fn load(options: &ebpf::Options, tasks: &Tasks) -> Result<Self, Error> {
        let ebpf::Loaded {
            programs,
            backends,
            surroundings,
        } = ebpf::load(options)?;
        surroundings::follow(surroundings, tasks)?;
        Ok(Self {
            backends,
            waiting: Some(programs),
            left_out: HashSet::new(),
            bpffs: options.bpffs.clone(),
        })
    }

    pub fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        let mut stale: HashSet<_> = self
            .backends
            .frontends()?
            .into_iter()
            .chain(self.left_out.drain())
            .collect();
        for (address, backends) in frontends
            .iter()
            .filter_map(|frontend| short_cut(frontend, network))
        {
            stale.remove(&address);
            self.set(address, &backends);
        }
        stale.into_iter().for_each(|address| self.set(address, &[]));
        if let Some(programs) = &mut self.waiting {
            programs.attach()?;
            self.waiting = None;
        }
        Ok(())
    }

    pub fn update(&mut self, network: &Network, changes: &[Change]) {
        for change in changes {
            match [&change.old, &change.new].map(|side| short_cut(side.as_ref()?, network)) {
                [_, Some((address, backends))] => self.set(address, &backends),
                [Some((address, _)), None] => self.set(address, &[]),
                [None, None] => {}
            }
        }
    }

    pub fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let entry = |address: SocketAddr, backends| {
            (
                ("eBPF map frontends".to_owned(), address.to_string()),
                backends,
            )
        };
        let wanted = frontends
            .iter()
            .filter_map(|frontend| short_cut(frontend, network));
        let wanted = wanted
            .filter(|(address, backends)| !backends.is_empty() && !self.left_out.contains(address));
        let found = self
            .backends
            .frontends()?
            .into_iter()
            .map(|address| entry(address, self.backends.of(address)));
        let wanted = wanted.map(|(address, backends)| entry(address, backends));
        let mut differences = Difference::between(wanted.collect(), found.collect(), Vec::eq);
        let unpinned = |link: &str| Difference {
            place: "eBPF links".into(),
            entry: link.into(),
            fault: "is missing",
        };
        differences.extend(ebpf::missing_links(&self.bpffs).map(unpinned));
        Ok(differences)
    }

    fn set(&mut self, address: SocketAddr, backends: &[SocketAddr]) {
        match self.backends.set(address, backends) {
            Ok(()) => drop(self.left_out.remove(&address)),
            Err(error) => {
                if self.left_out.is_empty() {
                    let error = Causes(&error);
                    tracing::warn!(%address, %error, "leaving frontends to nftables; raise --ebpf-max-backends");
                }
                self.left_out.insert(address);
            }
        }
        METRICS
            .frontends_left_to_table
            .set(self.left_out.len() as i64);
    }
}

/// The address that the programs change for this frontend, and what to.
fn short_cut(frontend: &Frontend, network: &Network) -> Option<(SocketAddr, Vec<SocketAddr>)> {
    let address = frontend.address;
    let backends = || {
        frontend
            .target
            .backends()
            .iter()
            .map(Backend::socket)
            .collect()
    };
    match frontend.kind {
        _ if address.protocol != Protocol::Tcp => None,
        Kind::ClusterIp
            if frontend.affinity.is_none() && frontend.masquerade != Masquerade::Always =>
        {
            Some((address.socket(), backends()))
        }
        // The table cannot serve loopback.
        Kind::NodePort if network.loopback_node_ports && address.family() == Family::V4 => {
            let mut targets: Vec<_> = backends();
            match frontend.affinity {
                None => {}
                // The table alone knows affinities, and does serve the cluster IP.
                Some(affinity) if affinity.internal_policy == Policy::Cluster => {
                    targets = vec![affinity.port.socket()];
                }
                // The cluster IP may have no endpoint here. Loopback has one client, so one backend will do.
                Some(_) => targets.truncate(1),
            }
            Some(((Ipv4Addr::LOCALHOST, address.port).into(), targets))
        }
        _ => None,
    }
}
