//! What kubelet-rs and proxy-rs both need: the conventions of a Kubernetes component.

pub mod backoff;
pub mod connection;
pub mod console;
pub mod document;
pub mod duration;
pub mod flags;
mod lanes;
pub mod logging;
pub mod memory;
pub mod metrics;
pub mod report;
mod request_metrics;
pub mod service;
pub mod socket;
mod transport;
pub mod watch;

pub use backoff::Backoff;
pub use connection::Connection;
pub use duration::GoDuration;
pub use logging::Causes;

/// The Kubernetes release that the daemons stand in for, with our own version as build metadata.
pub const VERSION: &str = concat!("v1.34.3+rs.", env!("CARGO_PKG_VERSION"));
