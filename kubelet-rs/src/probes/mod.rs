//! Startup, liveness and readiness probes of one container instance.

mod handlers;
pub(crate) mod http;
mod http_client;
pub(crate) mod metrics;
mod prober;
mod results;
mod schedule;
mod target;
mod tls;

pub(crate) use self::prober::Prober;
pub(crate) use self::results::{ProbeStatus, ProbeType, ProbeUpdate};
pub(crate) use self::target::ProbeTarget;
