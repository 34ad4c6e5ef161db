//! Calls systemd through its private socket, since a node need not have a D-Bus daemon.
//!
//! zbus encodes the call but cannot parse the reply: on this socket systemd gives a well-known name as the sender,
//! which zbus rejects. So this module parses the few parts of a reply that it needs.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use zbus::{DynamicType, Message};

const SOCKET: &str = "/run/systemd/private";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MESSAGE_TYPE_METHOD_RETURN: u8 = 2;
const MESSAGE_TYPE_ERROR: u8 = 3;
/// A D-Bus header is padded to a multiple of this.
const HEADER_ALIGNMENT: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{SOCKET}: {0}")]
    Socket(#[from] io::Error),
    #[error("{message}")]
    UnitExists { message: String },
    #[error("{message}")]
    NoSuchUnit { message: String },
    /// Any other error reply.
    #[error("{message}")]
    Refused { message: String },
}

impl Error {
    /// The error's name is one of the header's fields. The body is its message, after the message's length.
    fn from_reply(header_fields: &[u8], body: &[u8]) -> Self {
        let text = body.get(size_of::<u32>()..).unwrap_or_default();
        let message = String::from_utf8_lossy(text)
            .trim_end_matches('\0')
            .to_owned();
        let header_fields = String::from_utf8_lossy(header_fields);
        if header_fields.contains("org.freedesktop.systemd1.UnitExists\0") {
            Self::UnitExists { message }
        } else if header_fields.contains("org.freedesktop.systemd1.NoSuchUnit\0") {
            Self::NoSuchUnit { message }
        } else {
            Self::Refused { message }
        }
    }
}

/// Calls a method of systemd's manager on a new connection. A lasting connection would receive a signal for every
/// change of every unit, and would break when systemd is upgraded.
pub(crate) async fn call(
    method: &str,
    arguments: &(impl serde::Serialize + DynamicType),
) -> Result<(), Error> {
    let request = Message::method_call("/org/freedesktop/systemd1", method)
        .interface("org.freedesktop.systemd1.Manager");
    let request = request.build(arguments).map_err(io::Error::other)?;
    tokio::time::timeout(CALL_TIMEOUT, exchange(request.data()))
        .await
        .map_err(io::Error::from)?
}

async fn exchange(request: &[u8]) -> Result<(), Error> {
    let mut socket = BufReader::new(UnixStream::connect(SOCKET).await?);
    // 30 is root's user ID, "0", in hexadecimal.
    socket.write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n").await?;
    let mut greeting = String::new();
    socket.read_line(&mut greeting).await?;
    if !greeting.starts_with("OK ") {
        return Err(
            io::Error::other(format!("systemd answered {greeting:?} to our credentials")).into(),
        );
    }
    socket.write_all(request).await?;
    loop {
        // Byte order, type, flags and version; the body's length; a serial number; the length of the header's fields.
        let mut fixed_header = [[0; 4]; 4];
        socket.read_exact(fixed_header.as_flattened_mut()).await?;
        let [[_, message_type, _, _], body_length, _, fields_length] = fixed_header;
        let mut fields = vec![
            0;
            (u32::from_ne_bytes(fields_length) as usize)
                .next_multiple_of(HEADER_ALIGNMENT)
        ];
        let mut body = vec![0; u32::from_ne_bytes(body_length) as usize];
        socket.read_exact(&mut fields).await?;
        socket.read_exact(&mut body).await?;
        match message_type {
            MESSAGE_TYPE_METHOD_RETURN => return Ok(()),
            MESSAGE_TYPE_ERROR => return Err(Error::from_reply(&fields, &body)),
            _signal => {}
        }
    }
}
