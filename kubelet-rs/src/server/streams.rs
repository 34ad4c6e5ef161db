//! Exec, attach and port-forward. The runtime speaks SPDY and WebSocket itself, so the client's connection is
//! proxied to the runtime's streaming server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::Response;
use component::Tasks;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};
use tracing::{Instrument, Span};

use super::connection::DisconnectWatcher;
use super::request::{HttpError, QueryParams, find_pod, find_running_container};
use super::state::ServerState;
use crate::runtime::cri;
use crate::spec::PodExt;

/// How long the client gets to close first. Closing with unread input resets the connection, which loses the
/// last output.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

type HandlerResult = Result<Response, HttpError>;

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

struct StreamOptions {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    tty: bool,
}

impl StreamOptions {
    fn of(query: &QueryParams) -> Result<Self, HttpError> {
        let [stdin, stdout, stderr, tty] =
            ["input", "output", "error", "tty"].map(|name| query.is_true(name));
        // With a TTY, stderr is merged into stdout.
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err(HttpError::bad_request(
                "you must specify at least 1 of stdin, stdout, stderr",
            ));
        }
        Ok(Self {
            stdin,
            stdout,
            stderr,
            tty,
        })
    }
}

pub(super) async fn exec(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let StreamOptions {
        stdin,
        stdout,
        stderr,
        tty,
    } = StreamOptions::of(&query)?;
    let (pod, container) = find_running_container(&state.pods, &path)?;
    let container_id = container.id.clone();
    let cmd = query.all("command").map(str::to_owned).collect();
    let cri_request = cri::ExecRequest {
        container_id: container_id.to_string(),
        cmd,
        tty,
        stdin,
        stdout,
        stderr,
    };
    let url = state.runtime.call(cri_request).await?.url;
    proxy_stream(&state, &url, pod.pod.span(), request).await
}

pub(super) async fn attach(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let StreamOptions {
        stdin,
        stdout,
        stderr,
        tty,
    } = StreamOptions::of(&query)?;
    let (pod, container) = find_running_container(&state.pods, &path)?;
    let cri_request = cri::AttachRequest {
        container_id: container.id.to_string(),
        stdin,
        tty,
        stdout,
        stderr,
    };
    let url = state.runtime.call(cri_request).await?.url;
    proxy_stream(&state, &url, pod.pod.span(), request).await
}

pub(super) async fn port_forward(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    request: Request,
) -> HandlerResult {
    let parse = |port: &str| match port.parse::<u16>() {
        Ok(port @ 1..) => Ok(i32::from(port)),
        _ => Err(HttpError::bad_request(format!("{port:?} is not a port"))),
    };
    let port = query
        .all("port")
        .flat_map(|ports| ports.split(','))
        .map(parse)
        .collect::<Result<_, _>>()?;
    let pod = find_pod(&state.pods, &path)?;
    let sandbox = pod
        .runtime_status
        .ready_sandbox()
        .ok_or_else(|| HttpError::internal("the pod has no running sandbox"))?;
    let cri_request = cri::PortForwardRequest {
        pod_sandbox_id: sandbox.id.to_string(),
        port,
    };
    let url = state.runtime.call(cri_request).await?.url;
    proxy_stream(&state, &url, pod.pod.span(), request).await
}

/// `/run` runs a command and waits for it to exit. The command is in the query or in a form, and is split at spaces.
pub(super) async fn run(
    state: State<Arc<ServerState>>,
    path: Path<String>,
    query: QueryParams,
    form: String,
) -> HandlerResult {
    let form = QueryParams::parse(&form);
    let command = form
        .first("cmd")
        .or(query.first("cmd"))
        .ok_or_else(|| HttpError::bad_request("cmd is missing"))?;
    let (_, container) = find_running_container(&state.pods, &path)?;
    let container_id = container.id.clone();
    let cri_request = cri::ExecSyncRequest {
        container_id: container_id.to_string(),
        cmd: command.split(' ').map(str::to_owned).collect(),
        timeout: 0,
    };
    let response = state.runtime.call(cri_request).await?;
    if response.exit_code != 0 {
        let code = response.exit_code;
        let stderr = String::from_utf8_lossy(&response.stderr);
        return Err(HttpError::internal(format!(
            "command '{command}' exited with {code}: {stderr}"
        )));
    }
    Ok(Response::new(
        [response.stdout, response.stderr].concat().into(),
    ))
}

/// Proxies the request to the runtime's URL. If the runtime upgrades the connection, a task copies the stream.
async fn proxy_stream(
    state: &ServerState,
    url: &str,
    span: Span,
    mut request: Request,
) -> HandlerResult {
    let client = hyper::upgrade::on(&mut request);
    let disconnect_watcher: DisconnectWatcher =
        request.extensions_mut().remove().unwrap_or_default();
    let response = timeout(
        state.config.runtime_request_timeout,
        send_to_runtime(&state.tasks, url, request),
    )
    .await;
    let mut response = response
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(|error| {
            HttpError::new(
                StatusCode::BAD_GATEWAY,
                format!("cannot reach the runtime's streaming server: {error}"),
            )
        })?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let runtime = hyper::upgrade::on(&mut response);
        let idle_timeout = state.config.streaming_connection_idle_timeout;
        let stream = async move {
            tokio::select! {
                outcome = copy_upgraded(client, runtime, idle_timeout) => if let Err(error) = outcome {
                    tracing::debug!(%error, "a stream ended early");
                },
                () = disconnect_watcher.wait() => tracing::debug!("a stream's client went with its input unread"),
            }
        };
        state.tasks.spawn_finite("stream", stream.instrument(span));
    }
    Ok(response)
}

async fn send_to_runtime(
    tasks: &Tasks,
    url: &str,
    request: Request,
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
    let mut proxied = Request::builder()
        .method(request.method())
        .uri(url.path())
        .body(Body::empty())?;
    let headers = proxied.headers_mut();
    *headers = request.into_parts().0.headers;
    for name in [
        header::AUTHORIZATION,
        header::CONTENT_LENGTH,
        header::TRANSFER_ENCODING,
    ] {
        headers.remove(name);
    }
    headers.insert(header::HOST, authority.as_str().parse()?);
    Ok(sender.send_request(proxied).await?.map(Body::new))
}

async fn copy_upgraded(
    client: OnUpgrade,
    runtime: OnUpgrade,
    idle_timeout: Duration,
) -> io::Result<()> {
    let (client, runtime) = tokio::try_join!(client, runtime).map_err(io::Error::other)?;
    splice(TokioIo::new(client), TokioIo::new(runtime), idle_timeout).await
}

/// Copies both ways until either side ends, or no data has moved for `idle_timeout`. A zero timeout means none.
///
/// Neither protocol half-closes its connection, and the runtime keeps its side open for as long as the command runs.
async fn splice(
    client: impl AsyncRead + AsyncWrite + Unpin,
    runtime: impl AsyncRead + AsyncWrite + Unpin,
    idle_timeout: Duration,
) -> io::Result<()> {
    let activity = Notify::new();
    let on_data = |_: &[u8]| activity.notify_one();
    let client = InspectWriter::new(InspectReader::new(client, on_data), on_data);
    let (mut from_client, mut to_client) = split(client);
    let (mut from_runtime, mut to_runtime) = split(runtime);
    let input = async {
        if copy(&mut from_client, &mut to_runtime).await.is_err() {
            // The runtime has closed, but its output may still be in flight. Discard the input until that is delivered.
            copy(&mut from_client, &mut tokio::io::sink()).await?;
        }
        Ok(())
    };
    let output = async {
        copy(&mut from_runtime, &mut to_client).await?;
        to_client.shutdown().await?;
        tokio::time::sleep(LINGER_TIMEOUT).await;
        Ok(())
    };
    let idle = async { while timeout(idle_timeout, activity.notified()).await.is_ok() {} };
    tokio::select! {
        outcome = input => outcome,
        outcome = output => outcome,
        () = idle, if !idle_timeout.is_zero() => Err(io::ErrorKind::TimedOut.into()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_is_closed_once_both_sides_have_been_silent() {
        let (mut client, near) = duplex(64);
        let (far, mut runtime) = duplex(64);
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let talk = async {
            for side in [&mut client, &mut runtime] {
                sleep(9 * second).await;
                side.write_all(b"x").await.unwrap();
            }
        };
        let (outcome, ()) = tokio::join!(splice(near, far, 10 * second), talk);
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(start.elapsed(), 28 * second);
    }

    #[tokio::test(start_paused = true)]
    async fn the_end_of_either_side_ends_the_stream_and_loses_no_output() {
        let (client, near) = duplex(64);
        let (far, _runtime) = duplex(64);
        let start = Instant::now();
        drop(client);
        splice(near, far, 10 * LINGER_TIMEOUT).await.unwrap();
        assert_eq!(start.elapsed(), Duration::ZERO);

        let (mut client, near) = duplex(64);
        let (far, mut runtime) = duplex(64);
        runtime.write_all(b"final output").await.unwrap();
        drop(runtime);
        client.write_all(b"unwanted").await.unwrap();
        splice(near, far, 10 * LINGER_TIMEOUT).await.unwrap();
        assert_eq!(start.elapsed(), LINGER_TIMEOUT);
        let mut output = String::new();
        client.read_to_string(&mut output).await.unwrap();
        assert_eq!(output, "final output");
    }
}
