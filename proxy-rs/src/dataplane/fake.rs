//! A kernel in memory, under the real data planes. It panics at what a real one would refuse.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Kernel, iptables, nftables, sockets};
use crate::config::{Config, Mode};

/// What the kernel holds, by the title of each chain, set and map.
pub(crate) type Listing = BTreeMap<String, Section>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Section {
    pub lines: Vec<String>,
    /// Whether it is the same whatever the Services.
    pub is_skeleton: bool,
}

#[derive(Default)]
pub(crate) struct FakeKernel {
    nftables: nftables::fake::Netfilter,
    iptables: iptables::fake::FakeInstallation,
    maps: Option<sockets::fake::Maps>,
}

impl FakeKernel {
    /// As at a start of the proxy: the rules are those that were left, and the eBPF maps are new.
    pub fn open(&mut self, config: &Config) -> Kernel {
        self.maps = (config.mode == Mode::Ebpf).then(|| sockets::fake::Maps::new(&config.ebpf));
        Kernel {
            mode: config.mode,
            netlink: Arc::new(nftables::Connection::over(self.nftables.clone())),
            iptables: Box::new(self.iptables.clone()),
            rules: BTreeMap::new(),
            sockets: self.maps.as_ref().map(|maps| maps.open(&config.ebpf)),
            takeover: None,
        }
    }

    pub fn list(&self) -> Listing {
        let mut listing = self.nftables.list();
        listing.extend(self.iptables.list());
        listing.extend(self.maps.iter().flat_map(sockets::fake::Maps::list));
        listing
    }
}
