//! Scans `staticPodPath`, and remembers the last valid content of each manifest.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use component::document;
use k8s_openapi::api::core::v1::Pod;

use super::loaded::LoadedPod;
use super::manifest::{self, Manifest};
use crate::config::Config;
use crate::last_error::LastError;
use crate::runtime::RuntimePods;
use crate::sources::PodSet;
use crate::spec::{FILE_SOURCE, PodExt};

#[derive(Debug, thiserror::Error)]
enum ScanError {
    #[error("{}: {cause}", path.display())]
    List { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Read(#[from] document::Error),
    #[error("{}: ignored, since {} defines {pod} too", path.display(), other_path.display())]
    DuplicatePod {
        path: PathBuf,
        other_path: PathBuf,
        pod: String,
    },
    #[error("{}: ignored the unknown fields {}", path.display(), fields.join(", "))]
    UnknownFields { path: PathBuf, fields: Vec<String> },
}

pub(super) struct ManifestDirectory {
    path: PathBuf,
    config: Arc<Config>,
    /// The pods that were running when the kubelet started, and have not been matched to a manifest yet.
    runtime_pods: RuntimePods,
    files: BTreeMap<PathBuf, ManifestFile>,
    list_error: LastError,
}

#[derive(Default)]
struct ManifestFile {
    /// Stays in use while the file is broken.
    last_valid: Option<LoadedPod>,
    last_error: LastError,
    times_put_back: u32,
}

impl ManifestDirectory {
    pub(super) fn new(path: PathBuf, config: Arc<Config>, runtime_pods: RuntimePods) -> Self {
        Self {
            path,
            config,
            runtime_pods,
            files: BTreeMap::new(),
            list_error: LastError::default(),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Reads every manifest again. `removed` names the files that have been away since the last scan. This blocks.
    pub(super) fn scan(&mut self, removed: &HashSet<OsString>) -> PodSet {
        let listed = list_manifests(&self.path).map_err(|cause| ScanError::List {
            path: self.path.clone(),
            cause,
        });
        log_if_changed(&mut self.list_error, listed.as_ref().err());
        if let Ok(paths) = &listed {
            let mut previous = std::mem::take(&mut self.files);
            for path in paths {
                let mut file = previous.remove(path).unwrap_or_default();
                let was_away = path.file_name().is_some_and(|name| removed.contains(name));
                file.times_put_back += u32::from(was_away && file.last_valid.is_some());
                let error = self.read(path, &mut file, &previous).err();
                let span = file
                    .pod()
                    .map_or_else(tracing::Span::none, |pod| pod.span());
                span.in_scope(|| log_if_changed(&mut file.last_error, error.as_ref()));
                self.files.insert(path.clone(), file);
            }
        }
        let mut by_name = BTreeMap::new();
        for file in self.files.values() {
            if let Some(pod) = file.pod() {
                by_name
                    .entry(pod.full_name())
                    .or_insert((pod, file.times_put_back));
            }
        }
        // A file that has never been valid may be the manifest of a pod that was running when the kubelet started.
        let has_broken_manifest = self
            .files
            .iter()
            .any(|(path, file)| file.last_valid.is_none() && manifest::may_be_pod_manifest(path));
        let unmatched = self.runtime_pods.iter().filter(|(_, runtime_pod)| {
            runtime_pod.is_static && !runtime_pod.is_from_url && has_broken_manifest
        });
        PodSet {
            pods: by_name
                .values()
                .map(|(pod, _)| (pod.pod_uid(), Arc::clone(pod)))
                .collect(),
            times_put_back: by_name
                .values()
                .map(|(pod, times)| (pod.pod_uid(), *times))
                .collect(),
            unreadable: unmatched.map(|(uid, _)| uid.clone()).collect(),
            missing_from_relist: Default::default(),
            is_synced: listed.is_ok(),
        }
    }

    /// Reads one manifest into `file`. `previous` has the files of the last scan that this scan has not reached.
    fn read(
        &mut self,
        path: &Path,
        file: &mut ManifestFile,
        previous: &BTreeMap<PathBuf, ManifestFile>,
    ) -> Result<(), ScanError> {
        let Manifest {
            pod,
            digest,
            unknown_fields,
        } = manifest::read(path, &self.config)?;
        let name = pod.full_name();
        let duplicate = self
            .files
            .iter()
            .find(|(_, other)| other.pod().is_some_and(|pod| pod.full_name() == name))
            .map(|(path, _)| path.clone());
        // Look in every file, because a renamed manifest still defines the same pod.
        let files = [&*file]
            .into_iter()
            .chain(self.files.values())
            .chain(previous.values());
        let unchanged = files
            .filter_map(|file| file.last_valid.as_ref())
            .find(|loaded| loaded.digest == digest)
            .cloned();
        let root_dir = &self.config.root_dir;
        let load = || LoadedPod::new(pod, digest, FILE_SOURCE, &mut self.runtime_pods, root_dir);
        file.last_valid = Some(unchanged.unwrap_or_else(load));
        match duplicate {
            Some(other_path) => Err(ScanError::DuplicatePod {
                path: path.to_owned(),
                other_path,
                pod: name,
            }),
            None if unknown_fields.is_empty() => Ok(()),
            None => Err(ScanError::UnknownFields {
                path: path.to_owned(),
                fields: unknown_fields,
            }),
        }
    }
}

impl ManifestFile {
    fn pod(&self) -> Option<&Arc<Pod>> {
        self.last_valid.as_ref().map(|loaded| &loaded.pod)
    }
}

fn log_if_changed(last_error: &mut LastError, error: Option<&ScanError>) {
    if let Some(error) = last_error.update(error) {
        tracing::warn!("static pod manifest {error}");
    }
}

/// Lists the manifest files. `path` may be a directory or a single file, or may not exist yet.
pub(super) fn list_manifests(path: &Path) -> io::Result<Vec<PathBuf>> {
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
