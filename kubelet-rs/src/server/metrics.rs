//! `/stats/summary` and the Prometheus endpoints.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use component::metrics::{gather, respond};

use super::request::QueryParams;
use super::state::ServerState;
use crate::stats::StatsConsumer;
use crate::stats::summary::Summary;

const PROBE_METRICS_PREFIX: &str = "prober_";
const SLI_METRICS_PREFIX: &str = "kubernetes_healthcheck";

type SharedState = State<Arc<ServerState>>;

pub(super) fn routes() -> Router<Arc<ServerState>> {
    Router::new()
        .route("/stats/summary", get(summary).post(summary))
        .route("/stats/summary/", get(summary).post(summary))
        .route("/metrics", get(metrics))
        .route(
            "/metrics/cadvisor",
            get(async |state: SharedState| respond(&state.stats.cadvisor_metrics().await)),
        )
        .route(
            "/metrics/resource",
            get(async |state: SharedState| respond(&state.stats.resource_metrics().await)),
        )
        .route(
            "/metrics/probes",
            get(async || metrics_with_prefix(PROBE_METRICS_PREFIX)),
        )
        .route(
            "/metrics/slis",
            get(async || metrics_with_prefix(SLI_METRICS_PREFIX)),
        )
}

async fn summary(state: SharedState, query: QueryParams) -> Json<Summary> {
    let reader = StatsConsumer::Monitoring;
    Json(if query.is_true("only_cpu_and_memory") {
        state.stats.cpu_and_memory_summary(reader).await
    } else {
        state.stats.summary(reader).await
    })
}

async fn metrics(state: SharedState) -> Response {
    let mut families = gather();
    families.retain(|family| {
        ![PROBE_METRICS_PREFIX, SLI_METRICS_PREFIX]
            .iter()
            .any(|prefix| family.name().starts_with(prefix))
    });
    families.extend(state.stats.kubelet_metrics().await);
    respond(&families)
}

fn metrics_with_prefix(prefix: &str) -> Response {
    let mut families = gather();
    families.retain(|family| {
        family.name().starts_with(prefix) || family.name() == "process_start_time_seconds"
    });
    respond(&families)
}
