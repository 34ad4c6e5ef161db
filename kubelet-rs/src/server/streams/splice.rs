//! Copies bytes between a client and the runtime.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};

/// How long the client gets to close first. Closing with unread input resets the connection, which loses the
/// last output.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// Copies both ways until either side ends, or no data has moved for `idle_timeout`.
///
/// Neither protocol half-closes its connection, and the runtime keeps its side open for as long as the command runs.
pub(super) async fn splice(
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
    tokio::select! {
        outcome = input => outcome,
        outcome = output => outcome,
        error = until_idle(&activity, idle_timeout) => Err(error),
    }
}

/// Resolves once there has been no activity for `idle_timeout`. A zero timeout means never.
pub(super) async fn until_idle(activity: &Notify, idle_timeout: Duration) -> io::Error {
    if idle_timeout.is_zero() {
        return std::future::pending().await;
    }
    while timeout(idle_timeout, activity.notified()).await.is_ok() {}
    io::ErrorKind::TimedOut.into()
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
