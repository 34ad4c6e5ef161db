//! Exec and attach between a client that speaks `v5.channel.k8s.io` over a WebSocket and a runtime that speaks SPDY.
//! Version 5 lets a client close stdin, which the WebSockets of containerd 1.6 and 1.7 cannot.
//!
//! Each direction holds one message at a time, so a slow reader holds its writer back.

#[cfg(test)]
mod tests;

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures::{Sink, SinkExt, Stream, StreamExt};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message};

use super::spdy::{self, Event, StreamId};
use super::splice::until_idle;
use super::{StreamOptions, websocket};

pub(super) const CLIENT_PROTOCOL: &str = "v5.channel.k8s.io";
/// It has the same statuses and terminal sizes as version 5, so those pass unchanged.
pub(super) const RUNTIME_PROTOCOL: &str = "v4.channel.k8s.io";

/// In place of a channel's number, it says that the client has closed the channel in the next byte.
const CLOSE_SIGNAL: u8 = 255;
const MAX_STATUS_BYTES: usize = 64 << 10;
const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);
/// Pings keep the runtime's own idle timeout from ending a quiet stream.
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long the client gets to read the last output and close. Closing first would let its next ping reset the
/// connection, and lose that output.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

/// Its number is the first byte of each message.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Channel {
    Stdin,
    Stdout,
    Stderr,
    /// Carries the final `Status`, with the exit code.
    Error,
    Resize,
}

impl Channel {
    fn requested(options: StreamOptions) -> Vec<Self> {
        let channels = [
            (Self::Stdin, options.stdin),
            (Self::Stdout, options.stdout),
            (Self::Stderr, options.stderr),
            (Self::Error, true),
            (Self::Resize, options.tty),
        ];
        let requested = channels
            .into_iter()
            .filter(|(_, is_requested)| *is_requested);
        requested.map(|(channel, _)| channel).collect()
    }

    fn is_input(self) -> bool {
        matches!(self, Self::Stdin | Self::Resize)
    }

    /// A client's IDs are odd, and rise.
    fn stream_id(self) -> StreamId {
        2 * self as StreamId + 1
    }

    fn stream_type(self) -> &'static str {
        match self {
            Self::Stdin => "stdin",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Error => "error",
            Self::Resize => "resize",
        }
    }

    fn message(self, payload: &[u8]) -> Message {
        Message::binary([&[self as u8], payload].concat())
    }
}

/// What the two directions tell each other.
#[derive(Default)]
struct Signals {
    activity: Notify,
    runtime_is_quiet: Notify,
}

pub(super) async fn translate(
    client: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    runtime: impl AsyncRead + AsyncWrite + Unpin,
    options: StreamOptions,
    idle_timeout: Duration,
) -> io::Result<()> {
    let channels = Channel::requested(options);
    let (inputs, outputs): (Vec<_>, Vec<_>) = channels.iter().partition(|it| it.is_input());
    let (mut to_client, from_client) = client.split();
    let (from_runtime, mut to_runtime) = tokio::io::split(runtime);
    let mut from_runtime = spdy::Reader::new(from_runtime);

    // As upstream, an empty message on the lowest output channel says that the connection is ready.
    let greeting = outputs.first().unwrap_or(&Channel::Error).message(&[]);
    to_client.send(greeting).await.map_err(io::Error::other)?;
    let opening = open_streams(&mut from_runtime, &mut to_runtime, &channels);
    let opened = timeout(STREAM_CREATION_TIMEOUT, opening).await;

    let signals = Signals::default();
    let output = async {
        let status = match opened.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(()) => copy_output(from_runtime, &mut to_client, outputs, &signals).await,
            Err(error) => Err(error),
        };
        let status = status.unwrap_or_else(|error| failure_status(&error));
        to_client.send(Channel::Error.message(&status)).await?;
        to_client.send(websocket::NORMAL_CLOSURE).await
    };
    let mut input = pin!(copy_input(from_client, to_runtime, inputs, &signals));
    tokio::select! {
        outcome = &mut input => return outcome,
        outcome = output => outcome.map_err(io::Error::other)?,
        error = until_idle(&signals.activity, idle_timeout) => return Err(error),
    }
    timeout(CLOSE_TIMEOUT, input).await?
}

/// The runtime drops data for a stream that it has not accepted. It starts the command once it has accepted them all.
async fn open_streams(
    from_runtime: &mut spdy::Reader<impl AsyncRead + Unpin>,
    to_runtime: &mut (impl AsyncWrite + Unpin),
    channels: &[Channel],
) -> io::Result<()> {
    let streams = channels.iter().map(|it| (it.stream_id(), it.stream_type()));
    to_runtime.write_all(&spdy::open_streams(streams)?).await?;
    let mut accepted = 0;
    while accepted < channels.len() {
        match from_runtime.next().await? {
            Event::Accepted => accepted += 1,
            Event::Other => {}
            _ => return Err(io::Error::other("the runtime refused a stream")),
        }
    }
    Ok(())
}

/// Copies stdout and stderr until the runtime ends them, and returns its status.
async fn copy_output(
    mut from_runtime: spdy::Reader<impl AsyncRead + Unpin>,
    to_client: &mut (impl Sink<Message, Error = tungstenite::Error> + Unpin),
    mut open: Vec<Channel>,
    signals: &Signals,
) -> io::Result<Vec<u8>> {
    let mut status = Vec::new();
    while !open.is_empty() {
        match next_event(&mut from_runtime, signals).await {
            Ok(Event::Data(id, chunk)) => match open.iter().find(|it| it.stream_id() == id) {
                Some(Channel::Error) if status.len() > MAX_STATUS_BYTES => {
                    return Err(io::Error::other("the runtime's status is too long"));
                }
                Some(Channel::Error) => status.extend(chunk),
                Some(channel) => {
                    let message = channel.message(&chunk);
                    to_client.send(message).await.map_err(io::Error::other)?;
                    signals.activity.notify_one();
                }
                None => {}
            },
            Ok(Event::Ended(id)) => open.retain(|channel| channel.stream_id() != id),
            Ok(Event::Accepted | Event::Other) => {}
            Err(error) if status.is_empty() => return Err(error),
            // A runtime that closes with input unread resets the connection.
            Ok(Event::Closed) | Err(_) => break,
        }
    }
    if status.is_empty() {
        return Err(io::Error::other("the runtime sent no exit status"));
    }
    Ok(status)
}

/// Has the runtime pinged while it is quiet, and only then. One that has closed with output still unsent would answer a
/// ping with a reset, and lose that output.
async fn next_event(
    from_runtime: &mut spdy::Reader<impl AsyncRead + Unpin>,
    signals: &Signals,
) -> io::Result<Event> {
    loop {
        match timeout(PING_INTERVAL, from_runtime.readable()).await {
            Ok(readable) => break readable?,
            Err(_) => signals.runtime_is_quiet.notify_one(),
        }
    }
    from_runtime.next().await
}

/// Copies stdin and terminal sizes until the client closes the WebSocket.
async fn copy_input(
    mut from_client: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut to_runtime: impl AsyncWrite + Unpin,
    mut open: Vec<Channel>,
    signals: &Signals,
) -> io::Result<()> {
    loop {
        let message = tokio::select! {
            message = from_client.next() => message.transpose().map_err(io::Error::other)?,
            () = signals.runtime_is_quiet.notified() => {
                send(&mut to_runtime, &spdy::ping()).await;
                continue;
            }
        };
        signals.activity.notify_one();
        let bytes = match message {
            Some(message @ (Message::Binary(_) | Message::Text(_))) => message.into_data(),
            Some(_) => continue,
            None => return Ok(()),
        };
        let find = |number: u8| open.iter().copied().find(|it| *it as u8 == number);
        match bytes[..] {
            [CLOSE_SIGNAL, number] => {
                if let Some(channel) = find(number) {
                    open.retain(|other| *other != channel);
                    send(&mut to_runtime, &spdy::end_of_stream(channel.stream_id())).await;
                }
            }
            [CLOSE_SIGNAL, ..] => return Err(io::Error::other("a close signal is malformed")),
            [number, ref payload @ ..] => {
                let Some(channel) = find(number) else {
                    continue;
                };
                for chunk in payload.chunks(spdy::CHUNK_BYTES) {
                    send(&mut to_runtime, &spdy::data(channel.stream_id(), chunk)).await;
                }
            }
            [] => {}
        }
    }
}

/// A write fails once the runtime has closed. Its last output may still be on the way, so the input is only discarded.
async fn send(to_runtime: &mut (impl AsyncWrite + Unpin), frame: &[u8]) {
    to_runtime.write_all(frame).await.ok();
}

fn failure_status(error: &io::Error) -> Vec<u8> {
    let message = format!("Internal error occurred: the stream to the runtime failed: {error}");
    let status = json!({"metadata": {}, "status": "Failure", "reason": "InternalError", "code": 500, "message": message});
    status.to_string().into_bytes()
}
