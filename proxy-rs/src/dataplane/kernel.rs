//! The data plane of a proxy mode: packet rules for each IP family and, in `ebpf` mode, the socket programs.

use std::collections::BTreeMap;
use std::sync::Arc;

use component::Tasks;

use super::takeover::Takeover;
use super::{DataPlane, Difference, Error, iptables, nftables, sockets};
use crate::config::{Config, ProxyMode};
use crate::frontends::{Frontend, FrontendChange};
use crate::model::{IpFamily, Node};
use crate::network::NetworkConfig;

/// The nftables or iptables rules of one IP family.
type PacketRules = Box<dyn DataPlane + Send>;

/// Everything that the proxy programs into the kernel, behind one [`DataPlane`].
pub(crate) struct Kernel {
    mode: ProxyMode,
    netlink: Arc<nftables::Connection>,
    iptables: Box<dyn iptables::Host>,
    /// A family is added when it gets its first frontend.
    packet_rules: BTreeMap<IpFamily, PacketRules>,
    sockets: Option<sockets::SocketLoadBalancer>,
    /// The previous proxy's rules keep serving until the first `full_sync`, which then removes them.
    pending_takeover: Option<Takeover>,
}

impl Kernel {
    /// Does not affect traffic: no rule is written and no program is attached yet.
    pub fn open(config: &Config, tasks: &Tasks) -> Result<Self, Error> {
        let netlink = nftables::Connection::open()?;
        let sockets = match config.mode {
            ProxyMode::Ebpf => Some(sockets::SocketLoadBalancer::load(&config.ebpf, tasks)?),
            ProxyMode::Nftables | ProxyMode::Iptables => None,
        };
        Ok(Self {
            mode: config.mode,
            netlink: Arc::new(netlink),
            iptables: Box::new(iptables::RealHost),
            packet_rules: BTreeMap::new(),
            sockets,
            pending_takeover: Some(Takeover::new(config)),
        })
    }

    /// A data plane on a fake kernel. It does no takeover, which would reach the real one.
    #[cfg(test)]
    pub(super) fn with_fakes(
        mode: ProxyMode,
        netlink: nftables::Connection,
        iptables: impl iptables::Host + 'static,
        sockets: Option<sockets::SocketLoadBalancer>,
    ) -> Self {
        Self {
            mode,
            netlink: Arc::new(netlink),
            iptables: Box::new(iptables),
            packet_rules: BTreeMap::new(),
            sockets,
            pending_takeover: None,
        }
    }

    /// Calls `on_change` whenever another program may have removed our rules.
    pub fn watch_firewall(
        &self,
        tasks: &Tasks,
        on_change: impl Fn() + Send + 'static,
    ) -> Result<(), Error> {
        nftables::start_monitor(&self.netlink, tasks, on_change)
    }

    fn new_rules(&self, family: IpFamily) -> PacketRules {
        match self.mode {
            ProxyMode::Iptables => {
                Box::new(iptables::Ruleset::new(self.iptables.tables(family), family))
            }
            ProxyMode::Nftables | ProxyMode::Ebpf => {
                Box::new(nftables::Table::new(self.netlink.clone(), family))
            }
        }
    }

    fn full_sync_family(
        &mut self,
        family: IpFamily,
        network: &NetworkConfig,
        all: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let frontends = of_family(family, all);
        if let Some(rules) = self.packet_rules.get_mut(&family) {
            return rules.full_sync(network, &frontends);
        }
        if !frontends.is_empty() {
            let mut rules = self.new_rules(family);
            rules.full_sync(network, &frontends)?;
            self.packet_rules.insert(family, rules);
            self.iptables
                .ensure_forward_rules(family, network.masquerade_mark);
        }
        Ok(())
    }
}

impl DataPlane for Kernel {
    fn full_sync(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        IpFamily::ALL
            .into_iter()
            .try_for_each(|family| self.full_sync_family(family, network, frontends))?;
        if let Some(sockets) = &mut self.sockets {
            sockets.full_sync(network, frontends)?;
        }
        if let Some(takeover) = self.pending_takeover.take() {
            takeover.finish(&self.netlink, |family| {
                self.packet_rules.contains_key(&family)
            });
        }
        Ok(())
    }

    fn partial_sync(
        &mut self,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) -> Result<(), Error> {
        // Changes are sorted by address, and so by family.
        for changes in changes.chunk_by(|a, b| a.address.family() == b.address.family()) {
            let family = changes[0].address.family();
            if let Some(rules) = self.packet_rules.get_mut(&family) {
                rules.partial_sync(network, changes)?;
            } else {
                let frontends: Vec<_> = changes
                    .iter()
                    .filter_map(|change| change.new.clone())
                    .collect();
                self.full_sync_family(family, network, &frontends)?;
            }
        }
        if let Some(sockets) = &mut self.sockets {
            sockets.partial_sync(network, changes);
        }
        Ok(())
    }

    fn dry_run(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        for family in IpFamily::ALL {
            let frontends = of_family(family, frontends);
            if !frontends.is_empty() || self.packet_rules.contains_key(&family) {
                self.new_rules(family).dry_run(network, &frontends)?;
            }
        }
        Ok(())
    }

    fn is_intact(&mut self, network: &NetworkConfig) -> Result<bool, Error> {
        let mut intact = true;
        for (family, rules) in &mut self.packet_rules {
            self.iptables
                .ensure_forward_rules(*family, network.masquerade_mark);
            intact = intact && rules.is_intact(network)?;
        }
        Ok(intact)
    }

    fn differences(
        &self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let mut differences = Vec::new();
        for (family, rules) in &self.packet_rules {
            differences.extend(rules.differences(network, &of_family(*family, frontends))?);
        }
        if let Some(sockets) = &self.sockets {
            differences.extend(sockets.differences(network, frontends)?);
        }
        Ok(differences)
    }
}

/// Checks that the node supports a mode, and leaves nothing in the kernel.
pub(crate) fn probe(mode: ProxyMode, config: &Config) -> Result<(), Error> {
    match mode {
        ProxyMode::Iptables => return iptables::probe(),
        ProxyMode::Ebpf => ebpf::probe(&config.ebpf)?,
        ProxyMode::Nftables => {}
    }
    let mut table = nftables::Table::new(Arc::new(nftables::Connection::open()?), IpFamily::V4);
    table.dry_run(&config.network(&Node::default()), &[])
}

fn of_family(family: IpFamily, frontends: &[Arc<Frontend>]) -> Vec<Arc<Frontend>> {
    frontends
        .iter()
        .filter(|frontend| frontend.address.family() == family)
        .cloned()
        .collect()
}
