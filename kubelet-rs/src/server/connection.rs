//! A client's TCP connection.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

const DISCONNECT_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Holds a permit of the connection limit for as long as it is open, even after a protocol upgrade.
pub(super) struct ClientConnection {
    stream: Arc<TcpStream>,
    _permit: OwnedSemaphorePermit,
}

/// Detects that the client has disconnected, without reading. A reader would notice only after all unread input.
#[derive(Clone, Default)]
pub(super) struct DisconnectWatcher(Weak<TcpStream>);

impl ClientConnection {
    pub(super) fn new(stream: TcpStream, permit: OwnedSemaphorePermit) -> Self {
        Self {
            stream: Arc::new(stream),
            _permit: permit,
        }
    }

    pub(super) fn disconnect_watcher(&self) -> DisconnectWatcher {
        DisconnectWatcher(Arc::downgrade(&self.stream))
    }
}

impl DisconnectWatcher {
    pub(super) async fn wait(self) {
        loop {
            tokio::time::sleep(DISCONNECT_CHECK_INTERVAL).await;
            let Some(stream) = self.0.upgrade() else {
                return;
            };
            // `poll` always reports errors too. With a zero timeout, it does not block.
            let mut socket = [PollFd::new(&stream, PollFlags::RDHUP)];
            if poll(&mut socket, Some(&Timespec::default())) == Ok(1) {
                return;
            }
        }
    }
}

impl AsyncRead for ClientConnection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(cx))?;
            match self.stream.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
                Ok(_) => return Poll::Ready(Ok(())),
            }
        }
    }
}

impl AsyncWrite for ClientConnection {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(
            &self.stream,
            rustix::net::Shutdown::Write,
        )?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_disconnect_is_detected_despite_unread_input() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let permit = Arc::new(tokio::sync::Semaphore::new(1))
            .acquire_owned()
            .await
            .unwrap();
        let connection = ClientConnection::new(listener.accept().await.unwrap().0, permit);
        let has_disconnected = async || {
            tokio::time::timeout(
                100 * DISCONNECT_CHECK_INTERVAL,
                connection.disconnect_watcher().wait(),
            )
            .await
            .is_ok()
        };
        io::Write::write_all(&mut client, b"unread").unwrap();
        assert!(!has_disconnected().await);
        drop(client);
        assert!(has_disconnected().await);
    }
}
