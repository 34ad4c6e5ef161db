//! The data plane of a proxy mode: packet rules for each IP family and, in `ebpf` mode, the socket programs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use component::{Causes, Tasks};

use super::standby::{CanaryWatch, Markers};
use super::takeover::Takeover;
use super::{DataPlane, Difference, Error, iptables, nftables, sockets};
use crate::config::{Config, ProxyMode};
use crate::events::EventRecorder;
use crate::frontends::{Frontend, FrontendAddress, FrontendChange, FrontendKind};
use crate::model::{IpFamily, Node};
use crate::network::NetworkConfig;

/// The nftables or iptables rules of one IP family.
type PacketRules = Box<dyn DataPlane + Send>;

/// Everything that the proxy programs into the kernel, behind one [`DataPlane`].
pub(crate) struct Kernel {
    mode: ProxyMode,
    netlink: Arc<nftables::Connection>,
    iptables: Box<dyn iptables::Host>,
    /// A family is added when it gets its first frontend, or the node has an address in it.
    packet_rules: BTreeMap<IpFamily, PacketRules>,
    /// The health check node ports, which the node's firewall must let through.
    health_checks: BTreeSet<FrontendAddress>,
    /// `None` outside `ebpf` mode, and if the programs cannot run here.
    sockets: Option<sockets::SocketLoadBalancer>,
    /// The previous proxy's rules keep serving until the first `full_sync`, which then removes them.
    pending_takeover: Option<Takeover>,
    /// One for each IP family.
    canaries: [CanaryWatch; 2],
}

impl Kernel {
    /// Does not affect traffic: no rule is written and no program is attached yet.
    pub fn open(config: &Config, tasks: &Tasks, events: EventRecorder) -> Result<Self, Error> {
        let netlink = nftables::Connection::open()?;
        let sockets = match config.mode {
            ProxyMode::Ebpf => sockets::SocketLoadBalancer::load(&config.ebpf, tasks, events),
            ProxyMode::Nftables | ProxyMode::Iptables | ProxyMode::Ipvs => None,
        };
        Ok(Self {
            mode: config.mode,
            netlink: Arc::new(netlink),
            iptables: Box::new(iptables::RealHost),
            packet_rules: BTreeMap::new(),
            health_checks: BTreeSet::new(),
            sockets,
            pending_takeover: Some(Takeover::new(config)),
            canaries: IpFamily::ALL.map(|_| CanaryWatch::new(config.sync_period)),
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
            health_checks: BTreeSet::new(),
            sockets,
            pending_takeover: None,
            canaries: IpFamily::ALL.map(|_| CanaryWatch::new(std::time::Duration::MAX)),
        }
    }

    /// The configured families, without IPv6 if the kernel can translate only IPv4. Otherwise it would reject every
    /// dual-stack Service as a whole.
    pub fn usable_families(&self, config: &Config) -> Vec<IpFamily> {
        let network = config.network(&Node::default());
        let probe = |family| self.new_rules(family).dry_run(&network, &[]);
        // IPv6 is tried again after IPv4, so that a passing failure of both does not count against it.
        if config.families.contains(&IpFamily::V6)
            && probe(IpFamily::V6).is_err()
            && probe(IpFamily::V4).is_ok()
            && let Err(error) = probe(IpFamily::V6)
        {
            tracing::warn!(error = %Causes(&error), "serving only IPv4, since IPv6 rules cannot be written");
            return vec![IpFamily::V4];
        }
        config.families.clone()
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
            ProxyMode::Nftables | ProxyMode::Ebpf | ProxyMode::Ipvs => {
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
        // Host ports need the masquerading rule even in a family that has no Services.
        let is_needed = !frontends.is_empty() || network.node_ip(family).is_some();
        if is_needed || self.packet_rules.contains_key(&family) {
            // This comes first, since the sync deletes the first release's hooks, which needed no marker.
            self.ensure_standby(family, true);
        }
        if let Some(rules) = self.packet_rules.get_mut(&family) {
            return rules.full_sync(network, &frontends);
        }
        if is_needed {
            let mut rules = self.new_rules(family);
            match rules.full_sync(network, &frontends) {
                Ok(()) => {
                    self.packet_rules.insert(family, rules);
                }
                Err(error) if frontends.is_empty() => {
                    tracing::warn!(%family, error = %Causes(&error), "cannot write rules for a family that has no Services")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn ensure_host_rules(&self, family: IpFamily, network: &NetworkConfig) {
        let health_checks = self
            .health_checks
            .iter()
            .filter(|address| address.family() == family);
        let rules = iptables::HostRules {
            masquerade_mark: network.masquerade_mark,
            health_check_ports: health_checks.map(|address| address.port).collect(),
        };
        self.iptables.ensure_host_rules(family, &rules);
    }

    /// Lets our table serve on after the daemon has ended, until a kube-proxy takes over.
    fn ensure_standby(&self, family: IpFamily, is_full_sync: bool) {
        if self.mode == ProxyMode::Iptables {
            return;
        }
        let markers = Markers {
            in_table: &nftables::TableMarker {
                connection: &self.netlink,
                family,
            },
            in_iptables: &*self.iptables.marker(family),
            wants_table: self.mode.has_kube_proxy_table(),
            canary: family.select(&self.canaries[0], &self.canaries[1]),
        };
        if let Err(error) = markers.ensure(is_full_sync) {
            tracing::warn!(%family, error = %Causes(&error), "cannot make sure that the rules will serve while no proxy runs");
        }
    }

    /// Returns whether the set has changed.
    fn update_health_checks(&mut self, changes: &[FrontendChange]) -> bool {
        let mut has_changed = false;
        for change in changes {
            has_changed |= match &change.new {
                Some(new) if new.kind == FrontendKind::HealthCheck => {
                    self.health_checks.insert(change.address)
                }
                _ => self.health_checks.remove(&change.address),
            };
        }
        has_changed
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
        let health_checks = frontends
            .iter()
            .filter(|frontend| frontend.kind == FrontendKind::HealthCheck);
        self.health_checks = health_checks.map(|frontend| frontend.address).collect();
        for family in self.packet_rules.keys() {
            self.ensure_host_rules(*family, network);
        }
        if let Some(sockets) = &mut self.sockets {
            sockets.full_sync(network, frontends)?;
        }
        self.sockets.take_if(|sockets| !sockets.ensure_attached());
        if let Some(takeover) = self.pending_takeover.take() {
            let has_rules = |family| self.packet_rules.contains_key(&family);
            takeover.finish(
                &self.netlink,
                frontends,
                self.sockets.is_some(),
                has_rules,
                |family| self.ensure_standby(family, true),
            );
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
            let are_host_rules_stale =
                self.update_health_checks(changes) || !self.packet_rules.contains_key(&family);
            if let Some(rules) = self.packet_rules.get_mut(&family) {
                rules.partial_sync(network, changes)?;
            } else {
                let frontends: Vec<_> = changes
                    .iter()
                    .filter_map(|change| change.new.clone())
                    .collect();
                self.full_sync_family(family, network, &frontends)?;
            }
            if are_host_rules_stale {
                self.ensure_host_rules(family, network);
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
        self.sockets.take_if(|sockets| !sockets.ensure_attached());
        for family in self.packet_rules.keys() {
            self.ensure_host_rules(*family, network);
            self.ensure_standby(*family, false);
        }
        let mut intact = true;
        for rules in self.packet_rules.values_mut() {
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
        ProxyMode::Nftables | ProxyMode::Ipvs => {}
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
