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

const HANGUP_CHECK_PERIOD: Duration = Duration::from_secs(5);

/// It counts against the limit on connections for as long as it is open, upgraded or not.
pub(super) struct Connection {
    stream: Arc<TcpStream>,
    _place: OwnedSemaphorePermit,
}

/// Sees a client go without reading from it. A reader sees that only behind all the input that is still unread.
#[derive(Clone, Default)]
pub(super) struct Hangup(Weak<TcpStream>);

impl Connection {
    pub(super) fn new(stream: TcpStream, place: OwnedSemaphorePermit) -> Self {
        Self {
            stream: Arc::new(stream),
            _place: place,
        }
    }

    pub(super) fn hangup(&self) -> Hangup {
        Hangup(Arc::downgrade(&self.stream))
    }
}

impl Hangup {
    pub(super) async fn wait(self) {
        loop {
            tokio::time::sleep(HANGUP_CHECK_PERIOD).await;
            let Some(stream) = self.0.upgrade() else {
                return;
            };
            // Errors are reported without being asked for.
            let mut socket = [PollFd::new(&stream, PollFlags::RDHUP)];
            if poll(&mut socket, Some(&Timespec::default())) == Ok(1) {
                return;
            }
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(cx))?;
            match self.stream.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome.map(drop)),
            }
        }
    }
}

impl AsyncWrite for Connection {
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
    async fn a_client_is_seen_to_go_though_its_input_is_unread() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let place = Arc::new(tokio::sync::Semaphore::new(1))
            .acquire_owned()
            .await
            .unwrap();
        let connection = Connection::new(listener.accept().await.unwrap().0, place);
        let has_gone = async || {
            tokio::time::timeout(100 * HANGUP_CHECK_PERIOD, connection.hangup().wait())
                .await
                .is_ok()
        };
        io::Write::write_all(&mut client, b"unread").unwrap();
        assert!(!has_gone().await);
        drop(client);
        assert!(has_gone().await);
    }
}
