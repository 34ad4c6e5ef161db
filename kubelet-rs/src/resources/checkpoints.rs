//! Keeps upstream's two records of pods' resources. We go by a pod's status, but without them upstream would undo a
//! resize, or restart a container, when it takes over.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::{Map, json};

use crate::registry::{Registry, Snapshot};
use crate::runtime::labels::fnv32;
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

pub(crate) async fn keep(root_dir: PathBuf, pods: Registry) {
    let (mut changes, mut written) = (pods.subscribe(), [String::new(), String::new()]);
    while changes.changed().await.is_ok() {
        let snapshots = pods.all();
        for ((name, source), written) in FILES.into_iter().zip(&mut written) {
            let (path, content) = (root_dir.join(name), encode(&snapshots, source));
            if content == *written {
                continue;
            }
            let write =
                move || whole_file::write(&path, content.as_bytes(), 0o600).map(|()| content);
            match tokio::task::spawn_blocking(write)
                .await
                .unwrap_or_else(|error| Err(error.into()))
            {
                Ok(content) => *written = content,
                Err(error) => tracing::warn!(%error, "cannot write {name}"),
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// Upstream reads a missing container as one that asks for nothing.
fn encode(snapshots: &[Arc<Snapshot>], source: Source) -> String {
    let entries = snapshots.iter().filter_map(|snapshot| {
        let pod = &*snapshot.pod;
        let containers = pod.declared_containers().filter_map(|container| {
            let resources = source(pod, container)
                .filter(|own| own.requests.is_some() || own.limits.is_some())?;
            Some((container.name.clone(), json!(resources)))
        });
        let containers: Map<_, _> = containers.collect();
        (!containers.is_empty()).then(|| {
            (
                pod.pod_uid().to_owned(),
                json!({"ContainerResources": containers}),
            )
        })
    });
    let data = json!({"entries": entries.collect::<Map<_, _>>()}).to_string();
    json!({"checksum": fnv32(format!("(string){data}").as_bytes()), "data": data}).to_string()
}
