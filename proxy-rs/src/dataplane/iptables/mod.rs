//! The iptables data plane. Each frontend has a chain, and `iptables-restore --noflush` writes those that changed.

mod binaries;
mod cleanup;
mod entry;
mod exec;
#[cfg(test)]
pub(super) mod fake;
mod host_rules;
mod jump_placement;
mod load_balancing;
mod marker;
mod names;
mod rules;
mod ruleset;
mod save_restore;
mod verify;

use std::sync::Arc;

use binaries::{Iptables, Tables};
pub(super) use cleanup::{remove_own_chains, remove_previous_proxy_chains};
pub(super) use entry::is_entry_chain;
pub(super) use host_rules::HostRules;
pub(super) use names::is_built_in;
pub(super) use ruleset::Ruleset;

use super::Error;
use super::standby::IptablesMarker;
use crate::model::IpFamily;

/// The host's iptables, as a trait so that tests can replace it.
pub(super) trait Host: Send {
    fn tables(&self, family: IpFamily) -> Arc<dyn Tables>;
    fn ensure_host_rules(&self, family: IpFamily, rules: &HostRules);
    fn marker(&self, family: IpFamily) -> Box<dyn IptablesMarker>;
}

/// Runs the iptables programs in `PATH`.
pub(super) struct RealHost;

impl Host for RealHost {
    fn tables(&self, family: IpFamily) -> Arc<dyn Tables> {
        Arc::new(Iptables::detect(family))
    }

    fn ensure_host_rules(&self, family: IpFamily, rules: &HostRules) {
        rules.ensure(family);
    }

    fn marker(&self, family: IpFamily) -> Box<dyn IptablesMarker> {
        Box::new(marker::ChainMarker::new(family))
    }
}

/// Checks that iptables can be run.
pub(super) fn probe() -> Result<(), Error> {
    Iptables::detect(IpFamily::V4).save()?;
    Ok(())
}
