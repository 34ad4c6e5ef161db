//! Reads and parses the text files of procfs and cgroupfs.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::{FromStr, Lines};

const INITIAL_CAPACITY: usize = 4096;

/// The contents of a kernel file. A file that cannot be read counts as empty.
pub(super) struct KernelFile(String);

impl KernelFile {
    pub(super) fn read(path: impl AsRef<Path>) -> Self {
        let mut text = String::with_capacity(INITIAL_CAPACITY);
        // These files report no useful size, and `take` saves the system calls that would ask for it.
        File::open(path)
            .and_then(|file| file.take(u64::MAX).read_to_string(&mut text))
            .ok();
        Self(text)
    }

    pub(super) fn text(&self) -> &str {
        &self.0
    }

    pub(super) fn lines(&self) -> Lines<'_> {
        self.0.lines()
    }

    /// The value of a file that holds a single number.
    pub(super) fn number(&self) -> Option<u64> {
        self.0.trim().parse().ok()
    }

    /// The number on the line `KEY NUMBER`, or zero if there is no such line.
    pub(super) fn get(&self, key: &str) -> u64 {
        self.line_after(key)
            .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
            .unwrap_or(0)
    }

    /// The rest of the line that starts with `key` and a space.
    pub(super) fn line_after(&self, key: &str) -> Option<&str> {
        self.lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))
    }
}

/// The value of `KEY=VALUE` in a line of a nested keyed file, such as `io.stat`.
pub(super) fn nested_value<T: FromStr + Default>(line: &str, key: &str) -> T {
    line.split(' ')
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
        .unwrap_or_default()
}
