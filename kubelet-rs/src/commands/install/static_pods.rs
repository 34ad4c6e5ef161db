//! Finds the static pods whose data upstream's kubelet would delete.
//!
//! It computes another UID for a manifest than we do, and so replaces a pod that we created with a new one.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

use super::DELETE_DATA_FLAG;
use crate::config::Config;
use crate::ids::PodUid;
use crate::sources::static_pods::{is_generated_uid, read_manifests};
use crate::spec::{PodDirectory, PodLogDirectory};
use crate::volumes::empty_dirs;

pub(super) async fn require_no_data_loss(config: &Config) -> Result<()> {
    let mut uids: Vec<PodUid> = file_names(&PodDirectory::pods_dir(&config.root_dir))
        .map(PodUid::from)
        .filter(is_generated_uid)
        .collect();
    let volumes_of = |uid: &PodUid| empty_dirs(&PodDirectory::new(&config.root_dir, uid));
    uids.retain(|uid| file_names(&volumes_of(uid)).next().is_some());
    if uids.is_empty() {
        return Ok(());
    }
    // Both kubelets use the UID that a manifest names.
    for pod in read_manifests(config).await.into_iter().flatten() {
        uids.retain(|uid| pod.metadata.uid.as_deref() != Some(uid));
    }
    if uids.is_empty() {
        return Ok(());
    }
    let describe = |uid| format!("\n  {}: metadata.uid: {uid}", pod_name(config, uid));
    bail!(
        "upstream's kubelet would replace these static pods, and delete their emptyDir volumes. To keep a pod as it \
         is, add its UID to its manifest. To go on anyway, pass --{DELETE_DATA_FLAG}.{}",
        uids.iter().map(describe).collect::<String>()
    )
}

/// From the name of its log directory, which needs no runtime.
fn pod_name(config: &Config, uid: &PodUid) -> String {
    let mut directories = file_names(&config.pod_logs_dir);
    let directory =
        directories.find(|name| PodLogDirectory::parse_pod_uid(Path::new(name)) == Some(uid));
    let name = directory.and_then(|name| Some(name.rsplit_once('_')?.0.replacen('_', "/", 1)));
    name.unwrap_or("a pod that has no logs".to_owned())
}

fn file_names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
