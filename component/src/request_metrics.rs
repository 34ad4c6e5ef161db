//! Counts and times the requests to the API server, under the names that Go's client gives them.

use std::sync::LazyLock;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};
use tower::Service;

use crate::metrics::register;

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = opts!("rest_client_requests_total", "Requests to the API server.");
    register(IntCounterVec::new(options, &["code", "host", "method"]))
});
static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = vec![
        0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
    ];
    let options = histogram_opts!(
        "rest_client_request_duration_seconds",
        "Time until the API server answers.",
        buckets
    );
    register(HistogramVec::new(options, &["host", "verb"]))
});

pub(crate) struct RequestMetricsLayer {
    /// The API server's host and port, for the `host` label.
    pub(crate) host: String,
}

impl<S> tower::Layer<S> for RequestMetricsLayer {
    type Service = RequestMetrics<S>;

    fn layer(&self, inner: S) -> RequestMetrics<S> {
        RequestMetrics {
            inner,
            host: self.host.clone(),
        }
    }
}

pub(crate) struct RequestMetrics<S> {
    inner: S,
    host: String,
}

impl<S, In, Out> Service<Request<In>> for RequestMetrics<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let host = self.host.clone();
        let method = request.method().clone();
        let timer = DURATIONS
            .with_label_values(&[&host, method.as_str()])
            .start_timer();
        let record = move |response: &Result<S::Response, S::Error>| {
            timer.observe_duration();
            let status = response.as_ref().ok().map(Response::status);
            let code = status.as_ref().map_or("<error>", http::StatusCode::as_str);
            REQUESTS
                .with_label_values(&[code, &host, method.as_str()])
                .inc();
        };
        self.inner.call(request).inspect(record).boxed()
    }
}
