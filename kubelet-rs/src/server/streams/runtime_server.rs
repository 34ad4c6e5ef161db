//! Requests to the runtime's streaming server.

use std::io;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::Response;
use component::Tasks;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::server::request::HttpError;
use crate::server::state::ServerState;

/// Lists the protocols that a SPDY client speaks, and names the one that the server chose.
pub(super) const STREAM_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

/// Why a request could not be sent to the runtime's streaming server.
#[derive(Debug, thiserror::Error)]
enum ProxyError {
    #[error(transparent)]
    InvalidUrl(#[from] http::uri::InvalidUri),
    #[error("its URL is not plain HTTP")]
    NotPlainHttp,
    #[error(transparent)]
    InvalidHost(#[from] header::InvalidHeaderValue),
    #[error(transparent)]
    InvalidRequest(#[from] http::Error),
    #[error(transparent)]
    Connect(#[from] io::Error),
    #[error(transparent)]
    Protocol(#[from] hyper::Error),
    #[error(transparent)]
    Timeout(#[from] tokio::time::error::Elapsed),
}

/// Passes a client's request on, without its credentials or its body.
pub(super) async fn forward(
    state: &ServerState,
    url: &str,
    request: Request,
) -> Result<Response, HttpError> {
    let mut request = request.into_parts().0;
    for name in [
        header::AUTHORIZATION,
        header::CONTENT_LENGTH,
        header::TRANSFER_ENCODING,
    ] {
        request.headers.remove(name);
    }
    call(state, url, request.method, request.headers).await
}

/// Asks for an upgrade to SPDY, with any of these protocols on top.
pub(super) async fn request_spdy(
    state: &ServerState,
    url: &str,
    protocols: &[impl AsRef<str>],
) -> Result<Response, HttpError> {
    let mut headers = HeaderMap::new();
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("SPDY/3.1"));
    for protocol in protocols {
        let protocol = protocol.as_ref().parse().map_err(HttpError::bad_request)?;
        headers.append(STREAM_PROTOCOL, protocol);
    }
    call(state, url, Method::POST, headers).await
}

async fn call(
    state: &ServerState,
    url: &str,
    method: Method,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let response = send(&state.tasks, url, method, headers);
    timeout(state.config.runtime_request_timeout, response)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(|error| {
            HttpError::new(
                StatusCode::BAD_GATEWAY,
                format!("cannot reach the runtime's streaming server: {error}"),
            )
        })
}

async fn send(
    tasks: &Tasks,
    url: &str,
    method: Method,
    mut headers: HeaderMap,
) -> Result<Response, ProxyError> {
    let url: Uri = url.parse()?;
    let authority = url
        .authority()
        .filter(|_| url.scheme_str() == Some("http"))
        .ok_or(ProxyError::NotPlainHttp)?;
    let stream = TcpStream::connect(authority.as_str()).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tasks.spawn_finite("stream", async move {
        // An error here also fails the request below.
        connection.with_upgrades().await.ok();
    });
    headers.insert(header::HOST, authority.as_str().parse()?);
    let mut request = Request::builder()
        .method(method)
        .uri(url.path())
        .body(Body::empty())?;
    *request.headers_mut() = headers;
    Ok(sender.send_request(request).await?.map(Body::new))
}
