//! `/healthz`. It answers for the process; the runtime's health is in the Node's conditions.

use std::net::SocketAddr;
use std::sync::LazyLock;

use axum::Router;
use axum::routing::get;
use component::metrics::register;
use prometheus::{IntCounterVec, IntGaugeVec, opts};

use super::request::Parameters;
use super::{Error, listener};
use crate::config::Config;

static HEALTHY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    register(IntGaugeVec::new(
        opts!(
            "kubernetes_healthcheck",
            "The last result of a health check."
        ),
        &["name", "type"],
    ))
});
static CHECKS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = opts!(
        "kubernetes_healthchecks_total",
        "The results of all health checks."
    );
    register(IntCounterVec::new(options, &["name", "status", "type"]))
});

pub(crate) fn spawn_healthz(config: &Config) -> Result<(), Error> {
    if config.healthz_port != 0 {
        listener::serve(
            SocketAddr::new(config.healthz_bind_address, config.healthz_port),
            None,
            routes(),
        )?;
    }
    Ok(())
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route("/healthz", get(ping))
        .route("/healthz/ping", get(ping))
}

async fn ping(parameters: Parameters) -> &'static str {
    HEALTHY.with_label_values(&["ping", "healthz"]).set(1);
    CHECKS
        .with_label_values(&["ping", "success", "healthz"])
        .inc();
    if parameters.is_on("verbose") {
        "[+]ping ok\nhealthz check passed\n"
    } else {
        "ok"
    }
}
