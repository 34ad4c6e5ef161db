//! The handlers behind `healthzBindAddress` and `metricsBindAddress`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Json, Router};
use jiff::Timestamp;
use prometheus::IntCounterVec;
use serde_json::json;

use super::proxy_health::ProxyHealth;
use crate::config::Config;
use crate::metrics::METRICS;
use crate::model::IpFamily;

/// kube-proxy sends this with every response.
pub(super) const NO_SNIFF: (&str, &str) = ("X-Content-Type-Options", "nosniff");

#[derive(Clone)]
struct HealthState {
    health: Arc<ProxyHealth>,
    families: Arc<[IpFamily]>,
}

/// Every method is answered, since some load balancers check with `OPTIONS`.
pub(crate) fn health_routes(health: Arc<ProxyHealth>, families: Vec<IpFamily>) -> Router {
    let families = families.into();
    Router::new()
        .route("/healthz", any(healthz))
        .route("/livez", any(livez))
        .route("/readyz", any(readyz))
        .with_state(HealthState { health, families })
}

pub(crate) fn metrics_routes(config: &Config) -> Router {
    let mode = config.mode;
    let paths = ["/healthz", "/metrics", "/proxyMode"];
    component::zpages::routes("kube-proxy", config.features, &config.flagz, &paths)
        .route("/metrics", any(component::metrics::handler))
        .route(
            "/proxyMode",
            any(move || async move { ([NO_SNIFF], mode.name()) }),
        )
        .route("/healthz", any(async || ([NO_SNIFF], "ok")))
}

/// Unlike `/livez`, this also fails while the Node is being deleted, so that load balancers drain it.
async fn healthz(State(state): State<HealthState>) -> Response {
    let node_eligible = Some(state.health.is_node_eligible());
    respond(&state, node_eligible, &METRICS.healthz_responses)
}

async fn livez(State(state): State<HealthState>) -> Response {
    respond(&state, None, &METRICS.livez_responses)
}

async fn readyz(State(HealthState { health, .. }): State<HealthState>) -> StatusCode {
    status_code(health.last_sync().is_some() && health.is_healthy())
}

fn respond(
    state: &HealthState,
    node_eligible: Option<bool>,
    responses: &IntCounterVec,
) -> Response {
    let healthy = state.health.is_healthy();
    let code = status_code(healthy && node_eligible != Some(false));
    responses.with_label_values(&[code.as_str()]).inc();
    let now = Timestamp::now();
    let last_sync = state.health.last_sync().unwrap_or(now);
    let mut body = json!({
        // As in kube-proxy, rules that have nothing waiting count as just updated.
        "lastUpdated": if code.is_success() { now } else { last_sync },
        "currentTime": now,
        "healthy": healthy,
    });
    for family in state.families.iter() {
        body["status"][family.to_string()] = json!({"lastUpdated": last_sync, "healthy": healthy});
    }
    if let Some(node_eligible) = node_eligible {
        body["nodeEligible"] = node_eligible.into();
    }
    (code, [NO_SNIFF], Json(body)).into_response()
}

pub(super) fn status_code(healthy: bool) -> StatusCode {
    if healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
