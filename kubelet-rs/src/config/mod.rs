//! Flags, a `KubeletConfiguration` and its drop-ins become one validated [`Config`].

mod command;
mod cpu_set;
mod error;
mod load;
mod managers;
mod memory;
mod model;
mod node_allocatable;
mod sources;
mod sysctls;
mod table;
#[cfg(test)]
mod tests;
mod validate;
pub(crate) mod version_skew;

pub(crate) use command::command;
pub(crate) use cpu_set::CpuSet;
pub(crate) use load::{emulated_release, load, load_with_refusals};
pub(crate) use managers::{
    CpuManagerOptions, CpuManagerPolicy, InvalidValue as InvalidManagerValue, MemoryManagerPolicy,
    ReservedMemory, TopologyOptions, TopologyPolicy, TopologyScope,
};
pub(crate) use memory::MemoryReservationPolicy;
pub(crate) use model::{
    AuthorizationMode, CgroupDriver, Config, ImageVerificationPolicy,
    ShutdownGracePeriodByPodPriority, SwapBehavior, TlsVersion,
};
pub(crate) use node_allocatable::{NodeAllocatableEnforcement, ReservedCgroup};
pub(crate) use sysctls::SysctlNamespace;
