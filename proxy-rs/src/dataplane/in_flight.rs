//! Protects the packets that are in flight while one set of rules replaces another.

use rustix::thread::{MembarrierCommand, membarrier};

/// Waits until the packets that are now in netfilter have left it. They still follow the rules that were there when
/// they entered.
pub(super) fn wait_for_in_flight_packets() {
    // This waits for one RCU grace period. It fails on a kernel with `nohz_full`, which puts only those few packets at
    // risk.
    membarrier(MembarrierCommand::Global).ok();
}
