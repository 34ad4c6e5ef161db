//! `/stats/summary` and the Prometheus endpoints.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use component::metrics::{gather, respond};

use super::request::QueryParams;
use super::state::Node;
use crate::stats::Reader;
use crate::stats::summary::Summary;

const PROBE_METRICS_PREFIX: &str = "prober_";
const SLI_METRICS_PREFIX: &str = "kubernetes_healthcheck";

type SharedState = State<Arc<Node>>;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route("/stats/summary", get(summary).post(summary))
        .route("/stats/summary/", get(summary).post(summary))
        .route("/metrics", get(metrics))
        .route(
            "/metrics/cadvisor",
            get(async |node: SharedState| respond(&node.stats.cadvisor_metrics().await)),
        )
        .route(
            "/metrics/resource",
            get(async |node: SharedState| respond(&node.stats.resource_metrics().await)),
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

async fn summary(node: SharedState, query: QueryParams) -> Json<Summary> {
    let reader = Reader::Monitoring;
    Json(if query.is_true("only_cpu_and_memory") {
        node.stats.brief_summary(reader).await
    } else {
        node.stats.summary(reader).await
    })
}

async fn metrics(node: SharedState) -> Response {
    let mut families = gather();
    families.retain(|family| {
        ![PROBE_METRICS_PREFIX, SLI_METRICS_PREFIX]
            .iter()
            .any(|prefix| family.name().starts_with(prefix))
    });
    families.extend(node.stats.node_metrics().await);
    respond(&families)
}

fn metrics_with_prefix(prefix: &str) -> Response {
    let mut families = gather();
    families.retain(|family| {
        family.name().starts_with(prefix) || family.name() == "process_start_time_seconds"
    });
    respond(&families)
}
