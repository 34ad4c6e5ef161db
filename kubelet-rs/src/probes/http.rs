//! The HTTP request of a probe or a hook.

use std::fmt;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{HTTPGetAction, HTTPHeader};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

use super::Target;

const LONGEST_BODY: usize = 10 << 10;
const MOST_REDIRECTS: usize = 10;

static TLS: LazyLock<Result<TlsConnector, rustls::Error>> =
    LazyLock::new(|| super::any_certificate::client_config().map(|config| Arc::new(config).into()));

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("dial tcp {0}: connect: {cause}", cause = .1.kind())]
    Connect(Address, std::io::Error),
    #[error("tls: {0}")]
    Tls(std::io::Error),
    #[error("{}", component::Causes(.0))]
    Exchange(#[from] hyper::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("context deadline exceeded (Client.Timeout exceeded while awaiting headers)")]
    TimedOut,
    #[error("stopped after {MOST_REDIRECTS} redirects")]
    Redirects,
}

#[derive(Debug)]
pub(crate) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    /// The pod's own address unless a host is given, and a port by number or by name.
    pub(super) fn new(
        target: &Target,
        host: Option<&str>,
        port: &IntOrString,
    ) -> Result<Self, String> {
        let named = |name: &String| {
            target
                .container
                .ports
                .iter()
                .flatten()
                .find(|port| port.name.as_ref() == Some(name))
        };
        let number = match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => named(name)
                .map(|port| port.container_port)
                .or(name.parse().ok()),
        };
        let number = number
            .and_then(|number| u16::try_from(number).ok())
            .filter(|number| *number > 0);
        let host = host
            .filter(|host| !host.is_empty())
            .or(target.pod_ip.as_deref());
        Ok(Self {
            host: host.ok_or("the pod has no address")?.to_owned(),
            port: number.ok_or_else(|| format!("port {} not found", serde_json::json!(port)))?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

pub(crate) struct Get {
    pub(crate) url: Url,
    headers: HeaderMap,
}

pub(crate) struct Reply {
    pub(super) status: StatusCode,
    pub(super) body: String,
    location: Option<Url>,
}

impl Get {
    pub(crate) fn new(
        target: &Target,
        action: &HTTPGetAction,
        user_agent: &'static str,
    ) -> Result<Self, String> {
        let HTTPGetAction {
            host,
            http_headers,
            path,
            port,
            scheme,
        } = action;
        let address = Address::new(target, host.as_deref(), port)?;
        let scheme = if scheme.as_deref() == Some("HTTPS") {
            "https"
        } else {
            "http"
        };
        let path = path.as_deref().unwrap_or_default();
        let url = format!(
            "{scheme}://{address}/{}",
            path.strip_prefix('/').unwrap_or(path)
        );
        let mut headers = HeaderMap::new();
        for HTTPHeader { name, value } in http_headers.iter().flatten() {
            let header = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, value) = header.ok_or_else(|| format!("invalid header {name:?}"))?;
            headers.append(name, value);
        }
        // An empty value asks for the header to be left out.
        for (name, default) in [
            (USER_AGENT, user_agent),
            (ACCEPT, "*/*"),
            (CONNECTION, "close"),
        ] {
            if headers
                .entry(&name)
                .or_insert(HeaderValue::from_static(default))
                .is_empty()
            {
                headers.remove(name);
            }
        }
        Ok(Self {
            url: Url::parse(&url).map_err(|error| format!("{url}: {error}"))?,
            headers,
        })
    }

    /// The same request without TLS, and so without credentials.
    pub(crate) fn in_plain_text(&self) -> Option<Self> {
        let (mut url, mut headers) = (self.url.clone(), self.headers.clone());
        url.set_scheme("http")
            .and(url.set_port(self.url.port_or_known_default()))
            .ok()?;
        headers.remove(AUTHORIZATION);
        Some(Self { url, headers })
    }

    /// Follows redirects, but only on the same host: a container must not steer the node's requests elsewhere.
    pub(crate) async fn send(&self) -> Result<Reply, Error> {
        let mut url = self.url.clone();
        for _ in 0..MOST_REDIRECTS {
            let mut reply = self.send_to(&url).await?;
            match reply
                .location
                .take()
                .filter(|next| next.host() == self.url.host())
            {
                Some(next) => url = next,
                None => return Ok(reply),
            }
        }
        Err(Error::Redirects)
    }

    async fn send_to(&self, url: &Url) -> Result<Reply, Error> {
        let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
            .body(Empty::<Bytes>::new())?;
        *request.headers_mut() = self.headers.clone();
        let authority = HeaderValue::from_str(&url[Position::BeforeHost..Position::AfterPort])
            .map_err(http::Error::from)?;
        request.headers_mut().entry(HOST).or_insert(authority);

        let host = url
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned();
        let port = url.port_or_known_default().unwrap_or_default();
        let connected = TcpStream::connect((host.as_str(), port)).await;
        let stream = connected.map_err(|error| {
            Error::Connect(
                Address {
                    host: host.clone(),
                    port,
                },
                error,
            )
        })?;
        if url.scheme() != "https" {
            return exchange(stream, request, url).await;
        }
        let handshake = async {
            let name = ServerName::try_from(host).map_err(std::io::Error::other)?;
            TLS.clone()
                .map_err(std::io::Error::other)?
                .connect(name, stream)
                .await
        };
        Box::pin(async { exchange(handshake.await.map_err(Error::Tls)?, request, url).await }).await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Empty<Bytes>>,
    url: &Url,
) -> Result<Reply, Error> {
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let read = async {
        let (head, mut frames) = sender.send_request(request).await?.into_parts();
        let mut body = Vec::new();
        while body.len() < LONGEST_BODY
            && let Some(frame) = frames.frame().await
        {
            body.extend(
                frame?
                    .into_data()
                    .unwrap_or_default()
                    .iter()
                    .take(LONGEST_BODY - body.len()),
            );
        }
        let is_redirect = matches!(head.status.as_u16(), 301..=303 | 307 | 308);
        let location = head
            .headers
            .get(LOCATION)
            .filter(|_| is_redirect)
            .and_then(|to| url.join(to.to_str().ok()?).ok());
        Ok(Reply {
            status: head.status,
            body: String::from_utf8_lossy(&body).into_owned(),
            location,
        })
    };
    // The connection's errors reach the request too.
    let drive = async {
        connection.await.ok();
        std::future::pending().await
    };
    tokio::select! {
        reply = read => reply,
        never = drive => never,
    }
}
