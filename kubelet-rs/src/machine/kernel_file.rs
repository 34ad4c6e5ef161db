//! Reads the small files in which the kernel and the OS describe the machine.

use std::path::Path;

/// Returns an empty string if the file is missing or unreadable. Blocks.
pub(super) fn read_trimmed(path: impl AsRef<Path>) -> String {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.trim().to_owned()
}
