//! The handlers behind `healthzBindAddress` and `metricsBindAddress`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use jiff::Timestamp;
use prometheus::IntCounterVec;
use serde_json::{Value, json};

use super::proxy_health::ProxyHealth;
use crate::config::ProxyMode;
use crate::metrics::METRICS;

pub(crate) fn health_routes(health: Arc<ProxyHealth>) -> Router {
    Router::new()
        .route("/healthz", get(healthz))
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .with_state(health)
}

pub(crate) fn metrics_routes(mode: ProxyMode) -> Router {
    Router::new()
        .route("/metrics", get(component::metrics::handler))
        .route("/proxyMode", get(move || async move { mode.name() }))
        .route("/healthz", get(async || "ok"))
}

/// Unlike `/livez`, this also fails while the Node is being deleted, so that load balancers drain it.
async fn healthz(State(health): State<Arc<ProxyHealth>>) -> (StatusCode, Json<Value>) {
    let node_eligible = Some(health.is_node_eligible());
    respond(&health, node_eligible, &METRICS.healthz_responses)
}

async fn livez(State(health): State<Arc<ProxyHealth>>) -> (StatusCode, Json<Value>) {
    respond(&health, None, &METRICS.livez_responses)
}

async fn readyz(State(health): State<Arc<ProxyHealth>>) -> StatusCode {
    status_code(health.last_sync().is_some() && health.is_healthy())
}

fn respond(
    health: &ProxyHealth,
    node_eligible: Option<bool>,
    responses: &IntCounterVec,
) -> (StatusCode, Json<Value>) {
    let healthy = health.is_healthy();
    let code = status_code(healthy && node_eligible != Some(false));
    responses.with_label_values(&[code.as_str()]).inc();
    let now = Timestamp::now();
    let mut body = json!({
        "lastUpdated": health.last_sync().unwrap_or(now),
        "currentTime": now,
        "healthy": healthy,
    });
    if let Some(node_eligible) = node_eligible {
        body["nodeEligible"] = node_eligible.into();
    }
    (code, Json(body))
}

pub(super) fn status_code(healthy: bool) -> StatusCode {
    if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
