//! The Node object's registration, status and lease. Also the kubelet's iptables chains and graceful node shutdown.

mod facts;
pub(crate) mod iptables;
mod lease;
mod registration;
mod reporter;
mod runtime_status;
mod shutdown;
mod status;
mod status_patch;

pub(crate) use facts::{Facts, FactsWatcher, first_facts};
pub(crate) use lease::keep_lease;
pub(crate) use registration::{initial_object, watch_object};
pub(crate) use reporter::Reporter;
pub(crate) use runtime_status::{RuntimeFacts, ask_runtime, cgroup_driver};
pub(crate) use shutdown::Shutdown;
