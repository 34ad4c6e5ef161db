//! The node's files and mounts. All of it may block, so tasks call it through `blocking`, or through `may_hang` where it
//! can reach a file system that is not the kubelet's own.

pub(super) mod command;
mod hanging;
pub(super) mod mounts;
pub(super) mod ownership;
pub(super) mod tree;

use std::fs::{self, DirBuilder, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub(crate) use self::hanging::{may_hang, may_hang_on};
use super::error::{Error, FileResult};

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(Error::Unmet(error.to_string())))
}

/// Makes a folder and its parents, closed to the node's other users.
pub(super) fn make_folder(path: &Path) -> Result<(), Error> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o750)
        .create(path)
        .at("create", path)
}

/// Makes an empty file, and its folder. One that exists is left as it is.
pub(super) fn make_file(path: &Path) -> Result<(), Error> {
    path.parent().map(make_folder).transpose()?;
    if !path.exists() {
        fs::File::create_new(path).at("create", path)?;
    }
    Ok(())
}

pub(super) fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).at("set the mode of", path)
}

/// The names in a folder; none if it does not exist.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(folder)
        .if_found("list", folder)?
        .into_iter()
        .flatten();
    entries
        .map(|entry| {
            Ok(entry
                .at("list", folder)?
                .file_name()
                .to_string_lossy()
                .into_owned())
        })
        .collect()
}

/// A path that leads to this very file, whatever has happened to its name since it was opened.
pub(super) fn path_of(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
