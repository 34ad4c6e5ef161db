//! Writes upstream's checkpoints of pods' allocated and actuated resources. This kubelet relies on pod status instead,
//! but without them the upstream kubelet would undo a resize, or restart a container, when it takes over the node.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::atomic_file;
use crate::hash::fnv1a_32;
use crate::ids::PodUid;
use crate::pod_store::{PodSnapshot, PodStore};
use crate::sources::PodSet;
use crate::spec::PodExt;

/// Limits the number of writes while many pods start.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(250);
const FILE_MODE: u32 = 0o600;

/// Selects the resources that a checkpoint records for a container.
type ResourcesOf = for<'a> fn(&'a Pod, &'a Container) -> Option<&'a ResourceRequirements>;

const FILES: [(&str, ResourcesOf); 2] = [
    ("allocated_pods_state", |_, container| {
        container.resources.as_ref()
    }),
    ("actuated_pods_state", |pod, container| {
        pod.container_status(&container.name)
            .and_then(|status| status.resources.as_ref())
            .or(container.resources.as_ref())
    }),
];

/// Keyed by pod UID.
type PodEntries = Map<String, Value>;

struct Checkpoint {
    path: PathBuf,
    resources_of: ResourcesOf,
    /// The file's entries at startup. Each is kept until its pod publishes a status or is known to be deleted.
    restored: PodEntries,
    last_written: String,
}

pub(crate) async fn write_on_change(
    root_dir: PathBuf,
    pods: PodStore,
    sources: [watch::Receiver<PodSet>; 2],
) {
    let mut changes = pods.subscribe();
    let mut checkpoints = component::blocking(move || {
        FILES.map(|(name, resources_of)| Checkpoint::restore(root_dir.join(name), resources_of))
    })
    .await;
    let is_gone = |uid: &PodUid| {
        let lacks = |source: &PodSet| source.is_synced && !source.contains(uid);
        sources.iter().all(|source| lacks(&source.borrow()))
    };
    while changes.changed().await.is_ok() {
        let mut snapshots = pods.all();
        snapshots.retain(|snapshot| snapshot.pod.pod_status().start_time.is_some());
        for checkpoint in &mut checkpoints {
            checkpoint
                .restored
                .retain(|uid, _| !is_gone(&uid.as_str().into()));
            checkpoint.update(&snapshots).await;
        }
        tokio::time::sleep(MIN_WRITE_INTERVAL).await;
    }
}

impl Checkpoint {
    /// Blocks.
    fn restore(path: PathBuf, resources_of: ResourcesOf) -> Self {
        Self {
            restored: read(&path).unwrap_or_default(),
            path,
            resources_of,
            last_written: String::new(),
        }
    }

    async fn update(&mut self, snapshots: &[Arc<PodSnapshot>]) {
        for snapshot in snapshots {
            self.restored.remove(&*snapshot.pod.pod_uid());
        }
        let mut entries = self.restored.clone();
        entries.extend(
            snapshots
                .iter()
                .filter_map(|snapshot| pod_entry(&snapshot.pod, self.resources_of)),
        );
        let content = encode(&entries);
        if content == self.last_written {
            return;
        }
        let path = self.path.clone();
        let write =
            move || atomic_file::write(&path, content.as_bytes(), FILE_MODE).map(|()| content);
        match component::blocking(write).await {
            Ok(content) => self.last_written = content,
            Err(error) => tracing::warn!(%error, "cannot write {}", self.path.display()),
        }
    }
}

/// Leaves out containers without requests or limits, since upstream reads a missing container that way.
fn pod_entry(pod: &Pod, resources_of: ResourcesOf) -> Option<(String, Value)> {
    let containers = pod.init_and_regular_containers().filter_map(|container| {
        let resources = resources_of(pod, container)
            .filter(|resources| resources.requests.is_some() || resources.limits.is_some())?;
        Some((container.name.clone(), json!(resources)))
    });
    let containers: Map<_, _> = containers.collect();
    let pod_entry = (!containers.is_empty()).then(|| json!({"ContainerResources": containers}))?;
    Some((pod.pod_uid().to_string(), pod_entry))
}

fn encode(entries: &PodEntries) -> String {
    let data = json!({"entries": entries}).to_string();
    json!({"checksum": fnv1a_32(format!("(string){data}").as_bytes()), "data": data}).to_string()
}

/// None if the file is missing or corrupt.
fn read(path: &Path) -> Option<PodEntries> {
    let file: Value = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    let data: Value = serde_json::from_str(file["data"].as_str()?).ok()?;
    data["entries"].as_object().cloned()
}
