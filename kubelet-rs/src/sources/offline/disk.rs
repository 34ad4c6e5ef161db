//! Reads the offline store from disk, and keeps its files in step with the pods.
//!
//! Each entry is a file that is named after its key. Below the checksum, it has the key as a line of JSON, and then the
//! value.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use component::{blocking, offline};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use super::{Entries, Key, OfflineStore, needs};
use crate::config::Config;
use crate::sources::PodSet;
use crate::spec::PodExt;

/// Gathers the changes of a pod's start into few writes.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
const RESYNC_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) fn directory(root_dir: &Path) -> PathBuf {
    root_dir.join("kubelet-rs-offline")
}

impl OfflineStore {
    /// Without the setting, this wipes the store. A damaged file is reported and removed. Blocks.
    pub(crate) fn open(config: &Config) -> Self {
        let directory = directory(&config.root_dir);
        if !config.offline_autonomy {
            if let Err(error) = offline::wipe(&directory) {
                tracing::error!(path = %directory.display(), %error, "cannot wipe the offline store");
            }
            return Self::default();
        }
        let mut entries = Entries::new();
        for file in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let path = file.path();
            match read_entry(&path) {
                Ok((key, value)) => drop(entries.insert(key, value)),
                Err(error) => {
                    tracing::warn!(path = %path.display(), %error, "leaving out a damaged file of the offline store");
                    fs::remove_file(path).ok();
                }
            }
        }
        Self::with(entries)
    }
}

fn read_entry(path: &Path) -> io::Result<(Key, Arc<str>)> {
    let content = offline::read(path)?;
    let (key, value) = content.split_once('\n').unwrap_or_default();
    // A power cut can leave a temporary file that is whole.
    if !path.ends_with(offline::checksum(key)) {
        return Err(io::Error::other("its name does not match"));
    }
    Ok((serde_json::from_str(key)?, value.into()))
}

/// Changes nothing until the API server has listed the pods. Never ends.
///
/// The pods are kept as the API server has them. So those that a shutdown stops while it is out of reach come back.
pub(crate) fn keep_on_disk(
    store: OfflineStore,
    directory: PathBuf,
    mut pods: watch::Receiver<PodSet>,
    remember_services: impl Fn(&[Arc<Pod>]),
) -> impl Future<Output = ()> {
    let entries = store.0.as_ref().map(|shared| shared.entries.clone());
    let entries = entries.unwrap_or_default();
    // This is read before any pod can start, while the entries are still those on disk.
    let mut written = entries.borrow().clone();
    async move {
        let mut changes = entries.subscribe();
        pods.wait_for(|pods| pods.is_synced).await.ok();
        loop {
            let lasting = lasting_pods(&pods.borrow_and_update());
            // A pod that has not started must pass admission, which needs the API server.
            for pod in lasting
                .iter()
                .filter(|pod| pod.pod_status().start_time.is_some())
            {
                store.remember(Key::Pod { uid: pod.pod_uid() }, pod);
            }
            remember_services(&lasting);
            // The pods are read again under the lock, or what was just remembered for a new one could be dropped.
            entries.send_if_modified(|entries| {
                drop_unneeded(entries, &pods.borrow());
                false
            });
            let wanted = changes.borrow_and_update().clone();
            let directory = directory.clone();
            let outcome;
            (written, outcome) = blocking(move || {
                let outcome = write_changes(&directory, &mut written, &wanted);
                (written, outcome)
            })
            .await;
            if let Err(error) = &outcome {
                tracing::warn!(%error, "cannot write the offline store");
            }
            tokio::time::sleep(WRITE_INTERVAL).await;
            // The timer retries a write, and picks up changed Services, which are too busy to follow one by one.
            tokio::select! {
                Ok(()) = pods.changed() => {}
                Ok(()) = changes.changed() => {}
                () = tokio::time::sleep(RESYNC_INTERVAL) => {}
            }
        }
    }
}

/// The pods that are meant to run.
fn lasting_pods(set: &PodSet) -> Vec<Arc<Pod>> {
    let lasts = |pod: &&Arc<Pod>| {
        !pod.is_mirror() && !pod.is_terminal() && pod.metadata.deletion_timestamp.is_none()
    };
    set.pods.values().filter(lasts).cloned().collect()
}

fn drop_unneeded(entries: &mut Entries, pods: &PodSet) {
    let pods = lasting_pods(pods);
    let needed: BTreeSet<_> = pods
        .iter()
        .flat_map(|pod| needs::of_pod(pod, entries))
        .collect();
    entries.retain(|key, _| needed.contains(key));
}

/// Removals come first, so that a full disk cannot keep a deleted pod. Pods come last, after what they need. Blocks.
fn write_changes(directory: &Path, written: &mut Entries, wanted: &Entries) -> io::Result<()> {
    let file_of = |key: &Key| {
        let key = serde_json::to_string(key)?;
        io::Result::Ok((directory.join(offline::checksum(&key)), key))
    };
    let gone: Vec<_> = written
        .keys()
        .filter(|key| !wanted.contains_key(key))
        .cloned()
        .collect();
    for key in &gone {
        match fs::remove_file(file_of(key)?.0) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => written.remove(key),
        };
    }
    if !gone.is_empty() {
        fs::File::open(directory)?.sync_all()?;
    }
    let mut outcome = Ok(());
    for (key, value) in wanted.iter().rev() {
        if written.get(key) == Some(value) {
            continue;
        }
        let (path, line) = file_of(key)?;
        match offline::write(&path, &format!("{line}\n{value}")) {
            Ok(()) => drop(written.insert(key.clone(), value.clone())),
            Err(error) => {
                // An outdated pod would replace the containers of the present one.
                if fs::remove_file(&path).is_ok() {
                    written.remove(key);
                }
                outcome = Err(error);
            }
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[test]
    fn the_keys_keep_their_form_on_disk() {
        let keys = [
            Key::Pod { uid: "u".into() },
            Key::of::<Secret>(Some("n"), "s"),
            Key::Token {
                pod: "u".into(),
                audience: "a".into(),
            },
            Key::Services,
        ];
        assert_eq!(
            serde_json::to_string(&keys).unwrap(),
            r#"[{"pod":{"uid":"u"}},{"object":{"kind":"Secret","namespace":"n","name":"s"}},{"token":{"pod":"u","audience":"a"}},"services"]"#
        );
    }
}
