//! `/stats/summary` and the Prometheus endpoints.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use component::metrics::{gather, respond};

use super::Node;
use super::request::Parameters;
use crate::stats::Reader;
use crate::stats::summary::Summary;

const PROBES: &str = "prober_";
const HEALTH_CHECKS: &str = "kubernetes_healthcheck";

type Shared = State<Arc<Node>>;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route("/stats/summary", get(summary).post(summary))
        .route("/stats/summary/", get(summary).post(summary))
        .route("/metrics", get(metrics))
        .route(
            "/metrics/cadvisor",
            get(async |node: Shared| respond(&node.stats.cadvisor_metrics().await)),
        )
        .route(
            "/metrics/resource",
            get(async |node: Shared| respond(&node.stats.resource_metrics().await)),
        )
        .route("/metrics/probes", get(async || only(PROBES)))
        .route("/metrics/slis", get(async || only(HEALTH_CHECKS)))
}

async fn summary(node: Shared, parameters: Parameters) -> Json<Summary> {
    let (brief, reader) = (parameters.is_on("only_cpu_and_memory"), Reader::Monitoring);
    Json(if brief {
        node.stats.brief_summary(reader).await
    } else {
        node.stats.summary(reader).await
    })
}

async fn metrics(node: Shared) -> Response {
    let mut families = gather();
    families.retain(|family| {
        ![PROBES, HEALTH_CHECKS]
            .iter()
            .any(|prefix| family.name().starts_with(prefix))
    });
    families.extend(node.stats.node_metrics().await);
    respond(&families)
}

fn only(prefix: &str) -> Response {
    let mut families = gather();
    families.retain(|family| {
        family.name().starts_with(prefix) || family.name() == "process_start_time_seconds"
    });
    respond(&families)
}
