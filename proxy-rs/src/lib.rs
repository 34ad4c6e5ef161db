//! A Kubernetes Service proxy that replaces kube-proxy.
//!
//! `watches` converts API objects to the `model`. The `reconciler` derives the `frontends` of the Services that
//! changed, and passes the changes to the `dataplane`, to `conntrack` and to the `health` servers.

mod commands;
mod config;
mod conntrack;
mod daemon;
mod dataplane;
mod events;
mod frontends;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod health;
mod metrics;
mod model;
mod netlink;
mod network;
mod offline;
mod reconciler;
mod sysctls;
mod watches;
mod writer_lock;

pub use commands::run;
