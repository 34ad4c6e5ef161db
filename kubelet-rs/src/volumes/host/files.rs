//! File operations whose errors name the path.

use std::fs::{self, DirBuilder, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::volumes::error::{Error, FileResult};

/// No access for the node's other users.
const DIRECTORY_MODE: u32 = 0o750;
pub(crate) fn create_dir_all(path: &Path) -> Result<(), Error> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(path)
        .with_path("create", path)
}

/// Creates an empty file and its parent directories, unless the file exists.
pub(crate) fn create_file(path: &Path) -> Result<(), Error> {
    if let Some(parent) = path.parent() {
        create_dir_all(parent)?;
    }
    if !path.exists() {
        fs::File::create_new(path).with_path("create", path)?;
    }
    Ok(())
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).with_path("set the mode of", path)
}

/// The names in a directory; none if it does not exist.
pub(crate) fn list_names(directory: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(directory)
        .if_found("list", directory)?
        .into_iter()
        .flatten();
    entries
        .map(|entry| {
            Ok(entry
                .with_path("list", directory)?
                .file_name()
                .to_string_lossy()
                .into_owned())
        })
        .collect()
}

/// A path to the open file that stays correct if the file is renamed or replaced.
pub(crate) fn proc_fd_path(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
