//! A kubelet must never be ahead of its API server. The daemon records that server's release, and the next start
//! keeps to it, so a start needs no API server.

use std::path::{Path, PathBuf};
use std::{fs, io};

use component::atomic_file;
use component::features::Release;
use component::skew::allowed_release;

const FILE_NAME: &str = "kubelet-rs-api-server-release";
const FILE_MODE: u32 = 0o600;

/// Blocks. A damaged record counts as none, since the daemon asks the API server at each start anyway.
pub(super) fn apply_record(root_dir: &Path, requested: Release) -> Release {
    let recorded = fs::read_to_string(path(root_dir)).ok();
    let recorded = recorded.and_then(|text| text.parse().ok());
    requested.min(recorded.unwrap_or(requested))
}

/// Blocks.
pub(crate) fn record(root_dir: &Path, api_server_minor: u32) -> io::Result<()> {
    let text = format!("{}\n", allowed_release(Release::NEWEST, api_server_minor));
    if fs::read_to_string(path(root_dir)).is_ok_and(|known| known == text) {
        return Ok(());
    }
    atomic_file::write(&path(root_dir), text.as_bytes(), FILE_MODE)
}

fn path(root_dir: &Path) -> PathBuf {
    root_dir.join(FILE_NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_holds_until_the_api_server_has_caught_up() {
        let root = tempfile::tempdir().unwrap();
        record(root.path(), 35).unwrap();
        assert_eq!(apply_record(root.path(), Release::V1_37), Release::V1_35);
        assert_eq!(apply_record(root.path(), Release::V1_34), Release::V1_34);
        record(root.path(), 38).unwrap();
        assert_eq!(apply_record(root.path(), Release::V1_37), Release::V1_37);
    }
}
