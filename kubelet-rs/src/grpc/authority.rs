//! Removes the `:authority` header from incoming requests. Go clients put the socket's path there, which h2 rejects.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PREFACE_LENGTH: usize = 24;
/// HTTP/2's default, which our server does not raise. It also limits the size of a request's headers.
const MAX_FRAME_SIZE: usize = 16 << 10;
/// The stream dependency and weight that precede the header block when `PRIORITY` is set.
const PRIORITY_LENGTH: usize = 5;

// Frame types.
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

// Frame flags.
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

struct Frame {
    kind: u8,
    flags: u8,
    stream_id: u32,
    payload: Vec<u8>,
}

/// Copies a client's side of a connection until either end fails or closes.
pub(super) async fn strip(
    mut client: impl AsyncRead + Unpin,
    mut server: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let mut encoder = loona_hpack::Encoder::new();
    let mut decoder = loona_hpack::Decoder::new();
    decoder.set_max_allowed_table_size(MAX_FRAME_SIZE);
    loop {
        let mut frame = Frame::read(&mut client).await?;
        if frame.kind == HEADERS {
            let mut block = frame
                .header_block()
                .ok_or(io::ErrorKind::InvalidData)?
                .to_vec();
            let mut last_flags = frame.flags;
            while last_flags & END_HEADERS == 0 {
                let next = Frame::read(&mut client).await?;
                if next.kind != CONTINUATION || block.len() > MAX_FRAME_SIZE {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                block.extend(next.payload);
                last_flags = next.flags;
            }
            let headers = decoder
                .decode(&block)
                .map_err(|_| io::ErrorKind::InvalidData)?;
            let kept = headers.iter().filter(|(name, _)| name != b":authority");
            frame.payload = encoder.encode(kept.map(|(name, value)| (&name[..], &value[..])));
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        frame.write(&mut server).await?;
    }
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        // The first word holds a 24-bit length and an 8-bit type.
        let length_and_kind = from.read_u32().await?;
        let flags = from.read_u8().await?;
        let stream_id = from.read_u32().await?;
        let length = (length_and_kind >> u8::BITS) as usize;
        if length > MAX_FRAME_SIZE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self {
            kind: length_and_kind as u8,
            flags,
            stream_id,
            payload,
        })
    }

    async fn write(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let length_and_kind = (self.payload.len() as u32) << u8::BITS | u32::from(self.kind);
        to.write_u32(length_and_kind).await?;
        to.write_u8(self.flags).await?;
        to.write_u32(self.stream_id).await?;
        to.write_all(&self.payload).await
    }

    /// The payload of a `HEADERS` frame without its padding and priority.
    fn header_block(&self) -> Option<&[u8]> {
        let (padding, rest) = if self.flags & PADDED == 0 {
            (&0, &self.payload[..])
        } else {
            self.payload.split_first()?
        };
        let priority = if self.flags & PRIORITY == 0 {
            0
        } else {
            PRIORITY_LENGTH
        };
        rest.get(priority..rest.len().checked_sub(usize::from(*padding))?)
    }
}
