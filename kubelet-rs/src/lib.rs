//! A Kubernetes node agent that replaces the kubelet. `ARCHITECTURE.md` says how its parts fit.

mod admission;
mod config;
mod daemon;
mod file_watch;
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

pub use daemon::run;
