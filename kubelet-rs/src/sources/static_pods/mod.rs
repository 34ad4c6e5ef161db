//! The pods of the manifest folder. None of this needs the API server.

mod defaults;
mod manifest;
mod uid;
mod validation;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use component::Tasks;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use self::manifest::Manifest;
use super::{PodSet, mark_source};
use crate::config::Config;
use crate::file_watch::{FileWatcher, Subscription};
use crate::runtime::Inventory;
use crate::spec::{CONFIG_HASH, PodExt};

/// A file is read once it has been left alone for this long, so that an editor's several steps count as one.
const SETTLING: Duration = Duration::from_millis(100);
const MOST_SETTLING_ROUNDS: u32 = 20;

/// Reads the folder once before it returns. `inventory` is what ran when the daemon started.
pub(crate) fn watch_pods(
    tasks: &Tasks,
    config: Arc<Config>,
    files: &FileWatcher,
    inventory: Inventory,
    sender: watch::Sender<PodSet>,
) {
    let Some(path) = config.static_pod_path.clone() else {
        return sender.send_modify(|set| set.is_complete = true);
    };
    let mut folder = Folder {
        path,
        config,
        changes: files.subscribe(),
        inventory,
        files: BTreeMap::new(),
        problem: None,
    };
    sender.send_replace(folder.scan());
    tasks.spawn("static-pods", async move {
        loop {
            // The timer finds what inotify does not see, such as an edit to a link's target.
            tokio::time::timeout(folder.config.file_check_frequency, folder.changes.changed())
                .await
                .ok();
            for _ in 0..MOST_SETTLING_ROUNDS {
                if tokio::time::timeout(SETTLING, folder.changes.changed())
                    .await
                    .is_err()
                {
                    break;
                }
            }
            let scan = tokio::task::spawn_blocking(move || (folder.scan(), folder));
            let Ok((set, scanned)) = scan.await else {
                return;
            };
            folder = scanned;
            sender.send_if_modified(|known| std::mem::replace(known, set) != *known);
        }
    });
}

/// Each manifest's pod or problem, with nothing recorded.
pub(crate) fn read_all(config: &Config) -> Vec<Result<Pod, String>> {
    let read = |path: &PathBuf| {
        manifest::read(path, &config.node_name)
            .map(|manifest| manifest.pod)
            .map_err(|error| error.to_string())
    };
    match config.static_pod_path.as_deref().map(list).transpose() {
        Ok(paths) => paths.iter().flatten().map(read).collect(),
        Err(error) => vec![Err(format!("cannot list staticPodPath: {error}"))],
    }
}

struct Folder {
    path: PathBuf,
    config: Arc<Config>,
    changes: Subscription,
    /// The pods that were running when we started, until their manifests have claimed them.
    inventory: Inventory,
    files: BTreeMap<PathBuf, File>,
    problem: Option<String>,
}

#[derive(Default)]
struct File {
    /// The last good content: its digest and its pod.
    good: Option<(String, Arc<Pod>)>,
    /// So that a problem is logged once.
    problem: Option<String>,
}

impl Folder {
    fn scan(&mut self) -> PodSet {
        // Either may not exist yet, or have been replaced.
        self.changes.watch_beside(&self.path).ok();
        self.changes.watch_beside(&self.path.join("*")).ok();
        let listed = list(&self.path);
        report(
            &mut self.problem,
            listed
                .as_ref()
                .err()
                .map(|error| format!("{}: {error}", self.path.display())),
        );
        if let Ok(paths) = &listed {
            let mut before = std::mem::take(&mut self.files);
            for path in paths {
                let mut file = before.remove(path).unwrap_or_default();
                let problem = self.read(path, &mut file, &before).err();
                report(&mut file.problem, problem);
                self.files.insert(path.clone(), file);
            }
        }
        let mut by_name = BTreeMap::new();
        for (_, pod) in self.files.values().filter_map(|file| file.good.as_ref()) {
            by_name.entry(pod.full_name()).or_insert(pod);
        }
        // A file that was never readable may be the manifest of a pod that was running when we started.
        let has_broken_manifest = self
            .files
            .iter()
            .any(|(path, file)| file.good.is_none() && manifest::may_be_one(path));
        let unclaimed = self
            .inventory
            .iter()
            .filter(|(_, resident)| resident.is_static && has_broken_manifest);
        PodSet {
            pods: by_name
                .into_values()
                .map(|pod| (pod.pod_uid().to_owned(), pod.clone()))
                .collect(),
            unreadable: unclaimed.map(|(uid, _)| uid.clone()).collect(),
            vanished: Default::default(),
            is_complete: listed.is_ok(),
        }
    }

    fn read(
        &mut self,
        path: &Path,
        file: &mut File,
        unread: &BTreeMap<PathBuf, File>,
    ) -> Result<(), String> {
        let Manifest {
            mut pod,
            digest,
            unknown_fields,
        } = manifest::read(path, &self.config.node_name).map_err(|error| error.to_string())?;
        let name = pod.full_name();
        let has_name = |other: &File| {
            other
                .good
                .as_ref()
                .is_some_and(|(_, pod)| pod.full_name() == name)
        };
        let rival = self
            .files
            .iter()
            .find(|(_, other)| has_name(other))
            .map(|(path, _)| path.clone());
        // A file that was renamed is still the same pod.
        let files = [&*file]
            .into_iter()
            .chain(self.files.values())
            .chain(unread.values());
        let known = files
            .filter_map(|file| file.good.as_ref())
            .find(|(known, _)| *known == digest)
            .cloned();
        file.good = Some(known.unwrap_or_else(|| {
            let uid = uid::choose(&pod, &digest, &mut self.inventory, &self.config.root_dir);
            mark_source(&mut pod, "file", None);
            pod.metadata
                .annotations
                .get_or_insert_default()
                .insert(CONFIG_HASH.to_owned(), uid.clone());
            pod.metadata.uid = Some(uid);
            (digest, Arc::new(pod))
        }));
        match rival {
            Some(rival) => Err(format!(
                "{}: ignored, since {} defines {name} too",
                path.display(),
                rival.display()
            )),
            None if unknown_fields.is_empty() => Ok(()),
            None => Err(format!(
                "{}: ignored the unknown fields {}",
                path.display(),
                unknown_fields.join(", ")
            )),
        }
    }
}

/// The path is a folder of manifests, one manifest, or not there yet.
fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(vec![path.to_owned()]),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let visible = entries
        .iter()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .collect();
    paths.sort();
    Ok(paths)
}

fn report(known: &mut Option<String>, problem: Option<String>) {
    if let Some(problem) = problem.as_ref().filter(|_| *known != problem) {
        tracing::warn!("static pod manifest {problem}");
    }
    *known = problem;
}
