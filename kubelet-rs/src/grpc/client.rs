//! Channels to Unix sockets, and calls with a timeout.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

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

/// A channel that never reconnects, with a token that is cancelled when its connection has closed.
pub(crate) async fn connect_once(socket: &Path) -> io::Result<(Channel, CancellationToken)> {
    let closed = CancellationToken::new();
    let guard = closed.clone().drop_guard();
    // The library drops the stream when the connection ends, and the guard with it.
    let hold_guard = move |_: &[u8]| {
        let _held = &guard;
    };
    let stream = InspectReader::new(UnixStream::connect(socket).await?, hold_guard);
    let mut stream = Some(TokioIo::new(stream));
    let connect = move |_| {
        std::future::ready(
            stream
                .take()
                .ok_or(io::Error::from(io::ErrorKind::NotConnected)),
        )
    };
    let channel = Endpoint::from_static("http://localhost")
        .http2_max_header_list_size(MAX_HEADER_LIST_SIZE)
        .connect_with_connector(tower::service_fn(connect))
        .await;
    Ok((channel.map_err(io::Error::other)?, closed))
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

/// As Go spells it, for the label of a metric.
pub(crate) fn code_name(code: Code) -> String {
    match code {
        Code::Ok => "OK".to_owned(),
        Code::Cancelled => "Canceled".to_owned(),
        other => format!("{other:?}"),
    }
}
