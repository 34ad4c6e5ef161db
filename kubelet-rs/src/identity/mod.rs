//! Who the node is: its client and serving certificates, how they are obtained, renewed and reloaded.

mod authorities;
mod certificate;
mod client;
mod request;
mod serving;
mod store;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) use authorities::ClientAuthorities;
pub(crate) use client::connect;
pub(crate) use component::tls::crypto;
use component::{Backoff, Tasks};
use jiff::Timestamp;
pub(crate) use serving::ServingCertificate;
use tokio::sync::watch::{Receiver, channel};

use crate::file_watch::{FileWatcher, Subscription};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));

/// Files are read again this often, for a change behind a link that no watch sees, and for a clock that has jumped.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {action} {}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot use the certificate of {}: {cause}", path.display())]
    Certificate { path: PathBuf, cause: String },
    #[error(transparent)]
    Kubeconfig(#[from] component::connection::Error),
    #[error(
        "the client certificate expired at {0}, and there is no bootstrap kubeconfig to ask for a new one with"
    )]
    Expired(Timestamp),
    #[error("cannot make a key or a certificate")]
    Generate(#[from] rcgen::Error),
    #[error("cannot create a certificate signing request")]
    Request(#[source] kube::Error),
    #[error("the certificate signing request {name} {outcome}")]
    NotIssued { name: String, outcome: String },
}

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File {
        action,
        path: path.to_owned(),
        source,
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(cannot("read", path))
}

/// Loads something now, and again whenever its files are replaced by ones that load.
fn keep_loaded<T: Send + Sync + 'static>(
    tasks: &Tasks,
    task: &'static str,
    watcher: &FileWatcher,
    paths: &[&Path],
    load: impl Fn() -> Result<T, Error> + Send + 'static,
) -> Result<Receiver<Option<T>>, Error> {
    let files = watcher.subscribe();
    paths.iter().for_each(|path| watch(&files, path));
    let (current, receiver) = channel(Some(load()?));
    tasks.spawn(task, async move {
        loop {
            wait_for_change(&files, None).await;
            match load() {
                Ok(loaded) => drop(current.send_replace(Some(loaded))),
                Err(error) => {
                    tracing::warn!(error = %component::Causes(&error), "keeping what was loaded before")
                }
            }
        }
    });
    Ok(receiver)
}

/// Waits until the files may have changed, or until `deadline`.
async fn wait_for_change(files: &Subscription, deadline: Option<Timestamp>) {
    let limit = deadline.map_or(RECHECK, time_until).min(RECHECK);
    if tokio::time::timeout(limit, files.changed()).await.is_ok() {
        // A certificate and its key are replaced one after the other.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A folder that is not there yet is left to the periodic read.
fn watch(files: &Subscription, path: &Path) {
    if let Err(error) = files.watch_beside(path) {
        tracing::debug!(path = %path.display(), %error, "cannot watch for a replacement");
    }
}

fn time_until(moment: Timestamp) -> Duration {
    Timestamp::now()
        .duration_until(moment)
        .try_into()
        .unwrap_or_default()
}
