//! The Node object: registration, status and lease. Also what the node owes its add-ons, and its pods at a shutdown.

mod facts;
pub(crate) mod iptables;
mod lease;
mod registration;
mod reporter;
mod shutdown;
mod status;

pub(crate) use facts::{
    Facts, FactsWatcher, RuntimeFacts, ask_runtime, cgroup_driver, first_facts,
};
pub(crate) use lease::keep_lease;
pub(crate) use registration::{initial_object, watch_object};
pub(crate) use reporter::Reporter;
pub(crate) use shutdown::Shutdown;
