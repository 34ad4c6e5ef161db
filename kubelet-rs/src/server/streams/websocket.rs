//! The server's side of a WebSocket.

use std::io;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use futures::future::ready;
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use crate::server::request::HttpError;

/// Upstream's limit. kubectl's messages have at most 32 KiB, but some libraries send a whole input as one.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const READ_BUFFER_BYTES: usize = 32 << 10;
/// Writers wait for each message to be sent, so only the answers to a flood of pings can fill this.
const MAX_UNSENT_BYTES: usize = 256 << 10;

/// Go's clients take a close with any other code, or with none, for an error.
pub(super) const NORMAL_CLOSURE: Message = Message::Close(Some(CloseFrame {
    code: CloseCode::Normal,
    reason: tokio_tungstenite::tungstenite::Utf8Bytes::from_static(""),
}));

/// The protocols in a request for a WebSocket. Any other request has none.
pub(super) fn offered_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let has = |name, token: &str| tokens(headers, name).any(|it| it.eq_ignore_ascii_case(token));
    let is_websocket = has(header::CONNECTION, "upgrade") && has(header::UPGRADE, "websocket");
    tokens(headers, header::SEC_WEBSOCKET_PROTOCOL).filter(move |_| is_websocket)
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter();
    values
        .filter_map(|value| value.to_str().ok())
        .flat_map(component::flags::split_list)
}

/// A valid request for a WebSocket, which has not been answered yet.
pub(super) struct Handshake {
    accept_key: String,
}

impl Handshake {
    pub(super) fn of(request: &Request) -> Result<Self, HttpError> {
        let headers = request.headers();
        let is_current = tokens(headers, header::SEC_WEBSOCKET_VERSION).any(|it| it == "13");
        match headers.get(header::SEC_WEBSOCKET_KEY) {
            Some(key) if is_current && request.method() == Method::GET => Ok(Self {
                accept_key: derive_accept_key(key.as_bytes()),
            }),
            _ => Err(HttpError::bad_request(
                "a WebSocket needs GET, Sec-WebSocket-Key and Sec-WebSocket-Version 13",
            )),
        }
    }

    pub(super) fn accept(self, protocol: &str) -> Result<Response, HttpError> {
        Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_ACCEPT, self.accept_key)
            .header(header::SEC_WEBSOCKET_PROTOCOL, protocol)
            .body(Body::empty())
            .map_err(HttpError::internal)
    }
}

/// Takes over a connection whose handshake is done. Pings are answered whenever the socket is read.
pub(super) async fn open<S: AsyncRead + AsyncWrite + Unpin>(connection: S) -> WebSocketStream<S> {
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(MAX_UNSENT_BYTES)
        .max_frame_size(Some(MAX_MESSAGE_BYTES))
        .max_message_size(Some(MAX_MESSAGE_BYTES));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await
}

/// The socket's binary messages as one stream of bytes.
pub(super) fn as_bytes(
    socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (sink, messages) = socket.split();
    let payloads = messages
        .map_err(io::Error::other)
        .try_filter(|message| ready(message.is_binary()))
        .map_ok(Message::into_data);
    let sink = sink
        .sink_map_err(io::Error::other)
        .with(|bytes: Bytes| ready(io::Result::Ok(Message::Binary(bytes))));
    let writer = SinkWriter::new(CopyToBytes::new(sink));
    tokio::io::join(StreamReader::new(payloads), writer)
}
