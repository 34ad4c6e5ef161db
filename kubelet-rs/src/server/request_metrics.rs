//! Upstream's metrics of the requests that the kubelet serves.

use std::sync::LazyLock;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use component::metrics::{counter_by, gauge_by, histogram_by};
use prometheus::{DEFAULT_BUCKETS, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec};

/// A client chooses the method and the path, so anything that is not listed counts as this.
const OTHER: &str = "other";
const METHODS: [&str; 7] = ["DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"];
/// The longer of two that start alike comes first.
const PATHS: &str = "attach checkpoint configz containerLogs exec flagz healthz logs metrics/cadvisor metrics/probes
    metrics/resource metrics/slis metrics pods portForward runningpods run stats statusz";
const LONG_RUNNING_PATHS: [&str; 3] = ["attach", "exec", "portForward"];
const LABELS: [&str; 4] = ["long_running", "method", "path", "server_type"];

static REQUESTS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter_by("kubelet_http_requests_total", "Requests received.", &LABELS));
static IN_FLIGHT: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Requests that have no answer yet.";
    gauge_by("kubelet_http_inflight_requests", help, &LABELS)
});
static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let name = "kubelet_http_requests_duration_seconds";
    histogram_by(
        name,
        "Time until a request's answer begins.",
        &LABELS,
        DEFAULT_BUCKETS,
    )
});
static CERTIFICATE_LIFETIMES: LazyLock<HistogramVec> = LazyLock::new(|| {
    let hours = [
        0.0, 0.5, 1.0, 2.0, 6.0, 12.0, 24.0, 48.0, 96.0, 168.0, 720.0, 2160.0, 4320.0, 8640.0,
    ];
    histogram_by(
        "apiserver_client_certificate_expiration_seconds",
        "The time left of the certificates that requests came with.",
        &[],
        &hours.map(|hours| hours * 3600.0),
    )
});

/// Counts a request as in flight until it is dropped, which a client that hangs up causes too.
struct InFlight(IntGauge);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub(super) async fn record(
    State(server_type): State<&'static str>,
    request: Request,
    next: Next,
) -> Response {
    let method = METHODS.into_iter().find(|name| request.method() == name);
    let path = path_label(request.uri().path());
    let is_long_running = LONG_RUNNING_PATHS.contains(&path).to_string();
    let labels = [&is_long_running, method.unwrap_or(OTHER), path, server_type];
    REQUESTS.with_label_values(&labels).inc();
    let in_flight = InFlight(IN_FLIGHT.with_label_values(&labels));
    in_flight.0.inc();
    let _timer = DURATIONS.with_label_values(&labels).start_timer();
    next.run(request).await
}

pub(super) fn record_client_certificate(seconds_left: i64) {
    let histogram = CERTIFICATE_LIFETIMES.with_label_values::<&str>(&[]);
    histogram.observe(seconds_left as f64);
}

fn path_label(path: &str) -> &'static str {
    let starts_with = |known: &&str| {
        let rest = path.trim_start_matches('/').strip_prefix(known);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    PATHS.split_whitespace().find(starts_with).unwrap_or(OTHER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_a_client_makes_up_is_no_label() {
        let labels = ["/exec/a/b", "/metrics/probes", "/metrics/x", "/podsx"].map(path_label);
        assert_eq!(labels, ["exec", "metrics/probes", "metrics", OTHER]);
    }
}
