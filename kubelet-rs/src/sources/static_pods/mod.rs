//! Static pods, read from the manifests at `staticPodPath` and `staticPodURL`. None of this needs the API server.

mod defaults;
mod directory;
mod loaded;
mod manifest;
mod publisher;
mod uid;
mod url;
mod validation;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use component::{Tasks, document};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;
use tokio::time::timeout;

use self::directory::{ManifestDirectory, list_manifests};
use self::publisher::{Publisher, Source};
pub(crate) use self::uid::is_generated as is_generated_uid;
use super::PodSet;
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};
use crate::runtime::RuntimePods;

/// Manifests are read once they have not changed for this long, so that an editor's several writes count as one.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(100);
/// Keeps a file that changes constantly from delaying the scan forever.
const MAX_DEBOUNCE_ROUNDS: u32 = 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ManifestError {
    #[error("cannot list staticPodPath: {0}")]
    List(io::Error),
    #[error(transparent)]
    Read(#[from] document::Error),
    #[error("cannot read staticPodURL: {0}")]
    Url(url::UrlError),
}

/// Publishes the pods from files before it returns, and then all static pods whenever they change. `runtime_pods` has
/// the pods that were running when the kubelet started.
pub(crate) async fn watch_pods(
    tasks: &Tasks,
    config: Arc<Config>,
    files: &FileWatcher,
    runtime_pods: RuntimePods,
    sender: watch::Sender<PodSet>,
) {
    let publisher = Arc::new(Publisher::new(sender));
    let no_pods = || PodSet {
        is_synced: true,
        ..PodSet::default()
    };
    match config.static_pod_path.clone() {
        Some(path) => {
            let directory = ManifestDirectory::new(path, config.clone(), runtime_pods.clone());
            watch_directory(tasks, &config, files, directory, publisher.clone()).await;
        }
        None => publisher.publish(Source::File, no_pods()),
    }
    match config.static_pod_url.clone() {
        Some(url) => {
            let publish = move |pods| publisher.publish(Source::Url, pods);
            tasks.spawn(
                "static-pod-url",
                url::poll(url, config, runtime_pods, publish),
            );
        }
        None => publisher.publish(Source::Url, no_pods()),
    }
}

async fn watch_directory(
    tasks: &Tasks,
    config: &Config,
    files: &FileWatcher,
    directory: ManifestDirectory,
    publisher: Arc<Publisher>,
) {
    let check_interval = config.file_check_frequency;
    let changes = Arc::new(files.subscribe());
    let (mut directory, pods) = scan(directory, changes.clone()).await;
    publisher.publish(Source::File, pods);
    tasks.spawn("static-pods", async move {
        loop {
            wait_for_change(&changes, check_interval).await;
            let (scanned, pods) = scan(directory, changes.clone()).await;
            directory = scanned;
            publisher.publish(Source::File, pods);
        }
    });
}

/// Scans on a blocking thread, and hands the directory back with its pods.
async fn scan(
    mut directory: ManifestDirectory,
    changes: Arc<Subscription>,
) -> (ManifestDirectory, PodSet) {
    component::blocking(move || {
        // Watch the path and its parent again each time, since either may have been created or replaced.
        changes.watch_parent(directory.path()).ok();
        changes.watch_parent(&directory.path().join("*")).ok();
        let pods = directory.scan(&changes.take_removed());
        (directory, pods)
    })
    .await
}

async fn wait_for_change(changes: &Subscription, check_interval: Duration) {
    // The periodic check finds what inotify does not see, such as an edit to a symlink's target.
    timeout(check_interval, changes.changed()).await.ok();
    for _ in 0..MAX_DEBOUNCE_ROUNDS {
        if timeout(DEBOUNCE_DELAY, changes.changed()).await.is_err() {
            break;
        }
    }
}

/// Reads each manifest once, without assigning UIDs or writing anything. It blocks on the files.
pub(crate) async fn read_manifests(config: &Config) -> Vec<Result<Pod, ManifestError>> {
    let read = |path: &PathBuf| Ok(manifest::read(path, config)?.pod);
    let paths = config.static_pod_path.as_deref().map(list_manifests);
    let mut pods = match paths.transpose() {
        Ok(paths) => paths.iter().flatten().map(read).collect(),
        Err(error) => vec![Err(ManifestError::List(error))],
    };
    if let Some(url) = &config.static_pod_url {
        match url::fetch_manifests(url, config).await {
            Ok(manifests) => pods.extend(manifests.into_iter().map(|manifest| Ok(manifest.pod))),
            Err(error) => pods.push(Err(ManifestError::Url(error))),
        }
    }
    pods
}
