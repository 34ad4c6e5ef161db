//! Finds the sockets that plugins make in `plugins_registry` to announce themselves.

use std::collections::HashMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::Tasks;
use tokio_util::task::AbortOnDropHandle;

use super::{Drivers, registration};
use crate::devices::Devices;
use crate::file_watch::Subscription;
use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::{blocking, make_folder, names_in};
use crate::volumes::retry::persist;

/// A plugin that restarts makes a new socket at the old path, often with the old inode number.
#[derive(PartialEq, Eq, Hash)]
struct Socket {
    path: PathBuf,
    inode: u64,
    made: (i64, i64),
}

/// Keeps a registration going for each socket.
pub(super) async fn watch(
    tasks: Tasks,
    folder: PathBuf,
    files: Subscription,
    drivers: Drivers,
    devices: Devices,
) {
    let (files, mut plugins) = (Arc::new(files), HashMap::new());
    let look = || {
        let (folder, files) = (folder.clone(), files.clone());
        blocking(move || scan(&folder, &files))
    };
    loop {
        let sockets = persist(look, |cause| {
            tracing::error!("plugins cannot register: {cause}")
        })
        .await;
        plugins.retain(|socket, _| sockets.contains(socket));
        for socket in sockets {
            plugins.entry(socket).or_insert_with_key(|socket: &Socket| {
                AbortOnDropHandle::new(tasks.spawn_finite(
                    "plugin-registration",
                    registration::keep(socket.path.clone(), drivers.clone(), devices.clone()),
                ))
            });
        }
        files.changed().await;
    }
}

/// A folder is watched before it is listed, so that no socket falls in between.
fn scan(root: &Path, files: &Subscription) -> Result<Vec<Socket>, Error> {
    make_folder(root)?;
    let (mut folders, mut sockets) = (vec![root.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        files
            .watch_beside(&folder.join("socket"))
            .if_found("watch", &folder)?;
        for name in names_in(&folder)?
            .iter()
            .filter(|name| !name.starts_with('.'))
        {
            let path = folder.join(name);
            match std::fs::metadata(&path) {
                Ok(file) if file.file_type().is_socket() => {
                    sockets.push(Socket {
                        path,
                        inode: file.ino(),
                        made: (file.mtime(), file.mtime_nsec()),
                    });
                }
                Ok(file) if file.is_dir() && !path.is_symlink() => folders.push(path),
                _ => {}
            }
        }
    }
    Ok(sockets)
}
