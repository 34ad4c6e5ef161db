//! Hands the node from one proxy to the next: kube-proxy, or proxy-rs in any mode.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::Causes;
use ipnet::IpNet;

use super::in_flight::wait_for_in_flight_packets;
use super::{Error, iptables, ipvs, nftables};
use crate::config::{Config, ProxyMode};
use crate::frontends::Frontend;
use crate::model::IpFamily;
use crate::network::supported_ip_families;

/// Removes the rules of the proxy that ran before.
pub(super) struct Takeover {
    mode: ProxyMode,
    bpffs: PathBuf,
    ipvs_exclude_cidrs: Vec<IpNet>,
}

impl Takeover {
    pub fn new(config: &Config) -> Self {
        Self {
            mode: config.mode,
            bpffs: config.ebpf.bpffs.clone(),
            ipvs_exclude_cidrs: config.ipvs_exclude_cidrs.clone(),
        }
    }

    /// Call this once our own rules are in place. They take precedence, so a failure to remove old rules is only
    /// logged.
    pub fn finish(
        self,
        netlink: &nftables::Connection,
        frontends: &[Arc<Frontend>],
        has_programs: bool,
        has_rules: impl Fn(IpFamily) -> bool,
        ensure_standby: impl Fn(IpFamily),
    ) {
        let log_failure = |result: Result<(), Error>| {
            if let Err(error) = result {
                tracing::warn!(error = %Causes(&error), "cannot remove the rules of the proxy that ran before");
            }
        };
        // A packet that entered netfilter before our rules were committed still needs the old ones.
        wait_for_in_flight_packets();
        if !has_programs {
            log_failure(ebpf::unpin_all(&self.bpffs).map_err(Error::from));
        }
        for family in supported_ip_families() {
            let uses_iptables = self.mode == ProxyMode::Iptables;
            if uses_iptables || !has_rules(family) {
                log_failure(nftables::remove_table(netlink, family));
            }
            let has_markers = self.mode.has_kube_proxy_table() && has_rules(family);
            log_failure(nftables::remove_kube_proxy_table(
                netlink,
                family,
                has_markers,
            ));
            let keep_own_chains = uses_iptables && has_rules(family);
            log_failure(iptables::remove_previous_proxy_chains(
                family,
                keep_own_chains,
            ));
            if has_rules(family) {
                ensure_standby(family);
            }
        }
        log_failure(ipvs::remove_leftovers(frontends, &self.ipvs_exclude_cidrs));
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
