//! Sends one HTTP request on a new connection. It accepts the same malformed responses as Go's client.

use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

use super::target::Address;
use super::tls;

const MAX_BODY_BYTES: usize = 10 << 10;
/// Generous, because Go's client does not limit the number of headers.
const MAX_HEADERS: usize = 1000;
pub(super) const MAX_REDIRECTS: usize = 10;

static TLS_CONNECTOR: LazyLock<Result<TlsConnector, rustls::Error>> =
    LazyLock::new(|| tls::client_config().map(|config| Arc::new(config).into()));

/// A request that failed. The texts follow those of Go's client.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("dial tcp {0}: connect: {cause}", cause = .1.kind())]
    Connect(Address, io::Error),
    #[error("tls: {0}")]
    Tls(io::Error),
    #[error("{}", component::Causes(.0))]
    Protocol(#[from] hyper::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("context deadline exceeded (Client.Timeout exceeded while awaiting headers)")]
    TimedOut,
    #[error("stopped after {MAX_REDIRECTS} redirects")]
    TooManyRedirects,
}

impl Error {
    /// Whether the server answered the TLS handshake with something other than TLS, such as plain HTTP.
    pub(crate) fn is_non_tls_response(&self) -> bool {
        let Self::Tls(error) = self else { return false };
        let not_tls = rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType);
        error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&not_tls)
    }
}

/// A response whose body has not been read. Dropping it closes the connection.
pub(crate) struct HttpResponse {
    response: Response<Incoming>,
    connection: ConnectionDriver,
}

/// Hyper's connection future, which must be polled for a request to make progress. Its result is ignored, because its
/// errors also reach the request.
struct ConnectionDriver(BoxFuture<'static, std::convert::Infallible>);

impl ConnectionDriver {
    fn new(connection: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(connection.then(|_| std::future::pending()).boxed())
    }

    async fn drive_until<F: Future>(&mut self, work: F) -> F::Output {
        tokio::select! {
            outcome = work => outcome,
            never = &mut self.0 => match never {},
        }
    }
}

impl HttpResponse {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    /// Reads the body, up to `MAX_BODY_BYTES`.
    pub(crate) async fn body(mut self) -> Result<String, Error> {
        let ends_with_the_connection = self.response.version() < Version::HTTP_2
            && !self.headers().contains_key(CONTENT_LENGTH)
            && !self.headers().contains_key(TRANSFER_ENCODING);
        let mut body = Vec::new();
        while body.len() < MAX_BODY_BYTES {
            match self.connection.drive_until(self.response.frame()).await {
                Some(Ok(frame)) => body.extend(frame.into_data().unwrap_or_default()),
                Some(Err(error)) if ends_with_the_connection && lacks_close_notify(&error) => break,
                Some(Err(error)) => return Err(error.into()),
                None => break,
            }
        }
        body.truncate(MAX_BODY_BYTES);
        Ok(String::from_utf8_lossy(&body).into_owned())
    }
}

/// Many servers, such as Python's, close a connection without sending TLS's `close_notify` alert.
fn lacks_close_notify(error: &hyper::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == ErrorKind::UnexpectedEof)
}

pub(super) async fn get(url: &Url, mut headers: HeaderMap) -> Result<HttpResponse, Error> {
    let authority = HeaderValue::from_str(&url[Position::BeforeHost..Position::AfterPort]);
    headers
        .entry(HOST)
        .or_insert(authority.map_err(http::Error::from)?);
    let address = Address {
        host: url
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned(),
        port: url.port_or_known_default().unwrap_or_default(),
    };
    let stream = match TcpStream::connect((address.host.as_str(), address.port)).await {
        Ok(stream) => stream,
        Err(error) => return Err(Error::Connect(address, error)),
    };
    let path = &url[Position::BeforePath..Position::AfterQuery];
    if url.scheme() != "https" {
        return get_http1(stream, path, headers).await;
    }
    Box::pin(get_tls(stream, address.host, path, headers)).await
}

async fn get_tls(
    stream: TcpStream,
    host: String,
    path: &str,
    headers: HeaderMap,
) -> Result<HttpResponse, Error> {
    let handshake = async {
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        TLS_CONNECTOR
            .clone()
            .map_err(io::Error::other)?
            .connect(name, stream)
            .await
    };
    let stream = handshake.await.map_err(Error::Tls)?;
    if stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2) {
        get_http2(stream, path, headers).await
    } else {
        get_http1(stream, path, headers).await
    }
}

async fn get_http1(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
    headers: HeaderMap,
) -> Result<HttpResponse, Error> {
    let mut request = Request::get(path).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers;
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_HEADERS)
        .handshake(TokioIo::new(stream))
        .await?;
    let mut connection = ConnectionDriver::new(connection);
    let response = connection.drive_until(sender.send_request(request)).await?;
    Ok(HttpResponse {
        response,
        connection,
    })
}

async fn get_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
    mut headers: HeaderMap,
) -> Result<HttpResponse, Error> {
    let host = headers.remove(HOST).unwrap_or(HeaderValue::from_static(""));
    headers.remove(CONNECTION);
    let uri = http::Uri::builder()
        .scheme("https")
        .authority(host.as_bytes())
        .path_and_query(path)
        .build()?;
    let mut request = Request::get(uri).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers;
    let (mut sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    let mut connection = ConnectionDriver::new(connection);
    let response = connection.drive_until(sender.send_request(request)).await?;
    Ok(HttpResponse {
        response,
        connection,
    })
}
