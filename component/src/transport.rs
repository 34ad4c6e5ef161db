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

use crate::connection::Error;
use crate::lanes::Lanes;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection is probed after so long a silence, and given up after half as long again.
const SILENCE: Duration = Duration::from_secs(10);
/// Only HTTP/2's pings reach through a load balancer. With the timeout, this stays below the lease's 40 s.
const SILENCE_BEFORE_PING: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// With HTTP/1.1 a burst opens dozens, and each holds buffers here and in the API server.
const MOST_IDLE_CONNECTIONS: usize = 4;
/// What one answer may buffer here before it is read.
const STREAM_WINDOW: u32 = 256 << 10;
/// More than all streams can fill, so that none that is left unread holds up the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// Opens a connection that leads to the API server, directly or through a web proxy.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Client = legacy::Client<HttpsConnector<Dialer>, Body>;

/// Watches keep their streams for minutes, so they never share a connection with requests, which would wait for them.
#[derive(Clone)]
pub(crate) struct Transport {
    requests: Client,
    watches: Arc<Lanes<Client>>,
}

impl Transport {
    pub(crate) fn new(
        config: &kube::Config,
        tls: ClientConfig,
        web_proxy: Option<String>,
    ) -> Result<Self, Error> {
        let dialer = match web_proxy {
            Some(proxy) => tunnel(proxy, &config.cluster_url, tls.clone())?,
            None => Dialer::new(
                probing_connector()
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
        Ok(Self {
            requests: client(&connector),
            watches: Arc::new(Lanes::new(move || client(&connector))),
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
        if !request
            .uri()
            .query()
            .is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
        {
            return self
                .requests
                .request(request)
                .map_ok(|answer| answer.map(BodyExt::boxed))
                .err_into()
                .boxed();
        }
        let watches = self.watches.clone();
        let watch = async move {
            let (answer, place) = watches.open(|client| client.request(request)).await?;
            let holding_place = move |frame| {
                let _until_the_body_goes = &place;
                frame
            };
            Ok(answer.map(|body| BodyExt::boxed(body.map_frame(holding_place))))
        };
        watch.boxed()
    }
}

fn client(connector: &HttpsConnector<Dialer>) -> Client {
    legacy::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(MOST_IDLE_CONNECTIONS)
        // Longer than a watch lasts, so that the next one finds its connection.
        .pool_idle_timeout(Duration::from_secs(330))
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .http2_keep_alive_interval(SILENCE_BEFORE_PING)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .build(connector.clone())
}

fn tunnel(proxy: String, server: &Uri, tls: ClientConfig) -> Result<Dialer, Error> {
    // The matcher takes a URL with no scheme, and turns its user and password into a header.
    let proxy = Matcher::builder().all(proxy).build().intercept(server);
    let proxy = proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
        .ok_or(Error::WebProxy)?;
    let to_proxy = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .enable_http1();
    let mut tunnel = Tunnel::new(
        proxy.uri().clone(),
        to_proxy.wrap_connector(probing_connector()),
    );
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    Ok(Dialer::new(tunnel.map_err(Into::into)))
}

fn probing_connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_keepalive(Some(SILENCE));
    connector.set_keepalive_interval(Some(SILENCE / 5));
    connector.set_tcp_user_timeout(Some(SILENCE * 3 / 2));
    connector
}
