//! The CRI client, which adds a timeout and metrics to every call.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::metrics::{counter_by, register};
use prometheus::{HistogramVec, IntCounterVec, histogram_opts};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;
use tonic::Status;

use super::error::Error;
use super::remote::RemoteRuntime;
use super::service::{ContainerEvents, Request, RuntimeService};
use crate::config::Config;
use crate::traces::Span;

static OPERATIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let name = "kubelet_runtime_operations_total";
    counter_by(name, "Runtime calls.", &["operation_type"])
});
static OPERATION_ERRORS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let name = "kubelet_runtime_operations_errors_total";
    counter_by(name, "Runtime calls that failed.", &["operation_type"])
});
static OPERATION_DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    // The same buckets as upstream's.
    const FIRST_BUCKET_SECONDS: f64 = 0.005;
    const BUCKET_FACTOR: f64 = 2.5;
    const BUCKET_COUNT: i32 = 14;
    let buckets = (0..BUCKET_COUNT)
        .map(|step| FIRST_BUCKET_SECONDS * BUCKET_FACTOR.powi(step))
        .collect();
    let options = histogram_opts!(
        "kubelet_runtime_operations_duration_seconds",
        "Time of runtime calls.",
        buckets
    );
    register(HistogramVec::new(options, &["operation_type"]))
});

#[derive(Clone)]
pub(crate) struct Runtime {
    pub(super) service: Arc<dyn RuntimeService>,
    /// `runtimeRequestTimeout`.
    request_timeout: Duration,
    /// The calls that were made through [`Self::uninterrupted`].
    creations_in_flight: TaskTracker,
    /// Notified when the event stream breaks, which is the only sign that the runtime restarted quickly.
    pub(crate) disconnected: Arc<Notify>,
}

impl Runtime {
    pub(crate) fn new(service: Arc<dyn RuntimeService>, request_timeout: Duration) -> Self {
        Self {
            service,
            request_timeout,
            creations_in_flight: TaskTracker::new(),
            disconnected: Arc::default(),
        }
    }

    /// The runtime at the configured sockets. It is connected on first use.
    pub(crate) fn from_config(config: &Config, request_timeout: Duration) -> Self {
        let remote = RemoteRuntime::new(
            &config.container_runtime_endpoint,
            &config.image_service_endpoint,
        );
        Self::new(Arc::new(remote), request_timeout)
    }

    pub(crate) async fn call<R: Request>(&self, request: R) -> Result<R::Response, Error> {
        self.call_with_extra_time(Duration::ZERO, request).await
    }

    /// Allows `extra_time` on top of `runtimeRequestTimeout`, such as the grace period of a stop.
    pub(crate) async fn call_with_extra_time<R: Request>(
        &self,
        extra_time: Duration,
        request: R,
    ) -> Result<R::Response, Error> {
        self.call_with_timeout(self.request_timeout.saturating_add(extra_time), request)
            .await
    }

    /// Uses `timeout` instead of `runtimeRequestTimeout`.
    pub(crate) async fn call_with_timeout<R: Request>(
        &self,
        timeout: Duration,
        request: R,
    ) -> Result<R::Response, Error> {
        OPERATIONS.with_label_values(&[R::OPERATION]).inc();
        let _timer = OPERATION_DURATIONS
            .with_label_values(&[R::OPERATION])
            .start_timer();
        let span = Span::current().child(R::OPERATION);
        let timed_out = |_| Err(Status::deadline_exceeded("context deadline exceeded"));
        let result = tokio::time::timeout(timeout, request.send(&*self.service)).await;
        result.unwrap_or_else(timed_out).map_err(|status| {
            OPERATION_ERRORS.with_label_values(&[R::OPERATION]).inc();
            span.fail(status.message());
            status.into()
        })
    }

    /// This has no timeout, because containerd does not respond until its first event.
    pub(crate) async fn container_events(&self) -> Result<ContainerEvents, Status> {
        self.service.get_container_events().await
    }

    /// Runs calls that create a sandbox or a container, and has [`Self::settle`] wait for them. The runtime fails the
    /// sandbox or container if the kubelet exits in the middle.
    pub(crate) async fn track_creation<T>(&self, calls: impl Future<Output = T>) -> T {
        if self.creations_in_flight.is_closed() {
            std::future::pending::<()>().await;
        }
        self.creations_in_flight.track_future(calls).await
    }

    /// Before the daemon exits: waits for the [`Self::uninterrupted`] calls in flight, and blocks new ones.
    pub(crate) async fn drain_creations(&self) {
        self.creations_in_flight.close();
        self.creations_in_flight.wait().await;
    }
}
