//! What a container said as it ended.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::cri::{ContainerState, ContainerStatus};
use super::labels;

const LONGEST_MESSAGE: u64 = 4096;
const LOG_LINES: usize = 80;
const LOG_BYTES: usize = 2048;
/// Holds [`LOG_BYTES`] of text or [`LOG_LINES`] lines, with each record's time and stream, and a record cut in two.
const LOG_WINDOW: u64 = 64 << 10;

/// The runtime's message, followed by the termination message or, by the container's policy, the end of its log.
pub(super) async fn message(status: &ContainerStatus) -> String {
    if status.state() != ContainerState::ContainerExited {
        return status.message.clone();
    }
    let file = file(status);
    let policy = status.annotations.get(labels::TERMINATION_MESSAGE_POLICY);
    let falls_back =
        policy.is_some_and(|policy| policy == "FallbackToLogsOnError") && status.exit_code != 0;
    let log = falls_back.then(|| status.log_path.clone());
    let read = move || {
        let written = file
            .and_then(|file| tail(file, LONGEST_MESSAGE).ok())
            .filter(|text| !text.is_empty());
        written.or_else(|| Some(last_lines(&tail(log?, LOG_WINDOW).ok()?)))
    };
    let own = tokio::task::spawn_blocking(read)
        .await
        .ok()
        .flatten()
        .unwrap_or_default();
    let separator = if own.is_empty() || status.message.is_empty() {
        ""
    } else {
        ": "
    };
    [&status.message, separator, &own].concat()
}

/// The host's side of the container's termination log. A volume may be mounted at the same path, and is passed over.
pub(super) fn file(status: &ContainerStatus) -> Option<PathBuf> {
    let inside = status.annotations.get(labels::TERMINATION_MESSAGE_PATH)?;
    let root = Path::new("/");
    let own = format!(
        "{}/containers/{}",
        status.labels.get(labels::POD_UID)?,
        status.labels.get(labels::CONTAINER_NAME)?
    );
    let files = status
        .mounts
        .iter()
        .filter(|mount| root.join(&mount.container_path) == root.join(inside))
        .map(|mount| Path::new(&mount.host_path));
    files
        .rev()
        .find(|file| file.parent().is_some_and(|folder| folder.ends_with(&own)))
        .map(Path::to_owned)
}

fn tail(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(limit),
    ))?;
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The text of CRI log records, which are `TIME STREAM F|P TEXT`.
fn last_lines(records: &str) -> String {
    let text_of = |record: &str| {
        let [_, "stdout" | "stderr", tag, text] = record.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(if tag == "P" {
            text.to_owned()
        } else {
            format!("{text}\n")
        })
    };
    let lines: Vec<String> = records.split('\n').filter_map(text_of).collect();
    let text = lines[lines.len().saturating_sub(LOG_LINES)..].concat();
    text[text.ceil_char_boundary(text.len().saturating_sub(LOG_BYTES))..].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_log_is_joined_and_bounded() {
        assert_eq!(
            last_lines("cut off\nT stdout P a b\nT stdout F c\nT stderr F \n"),
            "a bc\n\n"
        );
        assert_eq!(
            last_lines(&"T stdout F x\n".repeat(100)),
            "x\n".repeat(LOG_LINES)
        );
        assert_eq!(
            last_lines(&format!("T stdout F {}\n", "x".repeat(5000))).len(),
            LOG_BYTES
        );
    }
}
