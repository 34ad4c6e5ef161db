//! One HTTP request on a connection of its own. It takes the answers that Go's client takes.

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

use super::http::{Address, Error};
use super::tls;

const LONGEST_BODY: usize = 10 << 10;
/// Go has no limit on their number.
const MOST_HEADERS: usize = 1000;

static TLS: LazyLock<Result<TlsConnector, rustls::Error>> =
    LazyLock::new(|| tls::client_config().map(|config| Arc::new(config).into()));

/// An answer whose body has not been read. Dropping it closes the connection.
pub(crate) struct Reply {
    response: Response<Incoming>,
    connection: Driver,
}

/// Moves the connection's bytes. It never ends, since the connection's errors reach the request too.
struct Driver(BoxFuture<'static, std::convert::Infallible>);

impl Driver {
    fn new(connection: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(connection.then(|_| std::future::pending()).boxed())
    }

    async fn during<F: Future>(&mut self, work: F) -> F::Output {
        tokio::select! {
            outcome = work => outcome,
            never = &mut self.0 => match never {},
        }
    }
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    /// The start of the body.
    pub(crate) async fn body(mut self) -> Result<String, Error> {
        let ends_with_the_connection = self.response.version() < Version::HTTP_2
            && !self.headers().contains_key(CONTENT_LENGTH)
            && !self.headers().contains_key(TRANSFER_ENCODING);
        let mut body = Vec::new();
        while body.len() < LONGEST_BODY {
            match self.connection.during(self.response.frame()).await {
                Some(Ok(frame)) => body.extend(frame.into_data().unwrap_or_default()),
                Some(Err(error)) if ends_with_the_connection && lacks_close_notify(&error) => break,
                Some(Err(error)) => return Err(error.into()),
                None => break,
            }
        }
        body.truncate(LONGEST_BODY);
        Ok(String::from_utf8_lossy(&body).into_owned())
    }
}

/// Many servers, Python's for one, close a connection without the alert that TLS asks for.
fn lacks_close_notify(error: &hyper::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == ErrorKind::UnexpectedEof)
}

pub(super) async fn get(url: &Url, mut headers: HeaderMap) -> Result<Reply, Error> {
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
        return by_http1(stream, path, headers).await;
    }
    Box::pin(over_tls(stream, address.host, path, headers)).await
}

async fn over_tls(
    stream: TcpStream,
    host: String,
    path: &str,
    headers: HeaderMap,
) -> Result<Reply, Error> {
    let handshake = async {
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        TLS.clone()
            .map_err(io::Error::other)?
            .connect(name, stream)
            .await
    };
    let stream = handshake.await.map_err(Error::Tls)?;
    if stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2) {
        by_http2(stream, path, headers).await
    } else {
        by_http1(stream, path, headers).await
    }
}

async fn by_http1(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
    headers: HeaderMap,
) -> Result<Reply, Error> {
    let mut request = Request::get(path).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers;
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MOST_HEADERS)
        .handshake(TokioIo::new(stream))
        .await?;
    let mut connection = Driver::new(connection);
    let response = connection.during(sender.send_request(request)).await?;
    Ok(Reply {
        response,
        connection,
    })
}

async fn by_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
    mut headers: HeaderMap,
) -> Result<Reply, Error> {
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
    let mut connection = Driver::new(connection);
    let response = connection.during(sender.send_request(request)).await?;
    Ok(Reply {
        response,
        connection,
    })
}
