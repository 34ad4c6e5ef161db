//! gRPC over Unix sockets, for the protocols whose few messages we declare ourselves.

mod authority;
mod server;

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

pub(crate) use self::server::serve;

/// An error's text travels in a header. Past the library's default of 16 KiB, it would be lost with its code.
const LARGEST_HEADERS: u32 = 1 << 20;

/// A channel that connects on first use, and again whenever its server has restarted.
pub(crate) fn unix_channel(socket: impl Into<PathBuf>) -> Channel {
    let socket = socket.into();
    let connect = move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    };
    let endpoint =
        Endpoint::from_static("http://localhost").http2_max_header_list_size(LARGEST_HEADERS);
    endpoint.connect_with_connector_lazy(tower::service_fn(connect))
}

pub(crate) async fn unary<Answer: Message + Default + 'static>(
    channel: &Channel,
    method: String,
    message: impl Message + 'static,
    limit: Duration,
) -> Result<Answer, Status> {
    call(channel, method, Request::new(message), limit).await
}

/// As [`unary`], for a request that has metadata.
pub(crate) async fn call<Answer: Message + Default + 'static>(
    channel: &Channel,
    method: String,
    mut request: Request<impl Message + 'static>,
    limit: Duration,
) -> Result<Answer, Status> {
    request.set_timeout(limit);
    let call = async {
        Ok(ready(channel)
            .await?
            .unary(request, path(method)?, ProstCodec::default())
            .await?
            .into_inner())
    };
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")))
}

/// Calls a method that takes an empty message and answers with a stream.
pub(crate) async fn subscribe<Item: Message + Default + 'static>(
    channel: &Channel,
    method: String,
) -> Result<Streaming<Item>, Status> {
    let mut client = ready(channel).await?;
    Ok(client
        .server_streaming(Request::new(()), path(method)?, ProstCodec::default())
        .await?
        .into_inner())
}

async fn ready(channel: &Channel) -> Result<Grpc<Channel>, Status> {
    let mut client = Grpc::new(channel.clone());
    client
        .ready()
        .await
        .map_err(|error| Status::unavailable(component::Causes(&error).to_string()))?;
    Ok(client)
}

fn path(method: String) -> Result<http::uri::PathAndQuery, Status> {
    method
        .try_into()
        .map_err(|_| Status::internal("malformed method name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_error_arrives_whole() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        serve(
            &component::Tasks::on_this_runtime(),
            "test",
            &socket,
            |call| call.answer(|(): ()| Err::<(), _>(Status::not_found("x".repeat(100_000)))),
        )
        .unwrap();
        let answer = unary::<()>(
            &unix_channel(socket),
            "/a/b".into(),
            (),
            Duration::from_secs(60),
        )
        .await;
        assert_eq!(
            answer.map_err(|status| (status.code(), status.message().len())),
            Err((tonic::Code::NotFound, 100_000))
        );
    }
}
