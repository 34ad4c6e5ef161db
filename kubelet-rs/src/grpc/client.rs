//! Channels to Unix sockets, and calls with a timeout.

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

/// An error message is sent in a header. With the library's default of 16 KiB, a long one is lost along with its code.
const MAX_HEADER_LIST_SIZE: u32 = 1 << 20;

/// A channel that connects on first use, and again whenever its server has restarted.
pub(crate) fn unix_channel(socket: impl Into<PathBuf>) -> Channel {
    let socket = socket.into();
    let connect = move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    };
    Endpoint::from_static("http://localhost")
        .http2_max_header_list_size(MAX_HEADER_LIST_SIZE)
        .connect_with_connector_lazy(tower::service_fn(connect))
}

/// Sends `message` with a unary method of a generated client. The timeout is sent to the server and also enforced here.
pub(crate) async fn with_timeout<In, Out, F>(
    timeout: Duration,
    message: In,
    method: impl FnOnce(Request<In>) -> F,
) -> Result<Out, Status>
where
    F: Future<Output = Result<Response<Out>, Status>>,
{
    let mut request = Request::new(message);
    request.set_timeout(timeout);
    match tokio::time::timeout(timeout, method(request)).await {
        Ok(response) => response.map(Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded("no answer")),
    }
}
