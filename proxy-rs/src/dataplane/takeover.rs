//! Removes the rules of the proxy that ran before: kube-proxy, or proxy-rs in another mode.

use std::path::{Path, PathBuf};

use component::Causes;

use super::in_flight::wait_for_in_flight_packets;
use super::{Error, iptables, nftables};
use crate::config::{Config, ProxyMode};
use crate::model::IpFamily;
use crate::network::supported_ip_families;

pub(super) struct Takeover {
    mode: ProxyMode,
    bpffs: PathBuf,
}

impl Takeover {
    pub fn new(config: &Config) -> Self {
        Self {
            mode: config.mode,
            bpffs: config.ebpf.bpffs.clone(),
        }
    }

    /// Call this once our own rules are in place. They take precedence, so a failure to remove old rules is only
    /// logged.
    pub fn finish(self, netlink: &nftables::Connection, has_rules: impl Fn(IpFamily) -> bool) {
        let log_failure = |result: Result<(), Error>| {
            if let Err(error) = result {
                tracing::warn!(error = %Causes(&error), "cannot remove the rules of the proxy that ran before");
            }
        };
        // A packet that entered netfilter before our rules were committed still needs the old ones.
        wait_for_in_flight_packets();
        if self.mode != ProxyMode::Ebpf {
            log_failure(ebpf::unpin_all(&self.bpffs).map_err(Error::from));
        }
        for family in supported_ip_families() {
            let uses_iptables = self.mode == ProxyMode::Iptables;
            if uses_iptables || !has_rules(family) {
                log_failure(nftables::remove_table(netlink, family));
            }
            log_failure(nftables::remove_kube_proxy_table(
                netlink, family, self.mode,
            ));
            let keep_own_chains = uses_iptables && has_rules(family);
            log_failure(iptables::remove_previous_proxy_chains(
                family,
                keep_own_chains,
            ));
        }
    }
}

/// `--cleanup`: removes the rules and pins of every proxy-rs mode. It tries every step, and returns the first error.
pub(crate) fn clean_up(bpffs: &Path) -> Result<(), Error> {
    let netlink = nftables::Connection::open()?;
    let mut results = vec![ebpf::unpin_all(bpffs).map_err(Error::from)];
    for family in supported_ip_families() {
        results.push(nftables::remove_table(&netlink, family));
        results.push(nftables::remove_placeholder(&netlink, family));
        results.push(iptables::remove_own_chains(family));
    }
    results.into_iter().collect()
}
