//! A Kubernetes node agent that replaces the kubelet. `ARCHITECTURE.md` says how its parts fit.

mod admission;
mod clock;
mod commands;
mod config;
mod daemon;
mod devices;
mod events;
mod explain;
mod file_watch;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod identity;
mod machine;
mod metrics;
mod node;
mod overdue;
mod plugins;
mod pod;
mod probes;
mod quantity;
mod rate;
mod recovery;
mod registry;
mod resources;
mod retry;
mod runtime;
mod server;
#[cfg(test)]
mod simulation;
mod sources;
mod spec;
mod stats;
mod volumes;
mod whole_file;

pub use commands::run;
