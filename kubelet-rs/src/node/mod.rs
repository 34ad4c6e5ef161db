//! The machine and its Node object: registration, status, lease and events.

pub(crate) mod addresses;
pub(crate) mod events;
mod facts;
pub(crate) mod host;
pub(crate) mod iptables;
mod lease;
mod machine;
mod registration;
mod reporter;
pub(crate) mod selector;
mod shutdown;
mod status;
mod strain;
pub(crate) mod systemd;

pub(crate) use facts::{Facts, RuntimeFacts, ask_runtime, cgroup_driver, watch_facts};
pub(crate) use lease::keep_lease;
pub(crate) use machine::{Machine, reserved, threshold};
pub(crate) use registration::{initial_object, watch_object};
pub(crate) use reporter::Reporter;
pub(crate) use shutdown::Shutdown;
pub(crate) use strain::{Pressure, Strain};
