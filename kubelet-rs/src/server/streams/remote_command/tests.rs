use tokio::io::{AsyncReadExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use tokio_tungstenite::tungstenite::protocol::Role;

use super::*;

const PIPE_BYTES: usize = 4096;
const IDLE_TIMEOUT: Duration = Duration::from_secs(100);
const STDIN: StreamId = 1;
const STDOUT: StreamId = 3;
const ERROR: StreamId = 7;

struct Peers {
    client: WebSocketStream<DuplexStream>,
    runtime: DuplexStream,
}

impl Peers {
    async fn receive(&mut self) -> Vec<u8> {
        let message = self.client.next().await.unwrap().unwrap();
        message.into_data().into()
    }

    async fn expect_frame(&mut self, expected: Vec<u8>) {
        let mut frame = vec![0; expected.len()];
        self.runtime.read_exact(&mut frame).await.unwrap();
        assert_eq!(frame, expected);
    }
}

/// Plays both peers of a command with stdin and stdout, from the moment that its streams are open.
async fn with_peers(play: impl AsyncFnOnce(Peers)) -> io::Result<()> {
    let (client, near) = duplex(PIPE_BYTES);
    let (far, runtime) = duplex(PIPE_BYTES);
    let client = WebSocketStream::from_raw_socket(client, Role::Client, None).await;
    let options = StreamOptions {
        stdin: true,
        stdout: true,
        stderr: false,
        tty: false,
    };
    let peers = async {
        let mut peers = Peers { client, runtime };
        assert_eq!(peers.receive().await, [1]);
        let streams = [(STDIN, "stdin"), (STDOUT, "stdout"), (ERROR, "error")];
        peers
            .expect_frame(spdy::open_streams(streams).unwrap())
            .await;
        let replies = streams.map(|(id, _)| spdy::server::accept(id)).concat();
        peers.runtime.write_all(&replies).await.unwrap();
        play(peers).await;
    };
    let translation = translate(websocket::open(near).await, far, options, IDLE_TIMEOUT);
    tokio::join!(translation, peers).0
}

#[tokio::test(start_paused = true)]
async fn only_open_input_channels_reach_the_runtime() {
    let outcome = with_peers(async |mut peers| {
        let messages: [&[u8]; _] = [
            b"",
            b"\x01out",
            b"\x04size",
            b"\x09",
            b"\0in",
            b"\xff\0",
            b"\xff\0",
            b"\0late",
        ];
        for message in messages {
            peers.client.send(Message::binary(message)).await.unwrap();
        }
        peers.expect_frame(spdy::data(STDIN, b"in")).await;
        peers.expect_frame(spdy::end_of_stream(STDIN)).await;
        peers.expect_frame(spdy::ping()).await;
        peers.client.close(None).await.unwrap();
        assert_eq!(peers.runtime.read(&mut [0]).await.unwrap(), 0);
    });
    outcome.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_holds_its_writer_back_and_loses_nothing() {
    let outcome = with_peers(async |mut peers| {
        let chunk = [b'x'; 1000];
        let frame = spdy::data(STDOUT, &chunk);
        let mut written = 0;
        // The timeout falls within a frame, so what is left of that is written afterwards.
        while let Ok(count) = timeout(
            3 * PING_INTERVAL,
            peers.runtime.write(&frame[written % frame.len()..]),
        )
        .await
        {
            written += count.unwrap();
            assert!(written < 2 * spdy::CHUNK_BYTES);
        }
        let rest = [&frame[written % frame.len()..], &spdy::data(ERROR, b"{}")].concat();
        let finish = async {
            let ping = timeout(Duration::ZERO, peers.runtime.read_u8()).await;
            assert!(ping.is_err(), "a runtime with output to send is not pinged");
            peers.runtime.write_all(&rest).await.unwrap();
            peers.runtime.shutdown().await.unwrap();
        };
        let read_all = peers
            .client
            .map(Result::unwrap)
            .take(written / frame.len() + 3);
        let (messages, ()) = tokio::join!(read_all.collect::<Vec<_>>(), finish);
        let (output, end) = messages.split_at(messages.len() - 2);
        assert!(
            output
                .iter()
                .all(|it| *it == Channel::Stdout.message(&chunk))
        );
        assert_eq!(
            end,
            [Channel::Error.message(b"{}"), websocket::NORMAL_CLOSURE]
        );
    });
    // The client left without answering the close.
    outcome.await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_runtime_that_ends_with_no_status_is_a_failure() {
    let outcome = with_peers(async |mut peers| {
        let resets = [STDOUT, ERROR].map(spdy::server::reset).concat();
        peers.runtime.write_all(&resets).await.unwrap();
        let message = peers.receive().await;
        let status: serde_json::Value = serde_json::from_slice(&message[1..]).unwrap();
        assert_eq!((message[0], &status["status"]), (3, &json!("Failure")));
        sleep(2 * CLOSE_TIMEOUT).await;
    });
    assert_eq!(outcome.await.unwrap_err().kind(), io::ErrorKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn a_clients_pings_are_answered_and_keep_the_stream_open() {
    let start = Instant::now();
    let outcome = with_peers(async |mut peers| {
        sleep(IDLE_TIMEOUT / 2).await;
        peers.client.send(Message::Ping("id".into())).await.unwrap();
        assert_eq!(peers.receive().await, b"id");
        peers.runtime.read_to_end(&mut Vec::new()).await.unwrap();
    });
    assert_eq!(outcome.await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(start.elapsed(), IDLE_TIMEOUT / 2 + IDLE_TIMEOUT);
}
