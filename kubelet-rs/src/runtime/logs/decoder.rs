//! Turns a stream of CRI log records into the container's output. It buffers only a record's header, so a line may be
//! of any length.

use jiff::Timestamp;

use super::record::{HEADER_FIELDS, Header, LogStream, MAX_HEADER_LENGTH};

/// The options of a log request, as in `PodLogOptions`.
#[derive(Clone, Debug, Default)]
pub(crate) struct LogOptions {
    pub(crate) tail_lines: Option<u64>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) limit_bytes: Option<u64>,
    /// `None` selects both streams.
    pub(crate) stream: Option<LogStream>,
    pub(crate) timestamps: bool,
}

/// The part of a record that the next byte belongs to.
enum State {
    Header,
    Text {
        is_partial: bool,
    },
    /// The rest of a record that is malformed or not selected.
    Skipping,
}

pub(super) struct Decoder {
    /// Its `limit_bytes` counts down as output is produced.
    options: LogOptions,
    state: State,
    header: Vec<u8>,
    at_line_start: bool,
}

impl Decoder {
    pub(super) fn new(options: LogOptions) -> Self {
        Self {
            options,
            state: State::Header,
            header: Vec::new(),
            at_line_start: true,
        }
    }

    pub(super) fn has_reached_limit(&self) -> bool {
        self.options.limit_bytes == Some(0)
    }

    /// Decodes the next bytes of the file. They may begin and end in the middle of a record.
    pub(super) fn decode(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        for piece in input.split_inclusive(|byte| *byte == b'\n') {
            let (piece, ends_record) = piece
                .strip_suffix(b"\n")
                .map_or((piece, false), |piece| (piece, true));
            let text = self.take_header(piece, &mut output);
            if let State::Text { is_partial } = self.state {
                output.extend_from_slice(text);
                self.at_line_start = ends_record && !is_partial;
                output.extend(self.at_line_start.then_some(b'\n'));
            }
            if ends_record {
                self.state = State::Header;
                self.header.clear();
            }
        }
        if let Some(remaining) = &mut self.options.limit_bytes {
            output.truncate(usize::try_from(*remaining).unwrap_or(usize::MAX));
            *remaining -= output.len() as u64;
        }
        output
    }

    /// Consumes the part of `piece` that belongs to the record's header, and returns the rest.
    fn take_header<'a>(&mut self, mut piece: &'a [u8], output: &mut Vec<u8>) -> &'a [u8] {
        while let State::Header = self.state
            && let Some(field) = piece.split_inclusive(|byte| *byte == b' ').next()
        {
            piece = &piece[field.len()..];
            if self.header.len() + field.len() > MAX_HEADER_LENGTH {
                self.state = State::Skipping;
                break;
            }
            self.header.extend_from_slice(field);
            if self.header.iter().filter(|byte| **byte == b' ').count() == HEADER_FIELDS {
                self.state = self.begin_record(output);
            }
        }
        piece
    }

    fn begin_record(&self, output: &mut Vec<u8>) -> State {
        let LogOptions {
            since,
            stream,
            timestamps,
            ..
        } = &self.options;
        let is_selected = |header: &Header<'_>| {
            stream.is_none_or(|stream| stream == header.stream)
                && since.is_none_or(|since| {
                    header
                        .timestamp
                        .parse()
                        .is_ok_and(|time: Timestamp| time >= since)
                })
        };
        let Some(header) = Header::parse(&self.header).filter(is_selected) else {
            return State::Skipping;
        };
        if *timestamps && self.at_line_start {
            output.extend_from_slice(with_nanoseconds(header.timestamp).as_bytes());
        }
        State::Text {
            is_partial: header.is_partial,
        }
    }
}

/// Pads the fraction of a second to nine digits, as upstream does, and appends a space.
fn with_nanoseconds(time: &str) -> String {
    let (seconds, rest) = time
        .split_at_checked("2006-01-02T15:04:05".len())
        .unwrap_or((time, ""));
    let rest = rest.trim_start_matches('.');
    let (fraction, zone) = rest.split_at(
        rest.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(rest.len()),
    );
    format!("{seconds}.{fraction:0<9}{zone} ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LOG: &str = "2026-01-01T00:00:01.5Z stdout F one  two\n\
                       not a record\n\
                       2026-01-01T00:00:02Z stderr P a \n\
                       2026-01-01T00:00:03.123456789Z stderr F b\n\
                       2026-01-01T01:00:04+01:00 stdout F \n";

    fn decoded(options: LogOptions) -> String {
        String::from_utf8(Decoder::new(options).decode(LOG.as_bytes())).unwrap()
    }

    #[test]
    fn joins_partial_lines_and_applies_each_option() {
        let all = LogOptions::default;
        assert_eq!(decoded(all()), "one  two\na b\n\n");
        assert_eq!(
            decoded(LogOptions {
                limit_bytes: Some(5),
                ..all()
            }),
            "one  "
        );
        assert_eq!(
            decoded(LogOptions {
                stream: Some(LogStream::Stderr),
                ..all()
            }),
            "a b\n"
        );
        assert_eq!(
            decoded(LogOptions {
                since: "2026-01-01T00:00:02Z".parse().ok(),
                ..all()
            }),
            "a b\n\n"
        );
        let stamped = "2026-01-01T00:00:01.500000000Z one  two\n2026-01-01T00:00:02.000000000Z a b\n\
                       2026-01-01T01:00:04.000000000+01:00 \n";
        assert_eq!(
            decoded(LogOptions {
                timestamps: true,
                ..all()
            }),
            stamped
        );
    }

    proptest! {
        #[test]
        fn the_output_does_not_depend_on_chunk_boundaries(size in 1..LOG.len(), noise in "[ a-z\n]{0,300}") {
            let log = format!("{noise}\n{LOG}");
            let options = LogOptions { timestamps: true, ..Default::default() };
            let mut decoder = Decoder::new(options.clone());
            let pieces: Vec<u8> = log.as_bytes().chunks(size).flat_map(|chunk| decoder.decode(chunk)).collect();
            prop_assert_eq!(pieces, decoded(options).into_bytes());
        }
    }
}
