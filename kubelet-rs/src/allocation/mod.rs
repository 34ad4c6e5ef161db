//! The CPU, memory and topology managers: one allocation of CPUs, memory and devices for each pod.
//!
//! `place` is the pure function that chooses. `allocator` keeps its results and their checkpoints.

mod allocator;
mod checkpoint;
mod cpu_choice;
mod cpusets;
mod device_pool;
mod hints;
mod memory;
mod metrics;
mod numa_set;
mod place;
mod policy;
mod recovery;
mod refusal;
mod request;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod topology;

pub(crate) use self::allocator::Allocator;
pub(crate) use self::checkpoint::WriteError;
pub(crate) use self::cpusets::sync_cpusets;
pub(crate) use self::device_pool::{DevicePools, DeviceReservation, PoolDevice};
pub(crate) use self::numa_set::NumaSet;
pub(crate) use self::policy::Policy;
pub(crate) use self::refusal::Refusal;
pub(crate) use self::state::MemoryBlock;
pub(crate) use self::topology::cpu_list;
