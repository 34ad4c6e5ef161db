//! Calls to systemd through its own socket, since a node need not have a D-Bus daemon.
//!
//! zbus encodes the call but cannot read the answer: on this socket systemd signs its messages with a well-known name,
//! which zbus refuses. So the little that matters of an answer is read here.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use zbus::{DynamicType, Message};

const SOCKET: &str = "/run/systemd/private";
const PATIENCE: Duration = Duration::from_secs(30);
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{SOCKET}: {0}")]
    Socket(#[from] io::Error),
    #[error("{message}")]
    Refused { header: String, message: String },
}

impl Error {
    pub(crate) fn is(&self, name: &str) -> bool {
        matches!(self, Self::Refused { header, .. } if header.contains(&format!("org.freedesktop.systemd1.{name}\0")))
    }
}

/// A connection per call: one that stays open is sent every unit's every change, and dies when systemd is upgraded.
pub(crate) async fn call(
    method: &str,
    arguments: &(impl serde::Serialize + DynamicType),
) -> Result<(), Error> {
    let request = Message::method_call("/org/freedesktop/systemd1", method)
        .interface("org.freedesktop.systemd1.Manager");
    let request = request.build(arguments).map_err(io::Error::other)?;
    tokio::time::timeout(PATIENCE, exchange(request.data()))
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
        let mut fixed = [[0; 4]; 4];
        socket.read_exact(fixed.as_flattened_mut()).await?;
        let [[_, kind, _, _], body_length, _, fields_length] = fixed;
        let mut fields = vec![0; (u32::from_ne_bytes(fields_length) as usize).next_multiple_of(8)];
        let mut body = vec![0; u32::from_ne_bytes(body_length) as usize];
        socket.read_exact(&mut fields).await?;
        socket.read_exact(&mut body).await?;
        match kind {
            METHOD_RETURN => return Ok(()),
            ERROR => {
                // The body is a string after its length.
                let message = String::from_utf8_lossy(body.get(4..).unwrap_or_default())
                    .trim_end_matches('\0')
                    .to_owned();
                return Err(Error::Refused {
                    header: String::from_utf8_lossy(&fields).into_owned(),
                    message,
                });
            }
            _signal => {}
        }
    }
}
