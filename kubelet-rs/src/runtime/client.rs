//! The connection to the runtime, and the deadline, metrics and error that every call gets.

use std::path::Path;
use std::sync::Arc;
use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::register;
use prometheus::{HistogramVec, IntCounterVec, histogram_opts, opts};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::cri::image_service_client::ImageServiceClient;
use super::cri::runtime_service_client::RuntimeServiceClient;
use crate::grpc::unix_channel;

/// containerd's own bound on a reply.
const LARGEST_MESSAGE: usize = 16 << 20;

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
    containers: Channel,
    images: Channel,
    timeout: Duration,
    changes_under_way: TaskTracker,
    /// Told when the event stream breaks, which is the only sign of a quick restart.
    pub(crate) disconnections: Arc<Notify>,
}

impl Runtime {
    /// The endpoints are paths, with or without `unix://`. An empty image endpoint means the runtime's.
    pub(crate) fn new(endpoint: &str, image_endpoint: &str, timeout: Duration) -> Self {
        let open = |endpoint: &str| {
            unix_channel(Path::new(
                endpoint.strip_prefix("unix://").unwrap_or(endpoint),
            ))
        };
        let containers = open(endpoint);
        let images = if image_endpoint.is_empty() {
            containers.clone()
        } else {
            open(image_endpoint)
        };
        Self {
            containers,
            images,
            timeout,
            changes_under_way: TaskTracker::new(),
            disconnections: Arc::default(),
        }
    }

    pub(crate) fn containers(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.containers.clone())
            .max_decoding_message_size(LARGEST_MESSAGE)
    }

    pub(crate) fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.images.clone()).max_decoding_message_size(LARGEST_MESSAGE)
    }

    pub(super) fn container_channel(&self) -> &Channel {
        &self.containers
    }

    pub(super) fn image_channel(&self) -> &Channel {
        &self.images
    }

    /// Runs one call, as in `runtime.call("version", runtime.containers().version(request))`.
    /// `operation` is upstream's label for it in metrics.
    pub(crate) async fn call<T>(
        &self,
        operation: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Error> {
        self.call_within(self.timeout, operation, call).await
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

    /// For a call that is expected to take `expected`, such as a stop with a grace period.
    pub(crate) async fn call_lasting<T>(
        &self,
        expected: Duration,
        operation: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Error> {
        self.call_within(self.timeout.saturating_add(expected), operation, call)
            .await
    }

    async fn call_within<T>(
        &self,
        limit: Duration,
        operation: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Error> {
        CALLS.with_label_values(&[operation]).inc();
        let _timer = DURATIONS.with_label_values(&[operation]).start_timer();
        let late = |_| Err(Status::deadline_exceeded("context deadline exceeded"));
        let reply = tokio::time::timeout(limit, Box::pin(call))
            .await
            .unwrap_or_else(late);
        reply.map(Response::into_inner).map_err(|status| {
            FAILURES.with_label_values(&[operation]).inc();
            status.into()
        })
    }
}

/// A request to containerd's own API, about what it holds for CRI.
pub(super) fn to_containerd<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request
        .metadata_mut()
        .insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}
