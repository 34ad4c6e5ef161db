//! Accepts connections, within limits that keep clients from starving the node's own work.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use component::Tasks;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::connection::{ClientConnection, DisconnectWatcher};
use super::error::Error;

const MAX_CONNECTIONS: usize = 1024;
const MAX_STREAMS_PER_CONNECTION: u32 = 250;
/// Large, because the command of an `exec` is in the URL.
const MAX_HEADER_BYTES: u32 = 1 << 20;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The same as the idle timeout of Go's HTTP clients.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The chain that a client presented. The handshake proved that it holds the key, but did not verify the chain.
#[derive(Clone, Default)]
pub(super) struct PeerCertificates(pub(super) Arc<[CertificateDer<'static>]>);

pub(super) fn serve(
    tasks: &Tasks,
    task: &'static str,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    routes: Router,
) -> Result<(), Error> {
    let listener = listen(address).map_err(|source| Error::Listen { address, source })?;
    tasks.spawn(task, async move {
        let mut connections = JoinSet::new();
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = ClientConnection::new(stream, permit);
                    connections.spawn(serve_connection(connection, tls.clone(), routes.clone()));
                }
                Err(error) => {
                    tracing::warn!(%address, %error, "cannot accept a connection");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    });
    Ok(())
}

/// Fails if this machine lacks the address. The port is not tried, since another kubelet may still have it.
pub(super) fn try_address(address: SocketAddr) -> Result<(), Error> {
    if address.ip().is_unspecified() {
        return Ok(());
    }
    let bound = std::net::TcpListener::bind((address.ip(), 0));
    bound
        .map(drop)
        .map_err(|source| Error::Listen { address, source })
}

/// As in Go, an unspecified address listens on both IPv4 and IPv6, if the kernel supports IPv6.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let (socket, ip) = match (address.ip(), TcpSocket::new_v6()) {
        (ip, Ok(socket)) if ip.is_unspecified() => {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
            (socket, Ipv6Addr::UNSPECIFIED.into())
        }
        (ip @ IpAddr::V6(_), socket) => (socket?, ip),
        (ip @ IpAddr::V4(_), _) => (TcpSocket::new_v4()?, ip),
    };
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit these. Keep-alive detects a client that vanished in the middle of a stream.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    rustix::net::sockopt::set_tcp_keepidle(&socket, IDLE_TIMEOUT)?;
    socket.bind(SocketAddr::new(ip, address.port()))?;
    socket.listen(MAX_CONNECTIONS as u32)
}

async fn serve_connection(stream: ClientConnection, tls: Option<TlsAcceptor>, routes: Router) {
    let disconnect_watcher = stream.disconnect_watcher();
    let Some(tls) = tls else {
        return serve_http(
            stream,
            PeerCertificates::default(),
            disconnect_watcher,
            routes,
        )
        .await;
    };
    match timeout(FIRST_REQUEST_TIMEOUT, tls.accept(stream))
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
    {
        Ok(stream) => {
            let chain = PeerCertificates(
                stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .unwrap_or_default()
                    .into(),
            );
            serve_http(stream, chain, disconnect_watcher, routes).await;
        }
        Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    chain: PeerCertificates,
    disconnect_watcher: DisconnectWatcher,
    routes: Router,
) {
    // Each request holds a receiver until its response has ended, so the connection is idle when there is none.
    let activity = watch::Sender::new(());
    let requests = activity.clone();
    let mut request_started = activity.subscribe();
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        let in_flight = requests.subscribe();
        requests.send_replace(());
        request.extensions_mut().insert(chain.clone());
        request.extensions_mut().insert(disconnect_watcher.clone());
        let track_body = move |body: Body| {
            Body::new(body.map_frame(move |frame| {
                // Mentioned so that the body owns the receiver.
                let _in_flight = &in_flight;
                frame
            }))
        };
        routes
            .clone()
            .into_service()
            .map_response(|response: Response| response.map(track_body))
            .oneshot(request)
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let idle = async {
        let mut idle_timeout = FIRST_REQUEST_TIMEOUT;
        while timeout(idle_timeout, request_started.changed())
            .await
            .is_ok()
        {
            // Release this receiver too, or `closed` would never resolve.
            drop(request_started);
            activity.closed().await;
            request_started = activity.subscribe();
            idle_timeout = IDLE_TIMEOUT;
        }
    };
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = idle => connection.as_mut().graceful_shutdown(),
    }
    timeout(FIRST_REQUEST_TIMEOUT, connection).await.ok();
}
