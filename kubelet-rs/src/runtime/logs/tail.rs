//! Finds where a log's last lines begin, reading backwards.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::record::{Header, MAX_HEADER_LENGTH};

const BLOCK_SIZE: u64 = 32 << 10;

/// The offset of the last `lines` lines. A line that the runtime split into records counts once.
pub(super) fn start_of_last_lines(file: &File, lines: u64) -> io::Result<u64> {
    let length = file.metadata()?.len();
    let mut search = BackwardSearch {
        lines_wanted: lines,
        lines_seen: 0,
        record_end: None,
    };
    let mut end = length;
    while end > 0 {
        let start = end.saturating_sub(BLOCK_SIZE);
        // Read a little more, to include the header of a record that begins at the end of the block.
        let mut block = vec![0; ((end + MAX_HEADER_LENGTH as u64).min(length) - start) as usize];
        file.read_exact_at(&mut block, start)?;
        let after_newlines = (1..=(end - start) as usize)
            .rev()
            .filter(|index| block[index - 1] == b'\n');
        for index in after_newlines.chain((start == 0).then_some(0)) {
            if let Some(offset) = search.step_back(start + index as u64, &block[index..]) {
                return Ok(offset);
            }
        }
        end = start;
    }
    Ok(0)
}

struct BackwardSearch {
    lines_wanted: u64,
    lines_seen: u64,
    /// Where the next record to visit ends. `None` at first, which skips the unfinished record after the last newline.
    record_end: Option<u64>,
}

impl BackwardSearch {
    /// Visits the records from last to first. Returns the end of the first one that is not part of the wanted lines.
    fn step_back(&mut self, offset: u64, record: &[u8]) -> Option<u64> {
        let end = self.record_end.replace(offset)?;
        let header = Header::parse(&record[..record.len().min(MAX_HEADER_LENGTH)]);
        if self.lines_seen == 0 || header.is_none_or(|header| !header.is_partial) {
            self.lines_seen += 1;
        }
        (self.lines_seen > self.lines_wanted).then_some(end)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn counts_whole_lines_across_blocks() {
        let long = format!("T stdout P {}\n", "x".repeat(16_380)).repeat(5) + "T stdout F x\n";
        let lines = [
            "T stdout F first\n",
            &long,
            "T stderr F \n",
            "T stdout P no newline yet\n",
        ];
        let mut file = tempfile::tempfile().unwrap();
        write!(file, "{}T std", lines.concat()).unwrap();
        for count in 0..6 {
            let expected = lines[..lines.len().saturating_sub(count)].concat().len();
            assert_eq!(
                start_of_last_lines(&file, count as u64).unwrap(),
                expected as u64,
                "{count} lines"
            );
        }
    }
}
