//! Removes what served before: kube-proxy's rules, and those of our other modes.

use std::path::{Path, PathBuf};

use component::Causes;

use super::{Error, iptables, let_packets_pass, nftables};
use crate::config::{Config, Mode};
use crate::model::Family;
use crate::network::families;

pub(super) struct Takeover {
    mode: Mode,
    bpffs: PathBuf,
}

impl Takeover {
    pub fn new(config: &Config) -> Self {
        Self {
            mode: config.mode,
            bpffs: config.ebpf.bpffs.clone(),
        }
    }

    /// Call this once our own rules serve. They come first, so what cannot be removed does little harm.
    pub fn finish(self, netlink: &nftables::Connection, in_use: impl Fn(Family) -> bool) {
        let report = |outcome: Result<(), Error>| {
            if let Err(error) = outcome {
                tracing::warn!(error = %Causes(&error), "cannot remove the rules of the proxy that ran before");
            }
        };
        // A packet that was too early for our rules still needs the old ones.
        let_packets_pass();
        if self.mode != Mode::Ebpf {
            report(ebpf::remove(&self.bpffs).map_err(Error::from));
        }
        for family in families() {
            let uses_iptables = self.mode == Mode::Iptables;
            if uses_iptables || !in_use(family) {
                report(nftables::remove_table(netlink, family));
            }
            report(nftables::retire_upstream(netlink, family, self.mode));
            report(iptables::retire(family, uses_iptables && in_use(family)));
        }
    }
}

/// Removes the rules and pins of every mode of ours, and nothing else.
pub(crate) fn clean_up(bpffs: &Path) -> Result<(), Error> {
    let netlink = nftables::Connection::open()?;
    let mut outcomes = vec![ebpf::remove(bpffs).map_err(Error::from)];
    for family in families() {
        outcomes.push(nftables::remove_table(&netlink, family));
        outcomes.push(nftables::remove_placeholder(&netlink, family));
        outcomes.push(iptables::remove_ours(family));
    }
    outcomes.into_iter().collect()
}
