//! The process's Prometheus metrics, which live in the `prometheus` crate's default registry.

use std::sync::LazyLock;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntGauge, Opts, TextEncoder};

use crate::features::Release;

static ALIVE_TASKS: LazyLock<IntGauge> = LazyLock::new(|| {
    register(IntGauge::new(
        "go_goroutines",
        "Asynchronous tasks, under the name that dashboards know.",
    ))
});

/// Registers a new metric.
///
/// # Panics
/// If its name is malformed or taken, which is a mistake in the source.
pub fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a metric's name and labels are well formed");
    prometheus::register(Box::new(metric.clone())).expect("a metric's name is registered once");
    metric
}

pub fn counter(name: &str, help: &str) -> prometheus::IntCounter {
    register(prometheus::IntCounter::new(name, help))
}

pub fn counter_by(name: &str, help: &str, labels: &[&str]) -> prometheus::IntCounterVec {
    register(prometheus::IntCounterVec::new(
        Opts::new(name, help),
        labels,
    ))
}

/// A daemon calls this once, at its start.
pub fn register_build_info(release: Release) {
    let options = Opts::new(
        "kubernetes_build_info",
        "The version of Kubernetes that this daemon stands in for.",
    )
    .const_label("major", "1")
    .const_label("minor", release.minor().to_string())
    .const_label("git_version", release.version());
    register(IntGauge::with_opts(options)).set(1);
}

/// The handler of `/metrics`.
pub async fn handler() -> Response {
    respond(&gather())
}

pub fn gather() -> Vec<MetricFamily> {
    ALIVE_TASKS.set(
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks() as i64,
    );
    prometheus::gather()
}

/// A response in the Prometheus text format.
pub fn respond(families: &[MetricFamily]) -> Response {
    match TextEncoder::new().encode_to_string(families) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
