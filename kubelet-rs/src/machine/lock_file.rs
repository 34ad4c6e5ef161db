//! `--lock-file`, which keeps two kubelets from running at once.

use std::fs::File;
use std::future::pending;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use futures::StreamExt;
use inotify::{Inotify, WatchMask};

use crate::config::Config;

/// An event about a file has no name, so it needs little room.
const EVENT_BUFFER_BYTES: usize = 64;

/// Waits for the lock, which another kubelet may hold. It is held until the returned file is closed. Blocks.
pub(crate) fn acquire(config: &Config) -> Result<(Option<File>, Contention)> {
    let Some(path) = &config.lock_file else {
        return Ok((None, Contention(None)));
    };
    let failure = |operation| format!("--lock-file: cannot {operation} {}", path.display());
    let file = lock(path).with_context(|| failure("lock"))?;
    let opens = config.exit_on_lock_contention.then(|| watch_opens(path));
    let opens = opens.transpose().with_context(|| failure("watch"))?;
    Ok((Some(file), Contention(opens)))
}

fn lock(path: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// The kernel does not tell of a wait for a lock, but a contender has to open the file first.
fn watch_opens(path: &Path) -> io::Result<Inotify> {
    let inotify = Inotify::init()?;
    inotify.watches().add(path, WatchMask::OPEN)?;
    Ok(inotify)
}

pub(crate) struct Contention(Option<Inotify>);

impl Contention {
    /// Resolves when another process has opened the file, and never without `--exit-on-lock-contention`.
    pub(crate) async fn wait(self) -> io::Result<()> {
        let Some(inotify) = self.0 else {
            return pending().await;
        };
        let mut opens = inotify.into_event_stream([0; EVENT_BUFFER_BYTES])?;
        opens.next().await.transpose()?;
        tracing::info!("exiting, since another process wants the lock file");
        Ok(())
    }
}
