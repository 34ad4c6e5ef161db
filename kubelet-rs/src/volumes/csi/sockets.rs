//! Finds the sockets that plugins make in `plugins_registry` to announce themselves.

use std::collections::HashMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use futures::StreamExt;
use inotify::{Inotify, WatchMask, Watches};
use tokio_util::task::AbortOnDropHandle;

use super::{Drivers, registration};
use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::{blocking, make_folder};
use crate::volumes::retry::persist;

/// A plugin that restarts makes a new socket at the old path, often with the old inode number.
#[derive(PartialEq, Eq, Hash)]
struct Socket {
    path: PathBuf,
    inode: u64,
    made: (i64, i64),
}

pub(super) async fn watch(folder: PathBuf, drivers: Drivers) {
    persist(|| follow(&folder, &drivers), |cause| tracing::error!("CSI drivers cannot register: {cause}")).await;
}

/// Keeps a registration going for each socket.
async fn follow(folder: &Path, drivers: &Drivers) -> Result<(), Error> {
    let mut events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024])).at("watch", folder)?;
    let mut plugins = HashMap::new();
    loop {
        let (root, watches) = (folder.to_owned(), events.watches());
        let sockets = blocking(move || scan(&root, watches)).await?;
        plugins.retain(|socket, _| sockets.contains(socket));
        for socket in sockets {
            plugins.entry(socket).or_insert_with_key(|socket: &Socket| {
                AbortOnDropHandle::new(tokio::spawn(registration::keep(socket.path.clone(), drivers.clone())))
            });
        }
        events.next().await.transpose().at("watch", folder)?;
    }
}

/// A folder is watched before it is listed, so that no socket falls in between.
fn scan(root: &Path, mut watches: Watches) -> Result<Vec<Socket>, Error> {
    make_folder(root)?;
    let changes = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::DELETE_SELF;
    let (mut folders, mut sockets) = (vec![root.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        watches.add(&folder, changes).if_found("watch", &folder)?;
        for name in crate::volumes::host::names_in(&folder)?.iter().filter(|name| !name.starts_with('.')) {
            let path = folder.join(name);
            match std::fs::metadata(&path) {
                Ok(file) if file.file_type().is_socket() => {
                    sockets.push(Socket { path, inode: file.ino(), made: (file.mtime(), file.mtime_nsec()) });
                }
                Ok(file) if file.is_dir() && !path.is_symlink() => folders.push(path),
                _ => {}
            }
        }
    }
    Ok(sockets)
}
