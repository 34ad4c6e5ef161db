//! Keeps upstream's two records of pods' resources. We go by a pod's status, but without them upstream would undo a
//! resize, or restart a container, when it takes over.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::registry::{Registry, Snapshot};
use crate::runtime::labels::fnv32;
use crate::sources::PodSet;
use crate::spec::PodExt;
use crate::whole_file;

/// Bounds the cost of a burst of pods.
const PAUSE: Duration = Duration::from_millis(250);

type Source = for<'a> fn(&'a Pod, &'a Container) -> Option<&'a ResourceRequirements>;

const FILES: [(&str, Source); 2] = [
    ("allocated_pods_state", |_, container| {
        container.resources.as_ref()
    }),
    ("actuated_pods_state", |pod, container| {
        pod.container_status(&container.name)
            .and_then(|status| status.resources.as_ref())
            .or(container.resources.as_ref())
    }),
];

/// By pod UID.
type Entries = Map<String, Value>;

struct Checkpoint {
    path: PathBuf,
    source: Source,
    /// What the file held at our start. A pod's entry stays until it has published, or is known to be gone.
    inherited: Entries,
    written: String,
}

pub(crate) async fn keep(root_dir: PathBuf, pods: Registry, sources: [watch::Receiver<PodSet>; 2]) {
    let mut changes = pods.subscribe();
    let mut checkpoints = FILES.map(|(name, source)| {
        let path = root_dir.join(name);
        Checkpoint {
            inherited: read(&path).unwrap_or_default(),
            path,
            source,
            written: String::new(),
        }
    });
    let is_gone = |uid: &str| {
        let lacks = |source: &PodSet| source.is_complete && !source.has(uid);
        sources.iter().all(|source| lacks(&source.borrow()))
    };
    while changes.changed().await.is_ok() {
        let mut snapshots = pods.all();
        snapshots.retain(|snapshot| snapshot.pod.pod_status().start_time.is_some());
        for checkpoint in &mut checkpoints {
            checkpoint.inherited.retain(|uid, _| !is_gone(uid));
            checkpoint.update(&snapshots).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

impl Checkpoint {
    async fn update(&mut self, snapshots: &[Arc<Snapshot>]) {
        for snapshot in snapshots {
            self.inherited.remove(snapshot.pod.pod_uid());
        }
        let mut entries = self.inherited.clone();
        entries.extend(
            snapshots
                .iter()
                .filter_map(|snapshot| entry(&snapshot.pod, self.source)),
        );
        let (path, content) = (self.path.clone(), encode(&entries));
        if content == self.written {
            return;
        }
        let write = move || whole_file::write(&path, content.as_bytes(), 0o600).map(|()| content);
        match tokio::task::spawn_blocking(write)
            .await
            .unwrap_or_else(|error| Err(error.into()))
        {
            Ok(content) => self.written = content,
            Err(error) => tracing::warn!(%error, "cannot write {}", self.path.display()),
        }
    }
}

/// Upstream reads a missing container as one that asks for nothing.
fn entry(pod: &Pod, source: Source) -> Option<(String, Value)> {
    let containers = pod.declared_containers().filter_map(|container| {
        let resources =
            source(pod, container).filter(|own| own.requests.is_some() || own.limits.is_some())?;
        Some((container.name.clone(), json!(resources)))
    });
    let containers: Map<_, _> = containers.collect();
    let entry = (!containers.is_empty()).then(|| json!({"ContainerResources": containers}))?;
    Some((pod.pod_uid().to_owned(), entry))
}

fn encode(entries: &Entries) -> String {
    let data = json!({"entries": entries}).to_string();
    json!({"checksum": fnv32(format!("(string){data}").as_bytes()), "data": data}).to_string()
}

/// None for a file that is missing or damaged, which has nothing to keep.
fn read(path: &Path) -> Option<Entries> {
    let file: Value = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    let data: Value = serde_json::from_str(file["data"].as_str()?).ok()?;
    data["entries"].as_object().cloned()
}
