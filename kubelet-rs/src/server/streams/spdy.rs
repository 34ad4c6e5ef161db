//! As much of a SPDY/3.1 client as exec and attach need. Kubernetes' SPDY has no flow control: TCP holds back all of
//! a connection's streams together.

use std::io::{self, Write};

use bytes::{BufMut, Bytes};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

pub(super) type StreamId = u32;

/// The most that is read or written at once. A frame may have up to 16 MiB.
pub(super) const CHUNK_BYTES: usize = 32 << 10;

/// The control bit and the version, in the upper half of a control frame's first word.
const CONTROL_V3: u32 = 0x8003_0000;
const CONTROL_BIT: u32 = 1 << 31;
const SYN_STREAM: u32 = CONTROL_V3 | 1;
const SYN_REPLY: u32 = CONTROL_V3 | 2;
const RST_STREAM: u32 = CONTROL_V3 | 3;
const PING: u32 = CONTROL_V3 | 6;
const GOAWAY: u32 = CONTROL_V3 | 7;
const FLAG_FIN: u8 = 1;
const LENGTH_MASK: u32 = 0x00ff_ffff;

fn frame(first_word: u32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(8 + payload.len());
    frame.put_u32(first_word);
    frame.put_u8(flags);
    frame.put_uint(payload.len() as u64, 3);
    frame.put_slice(payload);
    frame
}

/// The frames that open all of a connection's streams, each with its `streamType` header.
pub(super) fn open_streams<'a>(
    streams: impl IntoIterator<Item = (StreamId, &'a str)>,
) -> io::Result<Vec<u8>> {
    // All headers share one zlib stream. Using SPDY's dictionary is up to the sender.
    let mut headers = ZlibEncoder::new(Vec::new(), Compression::none());
    let mut frames = Vec::new();
    for (id, stream_type) in streams {
        let header_count = 1_u32;
        headers.write_all(&header_count.to_be_bytes())?;
        for text in ["streamtype", stream_type] {
            headers.write_all(&(text.len() as u32).to_be_bytes())?;
            headers.write_all(text.as_bytes())?;
        }
        headers.flush()?;
        let mut payload = id.to_be_bytes().to_vec();
        // No associated stream, priority or credential slot.
        payload.put_bytes(0, 6);
        payload.append(headers.get_mut());
        frames.extend(frame(SYN_STREAM, 0, &payload));
    }
    Ok(frames)
}

/// `chunk` has at most [`CHUNK_BYTES`].
pub(super) fn data(stream: StreamId, chunk: &[u8]) -> Vec<u8> {
    frame(stream, 0, chunk)
}

pub(super) fn end_of_stream(stream: StreamId) -> Vec<u8> {
    frame(stream, FLAG_FIN, &[])
}

pub(super) fn ping() -> Vec<u8> {
    // A client's IDs are odd.
    frame(PING, 0, &1_u32.to_be_bytes())
}

#[derive(Debug, PartialEq)]
pub(super) enum Event {
    /// The server has accepted a stream.
    Accepted,
    Data(StreamId, Bytes),
    /// The server has closed or reset this stream.
    Ended(StreamId),
    /// The server has closed the connection, or is about to.
    Closed,
    /// A frame that needs no action, such as the answer to a ping.
    Other,
}

pub(super) struct Reader<R> {
    connection: BufReader<R>,
    /// The data frame that is being handed out.
    unfinished: Option<DataFrame>,
}

struct DataFrame {
    stream: StreamId,
    unread: usize,
    is_last: bool,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub(super) fn new(connection: R) -> Self {
        Self {
            connection: BufReader::new(connection),
            unfinished: None,
        }
    }

    /// Waits until the server has sent something. Unlike [`Self::next`], it may be cancelled.
    pub(super) async fn readable(&mut self) -> io::Result<()> {
        if self.unfinished.is_none() {
            self.connection.fill_buf().await?;
        }
        Ok(())
    }

    pub(super) async fn next(&mut self) -> io::Result<Event> {
        if let Some(frame) = self.unfinished.take() {
            return self.read_data(frame).await;
        }
        if self.connection.fill_buf().await?.is_empty() {
            return Ok(Event::Closed);
        }
        let first_word = self.connection.read_u32().await?;
        let second_word = self.connection.read_u32().await?;
        let length = second_word & LENGTH_MASK;
        if first_word & CONTROL_BIT != 0 {
            return self.read_control(first_word, length).await;
        }
        let frame = DataFrame {
            stream: first_word,
            unread: length as usize,
            is_last: second_word.to_be_bytes()[0] & FLAG_FIN != 0,
        };
        self.read_data(frame).await
    }

    async fn read_data(&mut self, mut frame: DataFrame) -> io::Result<Event> {
        let stream = frame.stream;
        if frame.unread == 0 && frame.is_last {
            return Ok(Event::Ended(stream));
        }
        let mut chunk = vec![0; frame.unread.min(CHUNK_BYTES)];
        self.connection.read_exact(&mut chunk).await?;
        frame.unread -= chunk.len();
        self.unfinished = Some(frame).filter(|frame| frame.unread > 0 || frame.is_last);
        Ok(Event::Data(stream, chunk.into()))
    }

    /// Replies carry no header that matters, so they are never decompressed.
    async fn read_control(&mut self, kind: u32, length: u32) -> io::Result<Event> {
        let mut payload = (&mut self.connection).take(length.into());
        let event = match kind {
            SYN_REPLY => Event::Accepted,
            RST_STREAM => Event::Ended(payload.read_u32().await?),
            GOAWAY => Event::Closed,
            _ => Event::Other,
        };
        tokio::io::copy_buf(&mut payload, &mut tokio::io::sink()).await?;
        Ok(event)
    }
}

/// The frames of a server, for tests.
#[cfg(test)]
pub(super) mod server {
    use super::*;

    pub(in crate::server::streams) fn accept(stream: StreamId) -> Vec<u8> {
        let payload = [&stream.to_be_bytes()[..], b"headers"].concat();
        frame(SYN_REPLY, 0, &payload)
    }

    pub(in crate::server::streams) fn reset(stream: StreamId) -> Vec<u8> {
        let cancel = 5_u32;
        frame(
            RST_STREAM,
            0,
            [stream, cancel].map(u32::to_be_bytes).as_flattened(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_frame_is_handed_out_in_chunks_before_its_end() {
        let long = frame(3, FLAG_FIN, &vec![7; CHUNK_BYTES + 1]);
        let frames = [server::accept(3), ping(), long, server::reset(1)].concat();
        let mut reader = Reader::new(&frames[..]);
        for expected in [
            Event::Accepted,
            Event::Other,
            Event::Data(3, vec![7; CHUNK_BYTES].into()),
            Event::Data(3, vec![7].into()),
            Event::Ended(3),
            Event::Ended(1),
            Event::Closed,
        ] {
            assert_eq!(reader.next().await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_frame_that_is_cut_short_is_an_error() {
        let frame = data(1, b"output");
        for length in 1..frame.len() {
            assert!(Reader::new(&frame[..length]).next().await.is_err());
        }
    }
}
