//! Go clients send a socket's path as the `:authority`, which h2 refuses. This takes that header out on the way in.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PREFACE_LENGTH: usize = 24;
/// HTTP/2's default, which our server does not raise. It also bounds a request's headers.
const LARGEST_FRAME: usize = 16 << 10;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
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
    let (mut decoder, mut encoder) = (loona_hpack::Decoder::new(), loona_hpack::Encoder::new());
    decoder.set_max_allowed_table_size(LARGEST_FRAME);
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
                if next.kind != CONTINUATION || block.len() > LARGEST_FRAME {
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
        server
            .write_u32((frame.payload.len() as u32) << 8 | u32::from(frame.kind))
            .await?;
        server.write_u8(frame.flags).await?;
        server.write_u32(frame.stream).await?;
        server.write_all(&frame.payload).await?;
    }
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let (length_and_kind, flags, stream) = (
            from.read_u32().await?,
            from.read_u8().await?,
            from.read_u32().await?,
        );
        let length = (length_and_kind >> 8) as usize;
        if length > LARGEST_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self {
            kind: length_and_kind as u8,
            flags,
            stream,
            payload,
        })
    }

    fn header_block(&self) -> Option<&[u8]> {
        let (padding, rest) = if self.flags & PADDED == 0 {
            (&0, &self.payload[..])
        } else {
            self.payload.split_first()?
        };
        let priority = if self.flags & PRIORITY == 0 { 0 } else { 5 };
        rest.get(priority..rest.len().checked_sub(usize::from(*padding))?)
    }
}
