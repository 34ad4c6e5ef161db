//! Watches `plugins_registry`, and runs a registration task for each socket in it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::{Tasks, blocking};
use tokio_util::task::AbortOnDropHandle;

use super::handler::PluginHandler;
use super::registration::{Handlers, keep_registered};
use crate::file_watch::{FileWatcher, Subscription};
use crate::retry;

const DIRECTORY_MODE: u32 = 0o750;

/// A plugin that restarts creates a new socket at the same path, often with the same inode number, so the
/// modification time is part of a socket's identity.
#[derive(PartialEq, Eq, Hash)]
struct Socket {
    path: PathBuf,
    inode: u64,
    mtime: i64,
    mtime_nsec: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", directory.display())]
struct ScanError {
    action: &'static str,
    directory: PathBuf,
    cause: io::Error,
}

impl ScanError {
    fn new(action: &'static str, directory: &Path, cause: io::Error) -> Self {
        Self {
            action,
            directory: directory.to_owned(),
            cause,
        }
    }
}

pub(crate) fn spawn_watcher(
    tasks: &Tasks,
    root_dir: &Path,
    files: &FileWatcher,
    handlers: Vec<Box<dyn PluginHandler>>,
) {
    let directory = root_dir.join("plugins_registry");
    let watcher = watch(tasks.clone(), directory, files.subscribe(), handlers.into());
    tasks.spawn("plugin-watch", watcher);
}

async fn watch(tasks: Tasks, directory: PathBuf, files: Subscription, handlers: Handlers) {
    let files = Arc::new(files);
    let mut registrations = HashMap::new();
    let list_sockets = || {
        let directory = directory.clone();
        let files = files.clone();
        blocking(move || scan(&directory, &files))
    };
    let report = |cause| tracing::error!("plugins cannot register: {cause}");
    loop {
        let sockets = retry::until_ok(list_sockets, report).await;
        registrations.retain(|socket, _| sockets.contains(socket));
        for socket in sockets {
            registrations
                .entry(socket)
                .or_insert_with_key(|socket: &Socket| {
                    let registration = keep_registered(socket.path.clone(), handlers.clone());
                    AbortOnDropHandle::new(tasks.spawn_finite("plugin-registration", registration))
                });
        }
        files.changed().await;
    }
}

/// Finds the sockets below `root`. Each directory is watched before it is listed, so that no new socket is missed.
fn scan(root: &Path, files: &Subscription) -> Result<Vec<Socket>, ScanError> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(root)
        .map_err(|cause| ScanError::new("create", root, cause))?;
    let mut directories = vec![root.to_owned()];
    let mut sockets = Vec::new();
    while let Some(directory) = directories.pop() {
        ignore_not_found(files.watch_directory(&directory))
            .map_err(|cause| ScanError::new("watch", &directory, cause))?;
        let names = ignore_not_found(list_names(&directory))
            .map_err(|cause| ScanError::new("list", &directory, cause))?;
        for name in names {
            if name.as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let path = directory.join(name);
            match fs::metadata(&path) {
                Ok(file) if file.file_type().is_socket() => sockets.push(Socket {
                    path,
                    inode: file.ino(),
                    mtime: file.mtime(),
                    mtime_nsec: file.mtime_nsec(),
                }),
                Ok(file) if file.is_dir() && !path.is_symlink() => directories.push(path),
                _ => {}
            }
        }
    }
    Ok(sockets)
}

fn list_names(directory: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(directory)?
        .map(|entry| Ok(entry?.file_name()))
        .collect()
}

/// A plugin may remove its subdirectory during the scan.
fn ignore_not_found<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}
