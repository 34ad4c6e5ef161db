//! Carries requests to the API server over few connections: HTTP/2 where the server speaks it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::Bytes;
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

use crate::connection_error::Error;
use crate::watch_pool::WatchPool;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// TCP keepalive probes begin after a connection has been idle this long. A lease is renewed sooner, which spares them.
const TCP_KEEPALIVE_DELAY: Duration = Duration::from_secs(11);
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// A connection whose peer acknowledges nothing for this long is closed.
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than a watch lasts, so that the next watch reuses the connection.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(630);
/// Only HTTP/2 pings pass through a load balancer. This and the timeout add up to less than the node lease's 40 s.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// With HTTP/1.1 a burst opens dozens of connections, and each holds buffers here and in the API server.
const MAX_IDLE_CONNECTIONS: usize = 4;
/// What one response may buffer here before it is read.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// Larger than all stream windows together, so that an unread stream cannot block the others.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

/// Opens a connection that leads to the API server, directly or through an HTTP proxy.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Client = legacy::Client<HttpsConnector<Dialer>, Body>;

/// Watches keep their streams for minutes, so only a few share the connection of requests, which would wait for them.
#[derive(Clone)]
pub(crate) struct Transport {
    requests: Client,
    watches: Arc<WatchPool<Client>>,
}

impl Transport {
    pub(crate) fn new(
        config: &kube::Config,
        tls: ClientConfig,
        proxy_url: Option<String>,
    ) -> Result<Self, Error> {
        let dialer = match proxy_url {
            Some(proxy) => tunnel(proxy, &config.cluster_url, tls.clone())?,
            None => Dialer::new(
                keepalive_connector()
                    .map_response(MaybeHttpsStream::Http)
                    .map_err(Into::into),
            ),
        };
        let mut tls = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            let name = name
                .try_into()
                .map_err(kube::client::RustlsTlsError::InvalidServerName);
            tls = tls.with_server_name_resolver(FixedServerNameResolver::new(
                name.map_err(kube::Error::RustlsTls)?,
            ));
        }
        let connector = tls.enable_all_versions().wrap_connector(dialer);
        let requests = client(&connector);
        Ok(Self {
            watches: Arc::new(WatchPool::new(requests.clone(), move || client(&connector))),
            requests,
        })
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<BoxBody<Bytes, hyper::Error>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let query = request.uri().query().unwrap_or_default();
        let is_watch = query.split('&').any(|pair| pair == "watch=true");
        if !is_watch {
            return self
                .requests
                .request(request)
                .map_ok(|response| response.map(BodyExt::boxed))
                .err_into()
                .boxed();
        }
        let watches = self.watches.clone();
        let watch = async move {
            let (response, permit) = watches.open(|client| client.request(request)).await?;
            let hold_permit = move |frame| {
                // Capturing the permit keeps it until the body is dropped.
                let _permit = &permit;
                frame
            };
            Ok(response.map(|body| BodyExt::boxed(body.map_frame(hold_permit))))
        };
        watch.boxed()
    }
}

fn client(connector: &HttpsConnector<Dialer>) -> Client {
    legacy::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
        .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
        .http2_initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .build(connector.clone())
}

fn tunnel(proxy: String, server: &Uri, tls: ClientConfig) -> Result<Dialer, Error> {
    // The matcher takes a URL with no scheme, and turns its user and password into a header.
    let proxy = Matcher::builder().all(proxy).build().intercept(server);
    let proxy = proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
        .ok_or(Error::ProxyUrl)?;
    let proxy_connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .enable_http1();
    let mut tunnel = Tunnel::new(
        proxy.uri().clone(),
        proxy_connector.wrap_connector(keepalive_connector()),
    );
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(Dialer::new(tunnel.map_err(Into::into)))
}

fn keepalive_connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_keepalive(Some(TCP_KEEPALIVE_DELAY));
    connector.set_keepalive_interval(Some(TCP_KEEPALIVE_INTERVAL));
    connector.set_tcp_user_timeout(Some(TCP_USER_TIMEOUT));
    connector
}
