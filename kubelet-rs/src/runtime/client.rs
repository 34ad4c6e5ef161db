//! The deadline, metrics and error that every call to the runtime gets.

use std::sync::Arc;
use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;
use tonic::{Code, Status};

use super::remote::RemoteRuntime;
use super::service::{ContainerEvents, Request, RuntimeService};
use crate::config::Config;

static CALLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register(IntCounterVec::new(
        opts!("kubelet_runtime_operations_total", "Runtime calls."),
        &["operation_type"],
    ))
});
static FAILURES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = opts!(
        "kubelet_runtime_operations_errors_total",
        "Runtime calls that failed."
    );
    register(IntCounterVec::new(options, &["operation_type"]))
});
static DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = (0..14).map(|step| 0.005 * 2.5f64.powi(step)).collect();
    let options = histogram_opts!(
        "kubelet_runtime_operations_duration_seconds",
        "Time of runtime calls.",
        buckets
    );
    register(HistogramVec::new(options, &["operation_type"]))
});

/// Worded as Go's gRPC words it, since alerts and tests match on that.
#[derive(Clone, Debug, thiserror::Error)]
#[error("rpc error: code = {code:?} desc = {message}")]
pub(crate) struct Error {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self {
            code: status.code(),
            message: status.message().to_owned(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Runtime {
    pub(super) service: Arc<dyn RuntimeService>,
    timeout: Duration,
    changes_under_way: TaskTracker,
    /// Told when the event stream breaks, which is the only sign of a quick restart.
    pub(crate) disconnections: Arc<Notify>,
}

impl Runtime {
    pub(crate) fn new(service: Arc<dyn RuntimeService>, timeout: Duration) -> Self {
        Self {
            service,
            timeout,
            changes_under_way: TaskTracker::new(),
            disconnections: Arc::default(),
        }
    }

    /// The runtime at the configured sockets. It is connected on first use.
    pub(crate) fn remote(config: &Config, timeout: Duration) -> Self {
        let remote = RemoteRuntime::new(
            &config.container_runtime_endpoint,
            &config.image_service_endpoint,
        );
        Self::new(Arc::new(remote), timeout)
    }

    pub(crate) async fn call<R: Request>(&self, request: R) -> Result<R::Response, Error> {
        self.call_lasting(Duration::ZERO, request).await
    }

    /// For a call that is expected to take `expected`, such as a stop with a grace period.
    pub(crate) async fn call_lasting<R: Request>(
        &self,
        expected: Duration,
        request: R,
    ) -> Result<R::Response, Error> {
        self.call_within(self.timeout.saturating_add(expected), request)
            .await
    }

    /// For a caller who cannot wait for as long as `runtimeRequestTimeout`.
    pub(crate) async fn call_within<R: Request>(
        &self,
        limit: Duration,
        request: R,
    ) -> Result<R::Response, Error> {
        CALLS.with_label_values(&[R::OPERATION]).inc();
        let _timer = DURATIONS.with_label_values(&[R::OPERATION]).start_timer();
        let late = |_| Err(Status::deadline_exceeded("context deadline exceeded"));
        let reply = tokio::time::timeout(limit, request.send(&*self.service)).await;
        reply.unwrap_or_else(late).map_err(|status| {
            FAILURES.with_label_values(&[R::OPERATION]).inc();
            status.into()
        })
    }

    /// It has no deadline: containerd does not answer until its first event.
    pub(crate) async fn container_events(&self) -> Result<ContainerEvents, Status> {
        self.service.get_container_events().await
    }

    /// For the calls that make a sandbox or a container. The runtime fails such a thing if its caller goes away.
    pub(crate) async fn uninterrupted<T>(&self, calls: impl Future<Output = T>) -> T {
        if self.changes_under_way.is_closed() {
            std::future::pending::<()>().await;
        }
        self.changes_under_way.track_future(calls).await
    }

    /// Before the daemon exits: waits for the [`Self::uninterrupted`] calls under way, and lets no more begin.
    pub(crate) async fn settle(&self) {
        self.changes_under_way.close();
        self.changes_under_way.wait().await;
    }
}
