//! Writes frontends into the kernel.

mod counted;
mod difference;
#[cfg(test)]
pub(crate) mod fake;
mod iptables;
mod nftables;
mod sockets;
mod takeover;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use component::Tasks;
pub(crate) use difference::Difference;
use rustix::thread::{MembarrierCommand, membarrier};
use sha2::{Digest, Sha256};
pub(crate) use takeover::clean_up;

use crate::config::{Config, Mode};
use crate::frontends::{Change, Frontend};
use crate::model::Family;
use crate::network::Network;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {0} over netlink")]
    Netlink(&'static str, #[source] io::Error),
    #[error("cannot run {0}")]
    Spawn(String, #[source] io::Error),
    #[error("{program} failed: {message}")]
    Program { program: String, message: String },
    #[error("cannot follow the node's addresses and network namespaces")]
    Surroundings(#[source] io::Error),
    #[error(transparent)]
    Ebpf(#[from] ebpf::Error),
}

/// What the reconciler needs of the kernel. After an error, only `replace` brings it to a known state.
pub(crate) trait DataPlane {
    /// Makes these the only frontends, whatever was there, with no gap in service.
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error>;
    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error>;
    /// Whether the kernel would take these frontends. Traffic is not affected.
    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error>;
    /// Whether what was written is still there.
    fn is_intact(&mut self, network: &Network) -> Result<bool, Error>;
    /// Reads everything back, which is more thorough and slower.
    fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error>;
}

/// The packet rules of one family are a data plane in themselves.
type Rules = Box<dyn DataPlane + Send>;

/// All that a mode is made of: packet rules for each family that has had a frontend, and perhaps socket programs.
pub(crate) struct Kernel {
    mode: Mode,
    netlink: Arc<nftables::Connection>,
    iptables: Box<dyn iptables::Installation>,
    rules: BTreeMap<Family, Rules>,
    sockets: Option<sockets::Sockets>,
    /// Until the first `replace`, whatever served before us still does.
    takeover: Option<takeover::Takeover>,
}

impl Kernel {
    /// Changes nothing that traffic can notice.
    pub fn open(config: &Config, tasks: &Tasks) -> Result<Self, Error> {
        Ok(Self {
            mode: config.mode,
            netlink: Arc::new(nftables::Connection::open()?),
            iptables: Box::new(iptables::Installed),
            rules: BTreeMap::new(),
            sockets: (config.mode == Mode::Ebpf)
                .then(|| sockets::Sockets::load(&config.ebpf, tasks))
                .transpose()?,
            takeover: Some(takeover::Takeover::new(config)),
        })
    }

    /// Calls `alarm` whenever someone else may have removed rules.
    pub fn watch_firewall(
        &self,
        tasks: &Tasks,
        alarm: impl Fn() + Send + 'static,
    ) -> Result<(), Error> {
        nftables::watch(&self.netlink, tasks, alarm)
    }

    fn new_rules(&self, family: Family) -> Rules {
        match self.mode {
            Mode::Iptables => Box::new(iptables::Chains::new(self.iptables.tables(family), family)),
            Mode::Nftables | Mode::Ebpf => {
                Box::new(nftables::Table::new(self.netlink.clone(), family))
            }
        }
    }

    fn replace_family(
        &mut self,
        family: Family,
        network: &Network,
        all: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let frontends = of_family(family, all);
        if let Some(rules) = self.rules.get_mut(&family) {
            return rules.replace(network, &frontends);
        }
        if !frontends.is_empty() {
            let mut rules = self.new_rules(family);
            rules.replace(network, &frontends)?;
            self.rules.insert(family, rules);
            self.iptables.admit_forwarding(family, network.mark);
        }
        Ok(())
    }
}

impl DataPlane for Kernel {
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        Family::BOTH
            .into_iter()
            .try_for_each(|family| self.replace_family(family, network, frontends))?;
        if let Some(sockets) = &mut self.sockets {
            sockets.replace(network, frontends)?;
        }
        if let Some(takeover) = self.takeover.take() {
            takeover.finish(&self.netlink, |family| self.rules.contains_key(&family));
        }
        Ok(())
    }

    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error> {
        // Changes are sorted by address, and so by family.
        for changes in changes.chunk_by(|a, b| a.address.family() == b.address.family()) {
            let family = changes[0].address.family();
            if let Some(rules) = self.rules.get_mut(&family) {
                rules.update(network, changes)?;
            } else {
                let first: Vec<_> = changes
                    .iter()
                    .filter_map(|change| change.new.clone())
                    .collect();
                self.replace_family(family, network, &first)?;
            }
        }
        if let Some(sockets) = &mut self.sockets {
            sockets.update(network, changes);
        }
        Ok(())
    }

    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error> {
        for family in Family::BOTH {
            let frontends = of_family(family, frontends);
            if !frontends.is_empty() || self.rules.contains_key(&family) {
                self.new_rules(family).rehearse(network, &frontends)?;
            }
        }
        Ok(())
    }

    fn is_intact(&mut self, network: &Network) -> Result<bool, Error> {
        let mut intact = true;
        for (family, rules) in &mut self.rules {
            self.iptables.admit_forwarding(*family, network.mark);
            intact = intact && rules.is_intact(network)?;
        }
        Ok(intact)
    }

    fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let rules = self
            .rules
            .iter()
            .map(|(family, rules)| rules.differences(network, &of_family(*family, frontends)));
        let all = rules.chain(
            self.sockets
                .iter()
                .map(|sockets| sockets.differences(network, frontends)),
        );
        Ok(all
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
            .collect())
    }
}

/// Whether the node has what a mode needs. It leaves nothing behind.
pub(crate) fn probe(mode: Mode, config: &Config) -> Result<(), Error> {
    if mode == Mode::Iptables {
        return iptables::probe();
    } else if mode == Mode::Ebpf {
        ebpf::probe(&config.ebpf)?;
    }
    let mut table = nftables::Table::new(Arc::new(nftables::Connection::open()?), Family::V4);
    table.rehearse(&config.network(&Default::default()), &[])
}

fn of_family(family: Family, frontends: &[Arc<Frontend>]) -> Vec<Arc<Frontend>> {
    frontends
        .iter()
        .filter(|frontend| frontend.address.family() == family)
        .cloned()
        .collect()
}

/// Waits for the packets that are passing through netfilter now, which follow the rules that they found on entering.
fn let_packets_pass() {
    // This is one RCU grace period. A kernel with `nohz_full` refuses, and then only those few packets are at risk.
    _ = membarrier(MembarrierCommand::Global);
}

/// Sixteen characters that name `text` in a chain's name.
fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}
