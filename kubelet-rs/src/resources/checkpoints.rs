//! Writes upstream's checkpoints of pods' allocated and actuated resources. This kubelet relies on pod status instead,
//! but without them the upstream kubelet would undo a resize, or restart a container, when it takes over the node.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use component::atomic_file;
use component::features::{Features, Gate};
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::hash::fnv1a_32;
use crate::ids::PodUid;
use crate::pod_store::{PodSnapshot, PodStore};
use crate::sources::PodSet;
use crate::spec::PodExt;
use crate::spec::resize::{RESIZABLE_RESOURCES, published_pod_level_resources};

/// Limits the number of writes while many pods start.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(250);
const FILE_MODE: u32 = 0o600;

/// Which of a pod's resources a checkpoint records.
#[derive(Clone, Copy)]
enum Kind {
    Allocated,
    Actuated {
        /// Upstream records the limits that a container inherits from the pod once it can resize those.
        with_inherited_limits: bool,
    },
}

/// Keyed by pod UID.
type PodEntries = Map<String, Value>;

struct Checkpoint {
    path: PathBuf,
    kind: Kind,
    /// The file's entries at startup. Each is kept until its pod publishes a status or is known to be deleted.
    restored: PodEntries,
    last_written: String,
}

pub(crate) async fn write_on_change(
    root_dir: PathBuf,
    features: Features,
    pods: PodStore,
    sources: [watch::Receiver<PodSet>; 2],
) {
    let mut changes = pods.subscribe();
    let with_inherited_limits = features.enabled(Gate::InPlacePodLevelResourcesVerticalScaling);
    let files = [
        ("allocated_pods_state", Kind::Allocated),
        (
            "actuated_pods_state",
            Kind::Actuated {
                with_inherited_limits,
            },
        ),
    ];
    let mut checkpoints = component::blocking(move || {
        files.map(|(name, kind)| Checkpoint::restore(root_dir.join(name), kind))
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
    fn restore(path: PathBuf, kind: Kind) -> Self {
        Self {
            restored: read(&path).unwrap_or_default(),
            path,
            kind,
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
                .filter_map(|snapshot| pod_entry(&snapshot.pod, self.kind)),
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

/// Leaves out containers without requests or limits, since upstream reads a missing container that way. It reads
/// missing pod-level resources as none, and would take them from the pod.
fn pod_entry(pod: &Pod, kind: Kind) -> Option<(String, Value)> {
    let pod_level = kind.of_pod(pod);
    let containers = pod.init_and_regular_containers().filter_map(|container| {
        let resources = kind.of_container(pod, container, pod_level.as_ref());
        let is_set = resources.requests.is_some() || resources.limits.is_some();
        is_set.then(|| (container.name.clone(), json!(resources)))
    });
    let containers: Map<_, _> = containers.collect();
    let is_needed = !containers.is_empty() || pod_level.is_some();
    let mut entry = is_needed.then(|| json!({"ContainerResources": containers}))?;
    if let Some(resources) = pod_level {
        entry["PodLevelResources"] = json!(resources);
    }
    Some((pod.pod_uid().to_string(), entry))
}

impl Kind {
    fn of_pod(self, pod: &Pod) -> Option<ResourceRequirements> {
        let actuated = match self {
            Self::Allocated => None,
            Self::Actuated { .. } => published_pod_level_resources(pod, pod.pod_status()),
        };
        actuated.or_else(|| pod.pod_spec().resources.clone())
    }

    fn of_container(
        self,
        pod: &Pod,
        container: &Container,
        pod_level: Option<&ResourceRequirements>,
    ) -> ResourceRequirements {
        let allocated = container.resources.clone();
        let Self::Actuated {
            with_inherited_limits,
        } = self
        else {
            return allocated.unwrap_or_default();
        };
        let status = pod.container_status(&container.name);
        let actuated = status.and_then(|status| status.resources.clone());
        let mut actuated = actuated.or(allocated).unwrap_or_default();
        let pod_limits = pod_level.and_then(|resources| resources.limits.as_ref());
        for (name, limit) in pod_limits.into_iter().flatten() {
            if with_inherited_limits && RESIZABLE_RESOURCES.contains(&name.as_str()) {
                let limits = actuated.limits.get_or_insert_default();
                limits.entry(name.clone()).or_insert_with(|| limit.clone());
            }
        }
        actuated
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_level_resources_are_recorded_as_the_release_expects_them() {
        let pod = serde_json::from_value(json!({
            "metadata": {"uid": "web"},
            "spec": {"containers": [{"name": "main"}], "resources": {"limits": {"cpu": "2"}}, "overhead": {"cpu": "100m"}},
            "status": {"resources": {"limits": {"cpu": "1100m", "memory": "1Gi"}}},
        }))
        .unwrap();
        let entry = |kind| pod_entry(&pod, kind).unwrap().1;
        let cpus = |count| json!({"limits": {"cpu": count}});
        assert_eq!(
            entry(Kind::Allocated),
            json!({"ContainerResources": {}, "PodLevelResources": cpus("2")})
        );
        for (with_inherited_limits, containers) in
            [(false, json!({})), (true, json!({"main": cpus("1")}))]
        {
            assert_eq!(
                entry(Kind::Actuated {
                    with_inherited_limits
                }),
                json!({"ContainerResources": containers, "PodLevelResources": cpus("1")})
            );
        }
    }
}
