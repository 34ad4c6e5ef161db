//! `/healthz`.

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;

use super::listener::{self, Error};
use crate::config::Config;

pub(crate) fn spawn_healthz(config: &Config) -> Result<(), Error> {
    if config.healthz_port != 0 {
        let address = SocketAddr::new(config.healthz_bind_address, config.healthz_port);
        listener::serve(address, None, Router::new().route("/healthz", get("ok")))?;
    }
    Ok(())
}
