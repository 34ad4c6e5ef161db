//! Reads and writes certificate files, and notices when they are replaced.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use component::{Tasks, blocking};
use jiff::Timestamp;
use tokio::sync::watch::{Receiver, channel};

use super::error::{Error, cannot};
use crate::file_watch::{FileWatcher, Subscription};

pub(super) const PRIVATE_FILE_MODE: u32 = 0o600;
pub(super) const PUBLIC_FILE_MODE: u32 = 0o644;

/// Files are also read this often, to catch a change to a symlink's target, which inotify misses, and clock jumps.
const RELOAD_INTERVAL: Duration = Duration::from_secs(60);
/// A certificate and its key are replaced one after the other, so wait for the second.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(100);

pub(super) fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(cannot("read", path))
}

pub(super) fn write_atomically(path: &Path, content: &[u8], mode: u32) -> Result<(), Error> {
    component::atomic_file::write(path, content, mode).map_err(cannot("write", path))
}

/// Calls `load` now, and again on a blocking thread whenever the files change. A failed reload keeps the last value.
pub(super) fn load_and_watch<T: Send + Sync + 'static>(
    tasks: &Tasks,
    task: &'static str,
    watcher: &FileWatcher,
    paths: &[&Path],
    load: impl Fn() -> Result<T, Error> + Clone + Send + 'static,
) -> Result<Receiver<Option<T>>, Error> {
    let files = watcher.subscribe();
    for path in paths {
        watch(&files, path);
    }
    let (current, receiver) = channel(Some(load()?));
    tasks.spawn(task, async move {
        loop {
            wait_for_change(&files, None).await;
            match blocking(load.clone()).await {
                Ok(loaded) => {
                    current.send_replace(Some(loaded));
                }
                Err(error) => {
                    tracing::warn!(error = %component::Causes(&error), "keeping what was loaded before")
                }
            }
        }
    });
    Ok(receiver)
}

/// Waits until the files may have changed, or until `deadline`.
pub(super) async fn wait_for_change(files: &Subscription, deadline: Option<Timestamp>) {
    let timeout = deadline
        .map_or(RELOAD_INTERVAL, time_until)
        .min(RELOAD_INTERVAL);
    if tokio::time::timeout(timeout, files.changed()).await.is_ok() {
        tokio::time::sleep(DEBOUNCE_DELAY).await;
    }
}

/// Watches a file. If its directory does not exist yet, the periodic reload finds it later.
pub(super) fn watch(files: &Subscription, path: &Path) {
    if let Err(error) = files.watch_parent(path) {
        tracing::debug!(path = %path.display(), %error, "cannot watch for a replacement");
    }
}

/// [`watch`] on a blocking thread, since adding a watch looks up the path.
pub(super) async fn watch_async(files: &Arc<Subscription>, path: &Path) {
    let files = files.clone();
    let path = path.to_owned();
    blocking(move || watch(&files, &path)).await;
}

pub(super) fn time_until(time: Timestamp) -> Duration {
    Timestamp::now()
        .duration_until(time)
        .try_into()
        .unwrap_or_default()
}
