//! The data planes, which write frontends into the kernel. All of their methods block.

mod counted;
mod difference;
mod error;
#[cfg(test)]
pub(crate) mod fake;
mod iptables;
mod kernel;
mod nftables;
mod sockets;
mod takeover;

use std::sync::Arc;

pub(crate) use difference::{Difference, DifferenceKind};
pub(crate) use error::Error;
pub(crate) use kernel::{Kernel, probe};
use rustix::thread::{MembarrierCommand, membarrier};
use sha2::{Digest, Sha256};
pub(crate) use takeover::clean_up;

use crate::frontends::{Change, Frontend};
use crate::network::Network;

/// How much of a hash goes into a name. iptables limits a chain's name to 28 characters, including our prefix.
const DIGEST_BYTES: usize = 8;

/// Programs frontends into the kernel. After an error the kernel's state is unknown until `replace` succeeds.
pub(crate) trait DataPlane {
    /// A full sync: replaces whatever is in the kernel with these frontends, without interrupting traffic.
    fn replace(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error>;
    /// A partial sync: writes only these changes.
    fn update(&mut self, network: &Network, changes: &[Change]) -> Result<(), Error>;
    /// A dry run: checks that the kernel accepts these frontends, without affecting traffic.
    fn rehearse(&mut self, network: &Network, frontends: &[Arc<Frontend>]) -> Result<(), Error>;
    /// A cheap check that the rules that were written are still there.
    fn is_intact(&mut self, network: &Network) -> Result<bool, Error>;
    /// Reads all rules back and compares them with the frontends. This is slower than `is_intact`, and more thorough.
    fn differences(
        &self,
        network: &Network,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error>;
}

/// Waits until the packets that are now in netfilter have left it. They still follow the rules that were there when
/// they entered.
fn let_packets_pass() {
    // This waits for one RCU grace period. It fails on a kernel with `nohz_full`, which puts only those few packets at
    // risk.
    membarrier(MembarrierCommand::Global).ok();
}

/// A short, stable hash of `text` in hexadecimal, for the name of a chain or a set.
fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..DIGEST_BYTES])
}
