//! What the proxy says over HTTP about itself and its Services.

mod node_ports;
mod progress;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use jiff::Timestamp;
pub(crate) use node_ports::NodePorts;
pub(crate) use progress::Progress;
use prometheus::IntCounterVec;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};

use crate::config::Mode;
use crate::metrics::METRICS;
use crate::model::Family;

const BIND_RETRY: Duration = Duration::from_millis(250);

pub(crate) fn health_routes(progress: Arc<Progress>) -> Router {
    let healthz = async |State(progress): State<Arc<Progress>>| {
        answer(
            &progress,
            Some(progress.node_is_eligible()),
            &METRICS.healthz_answers,
        )
    };
    let livez = async |State(progress): State<Arc<Progress>>| {
        answer(&progress, None, &METRICS.livez_answers)
    };
    let readyz = async |State(progress): State<Arc<Progress>>| {
        status(progress.last_sync().is_some() && progress.is_live())
    };
    Router::new()
        .route("/healthz", get(healthz))
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .with_state(progress)
}

pub(crate) fn metrics_routes(mode: Mode) -> Router {
    Router::new()
        .route("/metrics", get(component::metrics::handler))
        .route("/proxyMode", get(move || async move { mode.name() }))
        .route("/healthz", get(async || "ok"))
}

fn answer(
    progress: &Progress,
    eligible: Option<bool>,
    answers: &IntCounterVec,
) -> (StatusCode, Json<Value>) {
    let healthy = progress.is_live();
    let code = status(healthy && eligible != Some(false));
    answers.with_label_values(&[code.as_str()]).inc();
    let now = Timestamp::now();
    let mut body = json!({"lastUpdated": progress.last_sync().unwrap_or(now), "currentTime": now, "healthy": healthy});
    if let Some(eligible) = eligible {
        body["nodeEligible"] = eligible.into();
    }
    (code, Json(body))
}

fn status(healthy: bool) -> StatusCode {
    if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

/// Serves for ever. As in Go, an unspecified address stands for both families.
pub(crate) async fn serve(
    mut address: SocketAddr,
    routes: Router,
    must_bind: bool,
) -> io::Result<()> {
    if address.ip().is_unspecified() && crate::network::families().contains(&Family::V6) {
        address.set_ip(Family::V6.unspecified());
    }
    let listener = if must_bind {
        listen(address, false)?
    } else {
        listen_when_free(address, false).await
    };
    axum::serve(listener, routes).await
}

/// The proxy that we replace may hold the port a little longer.
async fn listen_when_free(address: SocketAddr, one_family: bool) -> TcpListener {
    let mut reported = false;
    loop {
        match listen(address, one_family) {
            Ok(listener) => return listener,
            Err(error) if !reported => tracing::warn!(%address, %error, "cannot listen; retrying"),
            Err(_) => {}
        }
        reported = true;
        tokio::time::sleep(BIND_RETRY).await;
    }
}

fn listen(address: SocketAddr, one_family: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, one_family)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}
