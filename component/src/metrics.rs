//! The process's Prometheus metrics, which live in the `prometheus` crate's default registry.

use std::sync::LazyLock;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntGauge, IntGaugeVec, Opts, TextEncoder};

use crate::features::{Features, Gate, Stage};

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

pub fn histogram_by(name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
    let options = HistogramOpts::new(name, help).buckets(buckets.to_vec());
    register(HistogramVec::new(options, labels))
}

pub fn gauge_by(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), labels))
}

/// A daemon calls this once, at its start, with the gates that have an effect on it.
pub fn register_build_info(features: Features, gates: &[Gate]) {
    let release = features.release;
    let help = "Whether each feature gate is on.";
    let enabled = gauge_by("kubernetes_feature_enabled", help, &["name", "stage"]);
    for &gate in gates {
        let stage = match gate.stage(release) {
            Stage::Absent | Stage::Alpha => "ALPHA",
            Stage::BetaOff | Stage::Beta => "BETA",
            Stage::Stable | Stage::Locked => "",
        };
        let gauge = enabled.with_label_values(&[gate.name(), stage]);
        gauge.set(features.enabled(gate).into());
    }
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
    let mut families = prometheus::gather();
    // Agents know the count of threads only under Go's name.
    let threads = families.iter().find(|one| one.name() == "process_threads");
    if let Some(mut threads) = threads.cloned() {
        threads.set_name("go_threads".to_owned());
        families.push(threads);
    }
    families
}

/// A response in the Prometheus text format.
pub fn respond(families: &[MetricFamily]) -> Response {
    match TextEncoder::new().encode_to_string(families) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
