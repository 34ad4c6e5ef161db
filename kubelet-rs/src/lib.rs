//! A Kubernetes node agent that replaces the kubelet. `ARCHITECTURE.md` says how its parts fit.

mod admission;
mod allocation;
mod clock;
mod commands;
mod config;
mod daemon;
mod devices;
mod dra;
mod events;
mod explain;
mod file_watch;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod hash;
mod identity;
mod ids;
mod last_error;
mod machine;
mod metrics;
mod node;
mod panic_recovery;
mod plugins;
mod pod;
mod pod_store;
mod probes;
mod quantity;
mod rate_limiter;
mod resources;
mod retry;
mod runtime;
mod server;
#[cfg(test)]
mod simulation;
mod slow_warning;
mod sources;
mod spec;
mod stats;
mod traces;
mod volumes;

pub use commands::run;
