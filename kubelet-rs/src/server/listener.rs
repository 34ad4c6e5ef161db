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

use super::Error;
use super::connection::{Connection, Hangup};

const MOST_CONNECTIONS: usize = 1024;
const MOST_STREAMS_PER_CONNECTION: u32 = 250;
/// The command of an `exec` is in the URL.
const LARGEST_HEAD: u32 = 1 << 20;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// As long as Go's clients keep a connection that they do not use.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// The certificates that a client showed, whose key it holds. Nobody has checked who signed them.
#[derive(Clone, Default)]
pub(super) struct ClientChain(pub(super) Arc<[CertificateDer<'static>]>);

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
        let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(place) = room.clone().acquire_owned().await {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, _)) => drop(connections.spawn(greet(
                    Connection::new(stream, place),
                    tls.clone(),
                    routes.clone(),
                ))),
                Err(error) => {
                    tracing::warn!(%address, %error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(())
}

/// As in Go, an unspecified address means both families, where the kernel has both.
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
    // Accepted sockets inherit these. Probes find a peer that vanished under a stream.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    rustix::net::sockopt::set_tcp_keepidle(&socket, IDLE_TIMEOUT)?;
    socket.bind(SocketAddr::new(ip, address.port()))?;
    socket.listen(MOST_CONNECTIONS as u32)
}

async fn greet(stream: Connection, tls: Option<TlsAcceptor>, routes: Router) {
    let hangup = stream.hangup();
    let Some(tls) = tls else {
        return converse(stream, ClientChain::default(), hangup, routes).await;
    };
    match timeout(FIRST_REQUEST_TIMEOUT, tls.accept(stream))
        .await
        .unwrap_or_else(|late| Err(late.into()))
    {
        Ok(stream) => {
            let chain = ClientChain(
                stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .unwrap_or_default()
                    .into(),
            );
            converse(stream, chain, hangup, routes).await;
        }
        Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    chain: ClientChain,
    hangup: Hangup,
    routes: Router,
) {
    // Each request holds a receiver until its response has ended.
    let activity = watch::Sender::new(());
    let requests = activity.clone();
    let mut begun = activity.subscribe();
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        let in_flight = requests.subscribe();
        requests.send_replace(());
        request.extensions_mut().insert(chain.clone());
        request.extensions_mut().insert(hangup.clone());
        let holding =
            move |body: Body| Body::new(body.map_frame(move |frame| (frame, &in_flight).0));
        routes
            .clone()
            .into_service()
            .map_response(|response: Response| response.map(holding))
            .oneshot(request)
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(LARGEST_HEAD as usize);
    builder
        .http2()
        .max_header_list_size(LARGEST_HEAD)
        .max_concurrent_streams(MOST_STREAMS_PER_CONNECTION);
    let idle = async {
        let mut patience = FIRST_REQUEST_TIMEOUT;
        while timeout(patience, begun.changed()).await.is_ok() {
            drop(begun);
            activity.closed().await;
            (begun, patience) = (activity.subscribe(), IDLE_TIMEOUT);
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
