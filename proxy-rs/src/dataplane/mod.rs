//! The data planes, which write frontends into the kernel. All of their methods block.

mod difference;
mod error;
#[cfg(test)]
pub(crate) mod fake;
mod hash;
mod in_flight;
mod iptables;
mod ipvs;
mod kernel;
mod nftables;
mod ref_counts;
mod selection;
mod sockets;
mod standby;
mod takeover;

use std::sync::Arc;

pub(crate) use difference::{Difference, DifferenceKind};
pub(crate) use error::Error;
pub(crate) use kernel::{Kernel, probe};
pub(crate) use takeover::clean_up;

use crate::frontends::{Frontend, FrontendChange};
use crate::network::NetworkConfig;

/// Programs frontends into the kernel. After an error the kernel's state is unknown until `full_sync` succeeds.
pub(crate) trait DataPlane {
    /// Replaces whatever is in the kernel with these frontends, without interrupting traffic.
    fn full_sync(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error>;
    /// Writes only these changes.
    fn partial_sync(
        &mut self,
        network: &NetworkConfig,
        changes: &[FrontendChange],
    ) -> Result<(), Error>;
    /// Checks that the kernel accepts these frontends, without affecting traffic.
    fn dry_run(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error>;
    /// A cheap check that the rules that were written are still there.
    fn is_intact(&mut self, network: &NetworkConfig) -> Result<bool, Error>;
    /// Reads all rules back and compares them with the frontends. This is slower than `is_intact`, and more thorough.
    fn differences(
        &self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error>;
}
