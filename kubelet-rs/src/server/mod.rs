//! The node's HTTP endpoints: health, the HTTPS API, and the read-only port.

mod health;
mod listener;

pub(crate) use health::spawn_healthz;
