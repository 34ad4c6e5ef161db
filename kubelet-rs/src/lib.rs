//! A Kubernetes node agent that replaces the kubelet. `ARCHITECTURE.md` says how its parts fit.

mod admission;
mod commands;
mod config;
mod daemon;
mod file_watch;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod grpc;
mod identity;
mod metrics;
mod node;
mod pod;
mod probes;
mod quantity;
mod rate;
mod resources;
mod runtime;
mod server;
mod sources;
mod stats;
mod volumes;
mod whole_file;

pub use commands::run;
