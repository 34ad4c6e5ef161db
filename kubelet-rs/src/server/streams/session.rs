//! Connects a client to the runtime. Every runtime speaks SPDY and the WebSocket protocols up to v4, so those pass
//! through. The two that kubectl uses are turned into SPDY, as upstream's `ExtendWebSocketsToKubelet` does.

use std::io;
use std::sync::LazyLock;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use component::features::Gate;
use component::metrics::counter_by;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use prometheus::IntCounterVec;
use tracing::{Instrument, Span};

use super::runtime_server::{self, STREAM_PROTOCOL};
use super::splice::splice;
use super::websocket::{self, Handshake};
use super::{HandlerResult, StreamOptions, remote_command};
use crate::pod_store::PodSnapshot;
use crate::server::connection::DisconnectWatcher;
use crate::server::request::HttpError;
use crate::server::state::ServerState;
use crate::spec::PodExt;

/// With the name of a SPDY protocol after it, this names the WebSocket protocol that carries it.
const TUNNEL_PREFIX: &str = "SPDY/3.1+";

static WEBSOCKET_REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter_by(
        "kubelet_websocket_streaming_requests_total",
        "WebSocket requests that the kubelet has turned into SPDY.",
        &["subresource"],
    )
});

type Connection = TokioIo<Upgraded>;

pub(super) struct Session<'a> {
    state: &'a ServerState,
    subresource: &'static str,
    url: String,
    request: Request,
    client: Client,
}

/// What is needed of a request once it has been answered.
struct Client {
    upgrade: OnUpgrade,
    disconnect_watcher: DisconnectWatcher,
    span: Span,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        state: &'a ServerState,
        subresource: &'static str,
        pod: &PodSnapshot,
        url: String,
        mut request: Request,
    ) -> Self {
        let client = Client {
            upgrade: hyper::upgrade::on(&mut request),
            disconnect_watcher: request.extensions_mut().remove().unwrap_or_default(),
            span: pod.pod.span(),
        };
        Self {
            state,
            subresource,
            url,
            request,
            client,
        }
    }

    pub(super) async fn remote_command(self, options: StreamOptions) -> HandlerResult {
        let is_v5 = |protocol: &str| protocol == remote_command::CLIENT_PROTOCOL;
        if !self.websocket_protocols().any(is_v5) {
            return self.pass_through().await;
        }
        let handshake = self.begin_websocket()?;
        let protocols = [remote_command::RUNTIME_PROTOCOL];
        let mut response = runtime_server::request_spdy(self.state, &self.url, &protocols).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let idle_timeout = self.state.config.streaming_connection_idle_timeout;
        let translate = move |client, runtime| async move {
            let client = websocket::open(client).await;
            remote_command::translate(client, runtime, options, idle_timeout).await
        };
        self.client.spawn(self.state, &mut response, translate);
        handshake.accept(remote_command::CLIENT_PROTOCOL)
    }

    pub(super) async fn port_forward(self) -> HandlerResult {
        let tunnelled: Vec<String> = self
            .websocket_protocols()
            .filter_map(|protocol| protocol.strip_prefix(TUNNEL_PREFIX))
            .filter(|protocol| protocol.ends_with(".k8s.io"))
            .map(str::to_owned)
            .collect();
        if tunnelled.is_empty() {
            return self.pass_through().await;
        }
        let handshake = self.begin_websocket()?;
        let mut response = runtime_server::request_spdy(self.state, &self.url, &tunnelled).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let idle_timeout = self.state.config.streaming_connection_idle_timeout;
        let tunnel = move |client, runtime| async move {
            let client = websocket::as_bytes(websocket::open(client).await);
            splice(client, runtime, idle_timeout).await
        };
        self.client.spawn(self.state, &mut response, tunnel);
        let chosen = response.headers().get(STREAM_PROTOCOL);
        let chosen = chosen.and_then(|protocol| protocol.to_str().ok());
        handshake.accept(&format!("{TUNNEL_PREFIX}{}", chosen.unwrap_or_default()))
    }

    async fn pass_through(self) -> HandlerResult {
        let mut response = runtime_server::forward(self.state, &self.url, self.request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let idle_timeout = self.state.config.streaming_connection_idle_timeout;
            let copy = move |client, runtime| splice(client, runtime, idle_timeout);
            self.client.spawn(self.state, &mut response, copy);
        }
        Ok(response)
    }

    /// The protocols that the client offers, or none if all WebSockets are left to the runtime.
    fn websocket_protocols(&self) -> impl Iterator<Item = &str> {
        let features = self.state.config.features;
        websocket::offered_protocols(self.request.headers())
            .filter(move |_| features.enabled(Gate::ExtendWebSocketsToKubelet))
    }

    fn begin_websocket(&self) -> Result<Handshake, HttpError> {
        WEBSOCKET_REQUESTS
            .with_label_values(&[self.subresource])
            .inc();
        Handshake::of(&self.request)
    }
}

impl Client {
    /// Runs `stream` in a task, with the client's connection and the runtime's, once both are upgraded.
    fn spawn<F: Future<Output = io::Result<()>> + Send>(
        self,
        state: &ServerState,
        runtime_response: &mut Response,
        stream: impl FnOnce(Connection, Connection) -> F + Send + 'static,
    ) {
        let runtime = hyper::upgrade::on(runtime_response);
        let upgraded = async move {
            let upgrades = tokio::try_join!(self.upgrade, runtime);
            let (client, runtime) = upgrades.map_err(io::Error::other)?;
            stream(TokioIo::new(client), TokioIo::new(runtime)).await
        };
        let task = async move {
            tokio::select! {
                outcome = upgraded => if let Err(error) = outcome {
                    tracing::debug!(%error, "a stream ended early");
                },
                () = self.disconnect_watcher.wait() => tracing::debug!("a stream's client went with its input unread"),
            }
        };
        state
            .tasks
            .spawn_finite("stream", task.instrument(self.span));
    }
}
