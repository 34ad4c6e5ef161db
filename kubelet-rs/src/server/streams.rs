//! Exec, attach and port-forward. The runtime speaks SPDY and WebSocket itself, so a client is spliced to it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::Response;
use component::Tasks;
use futures::FutureExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};

use super::connection::Hangup;
use super::request::{Parameters, find_pod, find_running};
use super::{Failure, Node};
use crate::runtime::cri;

/// A close with input unread would reset the connection and lose the last output, so the client gets time to close first.
const LINGER: Duration = Duration::from_secs(5);

type Reply = Result<Response, Failure>;

struct Channels {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    tty: bool,
}

impl Channels {
    fn of(parameters: &Parameters) -> Result<Self, Failure> {
        let [stdin, stdout, stderr, tty] =
            ["input", "output", "error", "tty"].map(|name| parameters.is_on(name));
        // A terminal has one output.
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err(Failure::bad_request(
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
    node: State<Arc<Node>>,
    path: Path<String>,
    query: Parameters,
    request: Request,
) -> Reply {
    let Channels {
        stdin,
        stdout,
        stderr,
        tty,
    } = Channels::of(&query)?;
    let container_id = find_running(&node.pods, &path)?.id.clone();
    let cmd = query.all("command").map(str::to_owned).collect();
    let wanted = cri::ExecRequest {
        container_id,
        cmd,
        tty,
        stdin,
        stdout,
        stderr,
    };
    let url = node.runtime.call(wanted).await?.url;
    forward(&node, &url, request).await
}

pub(super) async fn attach(
    node: State<Arc<Node>>,
    path: Path<String>,
    query: Parameters,
    request: Request,
) -> Reply {
    let Channels {
        stdin,
        stdout,
        stderr,
        tty,
    } = Channels::of(&query)?;
    let wanted = cri::AttachRequest {
        container_id: find_running(&node.pods, &path)?.id.clone(),
        stdin,
        tty,
        stdout,
        stderr,
    };
    let url = node.runtime.call(wanted).await?.url;
    forward(&node, &url, request).await
}

pub(super) async fn port_forward(
    node: State<Arc<Node>>,
    path: Path<String>,
    query: Parameters,
    request: Request,
) -> Reply {
    let parse = |port: &str| match port.parse::<u16>() {
        Ok(port @ 1..) => Ok(i32::from(port)),
        _ => Err(Failure::bad_request(format!("{port:?} is not a port"))),
    };
    let port = query
        .all("port")
        .flat_map(|ports| ports.split(','))
        .map(parse)
        .collect::<Result<_, _>>()?;
    let pod = find_pod(&node.pods, &path)?;
    let sandbox = pod
        .observed
        .ready_sandbox()
        .ok_or_else(|| Failure::internal("the pod has no running sandbox"))?;
    let wanted = cri::PortForwardRequest {
        pod_sandbox_id: sandbox.id.clone(),
        port,
    };
    let url = node.runtime.call(wanted).await?.url;
    forward(&node, &url, request).await
}

/// `/run` runs a command to its end. The command is in the query or in a form, and is split at spaces.
pub(super) async fn run(
    node: State<Arc<Node>>,
    path: Path<String>,
    query: Parameters,
    form: String,
) -> Reply {
    let form = Parameters::parse(&form);
    let command = form
        .first("cmd")
        .or(query.first("cmd"))
        .ok_or_else(|| Failure::bad_request("cmd is missing"))?;
    let container_id = find_running(&node.pods, &path)?.id.clone();
    let wanted = cri::ExecSyncRequest {
        container_id,
        cmd: command.split(' ').map(str::to_owned).collect(),
        timeout: 0,
    };
    let ended = node.runtime.call(wanted).await?;
    if ended.exit_code != 0 {
        let (code, stderr) = (ended.exit_code, String::from_utf8_lossy(&ended.stderr));
        return Err(Failure::internal(format!(
            "command '{command}' exited with {code}: {stderr}"
        )));
    }
    Ok(Response::new([ended.stdout, ended.stderr].concat().into()))
}

/// Repeats the client's request at the runtime's URL, and the runtime's answer to the client.
async fn forward(node: &Node, url: &str, mut request: Request) -> Reply {
    let client = hyper::upgrade::on(&mut request);
    let hangup: Hangup = request.extensions_mut().remove().unwrap_or_default();
    let answer = timeout(
        node.config.runtime_request_timeout,
        ask_runtime(&node.tasks, url, request),
    )
    .await;
    let mut answer = answer
        .unwrap_or_else(|late| Err(late.into()))
        .map_err(|error| {
            Failure::new(
                StatusCode::BAD_GATEWAY,
                format!("cannot reach the runtime's streaming server: {error}"),
            )
        })?;
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (runtime, idle_limit) = (
            hyper::upgrade::on(&mut answer),
            node.config.streaming_connection_idle_timeout,
        );
        node.tasks.spawn_finite("stream", async move {
            tokio::select! {
                outcome = join(client, runtime, idle_limit) => if let Err(error) = outcome {
                    tracing::debug!(%error, "a stream ended early");
                },
                () = hangup.wait() => tracing::debug!("a stream's client went with its input unread"),
            }
        });
    }
    Ok(answer)
}

async fn ask_runtime(
    tasks: &Tasks,
    url: &str,
    request: Request,
) -> Result<Response, axum::BoxError> {
    let url: Uri = url.parse()?;
    let authority = url
        .authority()
        .filter(|_| url.scheme_str() == Some("http"))
        .ok_or("its URL is not plain HTTP")?;
    let stream = TcpStream::connect(authority.as_str()).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tasks.spawn_finite("stream", connection.with_upgrades().map(drop));
    let mut repeated = Request::builder()
        .method(request.method())
        .uri(url.path())
        .body(Body::empty())?;
    let headers = repeated.headers_mut();
    *headers = request.into_parts().0.headers;
    for name in [
        header::AUTHORIZATION,
        header::CONTENT_LENGTH,
        header::TRANSFER_ENCODING,
    ] {
        headers.remove(name);
    }
    headers.insert(header::HOST, authority.as_str().parse()?);
    Ok(sender.send_request(repeated).await?.map(Body::new))
}

async fn join(client: OnUpgrade, runtime: OnUpgrade, idle_limit: Duration) -> io::Result<()> {
    let (client, runtime) = tokio::try_join!(client, runtime).map_err(io::Error::other)?;
    splice(TokioIo::new(client), TokioIo::new(runtime), idle_limit).await
}

/// Copies both ways until either side ends, or nothing has moved for `idle_limit`, unless that is zero.
///
/// Neither protocol half-closes its connection, and the runtime keeps its side open for as long as the command runs.
async fn splice(
    client: impl AsyncRead + AsyncWrite + Unpin,
    runtime: impl AsyncRead + AsyncWrite + Unpin,
    idle_limit: Duration,
) -> io::Result<()> {
    let moved = Notify::new();
    let note = |_: &[u8]| moved.notify_one();
    let client = InspectWriter::new(InspectReader::new(client, note), note);
    let (mut from_client, mut to_client) = split(client);
    let (mut from_runtime, mut to_runtime) = split(runtime);
    let input = async {
        if copy(&mut from_client, &mut to_runtime).await.is_err() {
            // The runtime may have gone with output still on its way.
            copy(&mut from_client, &mut tokio::io::sink()).await?;
        }
        Ok(())
    };
    let output = async {
        copy(&mut from_runtime, &mut to_client).await?;
        to_client.shutdown().await?;
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    let idle = async { while timeout(idle_limit, moved.notified()).await.is_ok() {} };
    tokio::select! {
        outcome = input => outcome,
        outcome = output => outcome,
        () = idle, if !idle_limit.is_zero() => Err(io::ErrorKind::TimedOut.into()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_is_closed_once_both_sides_have_been_silent() {
        let ((mut client, near), (far, mut runtime)) = (duplex(64), duplex(64));
        let (start, second) = (Instant::now(), Duration::from_secs(1));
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
        let ((client, near), (far, _runtime)) = (duplex(64), duplex(64));
        let start = Instant::now();
        drop(client);
        splice(near, far, 10 * LINGER).await.unwrap();
        assert_eq!(start.elapsed(), Duration::ZERO);

        let ((mut client, near), (far, mut runtime)) = (duplex(64), duplex(64));
        runtime.write_all(b"last words").await.unwrap();
        drop(runtime);
        client.write_all(b"unwanted").await.unwrap();
        splice(near, far, 10 * LINGER).await.unwrap();
        assert_eq!(start.elapsed(), LINGER);
        let mut output = String::new();
        client.read_to_string(&mut output).await.unwrap();
        assert_eq!(output, "last words");
    }
}
