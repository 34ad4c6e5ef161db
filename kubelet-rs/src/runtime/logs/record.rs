//! The CRI log format. Each record is one line: `TIMESTAMP STREAM TAGS TEXT`.

/// Far more than a timestamp, a stream and the tags take.
pub(super) const MAX_HEADER_LENGTH: usize = 96;
/// The timestamp, the stream and the tags. A space follows each.
pub(super) const HEADER_FIELDS: usize = 3;
/// The first tag is `P` for a partial line, or `F` for a full one.
const PARTIAL_TAG: char = 'P';

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LogStream {
    Stdout,
    Stderr,
}

pub(crate) struct Header<'a> {
    pub(super) timestamp: &'a str,
    pub(super) stream: LogStream,
    /// Whether the line continues in the next record.
    pub(crate) is_partial: bool,
    /// The offset in the record at which its text begins.
    pub(crate) length: usize,
}

impl<'a> Header<'a> {
    /// `record` may be cut off anywhere after the tags.
    pub(crate) fn parse(record: &'a [u8]) -> Option<Self> {
        let mut fields = record.split(|byte| *byte == b' ');
        let mut next_field = || str::from_utf8(fields.next()?).ok();
        let timestamp = next_field()?;
        let stream = next_field()?;
        let tags = next_field()?;
        Some(Self {
            timestamp,
            stream: match stream {
                "stdout" => LogStream::Stdout,
                "stderr" => LogStream::Stderr,
                _ => return None,
            },
            is_partial: tags.starts_with(PARTIAL_TAG),
            length: timestamp.len() + stream.len() + tags.len() + HEADER_FIELDS,
        })
    }
}
