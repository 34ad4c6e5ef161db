//! Turns CRI log records, which are `TIME STREAM F|P TEXT`, into what the container wrote. It holds no record's text,
//! so a line may be of any length.

use jiff::Timestamp;

/// Far more than a time, a stream and a tag take.
pub(super) const LONGEST_HEADER: usize = 96;

/// What a reader wants of a log.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub(crate) tail_lines: Option<u64>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) limit_bytes: Option<u64>,
    /// `stdout` or `stderr`, for one of them alone.
    pub(crate) stream: Option<&'static str>,
    pub(crate) timestamps: bool,
}

pub(super) struct Header<'a> {
    time: &'a str,
    stream: &'a str,
    /// The line goes on in the next record.
    pub(super) is_partial: bool,
}

impl<'a> Header<'a> {
    pub(super) fn parse(record: &'a [u8]) -> Option<Self> {
        let mut words = record
            .splitn(4, |byte| *byte == b' ')
            .map(|word| str::from_utf8(word).ok());
        let (time, stream, tags) = (words.next()??, words.next()??, words.next()??);
        matches!(stream, "stdout" | "stderr").then(|| Self {
            time,
            stream,
            is_partial: tags.starts_with('P'),
        })
    }
}

enum State {
    Header,
    Text { is_partial: bool },
    Skipping,
}

pub(super) struct Decoder {
    selection: Selection,
    state: State,
    header: Vec<u8>,
    at_line_start: bool,
}

impl Decoder {
    pub(super) fn new(selection: Selection) -> Self {
        Self {
            selection,
            state: State::Header,
            header: Vec::new(),
            at_line_start: true,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.selection.limit_bytes == Some(0)
    }

    /// Takes the next bytes of the file, cut anywhere.
    pub(super) fn decode(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        for piece in input.split_inclusive(|byte| *byte == b'\n') {
            let (piece, ends) = piece
                .strip_suffix(b"\n")
                .map_or((piece, false), |piece| (piece, true));
            let text = self.take_header(piece, &mut output);
            if let State::Text { is_partial } = self.state {
                output.extend_from_slice(text);
                self.at_line_start = ends && !is_partial;
                output.extend(self.at_line_start.then_some(b'\n'));
            }
            if ends {
                self.state = State::Header;
                self.header.clear();
            }
        }
        if let Some(room) = &mut self.selection.limit_bytes {
            output.truncate(usize::try_from(*room).unwrap_or(usize::MAX));
            *room -= output.len() as u64;
        }
        output
    }

    /// Returns what follows the header.
    fn take_header<'a>(&mut self, mut piece: &'a [u8], output: &mut Vec<u8>) -> &'a [u8] {
        while let (State::Header, Some(word)) = (
            &self.state,
            piece.split_inclusive(|byte| *byte == b' ').next(),
        ) {
            piece = &piece[word.len()..];
            if self.header.len() + word.len() > LONGEST_HEADER {
                self.state = State::Skipping;
                break;
            }
            self.header.extend_from_slice(word);
            if self.header.iter().filter(|byte| **byte == b' ').count() == 3 {
                self.state = self.begin_record(output);
            }
        }
        piece
    }

    fn begin_record(&self, output: &mut Vec<u8>) -> State {
        let Selection {
            since,
            stream,
            timestamps,
            ..
        } = &self.selection;
        let wanted = |header: &Header<'_>| {
            stream.is_none_or(|stream| stream == header.stream)
                && since.is_none_or(|since| {
                    header
                        .time
                        .parse()
                        .is_ok_and(|time: Timestamp| time >= since)
                })
        };
        let Some(header) = Header::parse(&self.header).filter(wanted) else {
            return State::Skipping;
        };
        if *timestamps && self.at_line_start {
            output.extend_from_slice(with_nine_digits(header.time).as_bytes());
        }
        State::Text {
            is_partial: header.is_partial,
        }
    }
}

/// The runtime drops a fraction's trailing zeros, and upstream puts them back.
fn with_nine_digits(time: &str) -> String {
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

    fn decoded(selection: Selection) -> String {
        String::from_utf8(Decoder::new(selection).decode(LOG.as_bytes())).unwrap()
    }

    #[test]
    fn joins_partial_lines_and_applies_each_option() {
        let all = Selection::default;
        assert_eq!(decoded(all()), "one  two\na b\n\n");
        assert_eq!(
            decoded(Selection {
                limit_bytes: Some(5),
                ..all()
            }),
            "one  "
        );
        assert_eq!(
            decoded(Selection {
                stream: Some("stderr"),
                ..all()
            }),
            "a b\n"
        );
        assert_eq!(
            decoded(Selection {
                since: "2026-01-01T00:00:02Z".parse().ok(),
                ..all()
            }),
            "a b\n\n"
        );
        let stamped = "2026-01-01T00:00:01.500000000Z one  two\n2026-01-01T00:00:02.000000000Z a b\n\
                       2026-01-01T01:00:04.000000000+01:00 \n";
        assert_eq!(
            decoded(Selection {
                timestamps: true,
                ..all()
            }),
            stamped
        );
    }

    proptest! {
        #[test]
        fn it_does_not_matter_where_reads_end(size in 1..LOG.len(), noise in "[ a-z\n]{0,300}") {
            let (log, selection) = (format!("{noise}\n{LOG}"), Selection { timestamps: true, ..Default::default() });
            let mut decoder = Decoder::new(selection.clone());
            let pieces: Vec<u8> = log.as_bytes().chunks(size).flat_map(|chunk| decoder.decode(chunk)).collect();
            prop_assert_eq!(pieces, decoded(selection).into_bytes());
        }
    }
}
