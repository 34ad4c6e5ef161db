//! What both daemons need for `--offline-autonomy`: a private directory of checked files, and the file in which the
//! kubelet tells the proxy where its pods are. Everything here blocks.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::atomic_file;

/// How long a daemon that starts waits for the API server, before it goes by what it has on disk.
pub const API_SERVER_TIMEOUT: Duration = Duration::from_secs(10);
/// Holds [`PodAddresses`]. A reboot removes it, as it does the addresses.
pub const POD_ADDRESSES_FILE: &str = "/run/kubelet-rs-offline/pods.json";
pub const FILE_MODE: u32 = 0o600;
const DIRECTORY_MODE: u32 = 0o700;

/// By `NAMESPACE/NAME`.
pub type PodAddresses = BTreeMap<String, PodAddress>;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct PodAddress {
    pub ips: Vec<IpAddr>,
    pub ready: bool,
}

/// Writes the checksum as a first line, and then the content. The file outlasts a power cut once this returns.
pub fn write(path: &Path, content: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(DIRECTORY_MODE))?;
    let text = format!("{}\n{content}", checksum(content));
    atomic_file::write_durably(path, text.as_bytes(), FILE_MODE)
}

/// Returns the content that [`write`] was given.
pub fn read(path: &Path) -> io::Result<String> {
    match fs::read_to_string(path)?.split_once('\n') {
        Some((sum, content)) if sum == checksum(content) => Ok(content.to_owned()),
        _ => Err(io::Error::other("its checksum is wrong")),
    }
}

/// Removes the directory and all in it, if it exists.
pub fn wipe(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

pub fn checksum(content: &str) -> String {
    hex::encode(Sha256::digest(content))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_private_and_any_damage_is_noticed() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("store");
        let path = directory.join("file");
        write(&path, "one\ntwo").unwrap();
        assert_eq!(read(&path).unwrap(), "one\ntwo");
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!([mode(&directory), mode(&path)], [0o700, 0o600]);
        let text = fs::read_to_string(&path).unwrap();
        for damaged in ["", &text[..70], &text.replace("two", "tw0")] {
            fs::write(&path, damaged).unwrap();
            assert!(read(&path).is_err());
        }
        wipe(&directory).unwrap();
        wipe(&directory).unwrap();
        assert!(!directory.exists());
    }
}
