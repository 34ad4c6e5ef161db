//! `/pods` and `/runningpods`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::request::HttpError;
use super::state::ServerState;
use crate::runtime::{cri, labels};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PodList<T> {
    kind: &'static str,
    api_version: &'static str,
    metadata: Value,
    items: Vec<T>,
}

fn pod_list(items: impl IntoIterator<Item = impl Serialize>) -> Response {
    let items = items.into_iter().collect();
    Json(PodList {
        kind: "PodList",
        api_version: "v1",
        metadata: json!({}),
        items,
    })
    .into_response()
}

pub(super) async fn list(State(state): State<Arc<ServerState>>) -> Response {
    pod_list(state.pods.all().iter().map(|snapshot| &snapshot.pod))
}

/// The pods that the runtime is running, including any that the kubelet does not want.
pub(super) async fn list_running(
    State(state): State<Arc<ServerState>>,
) -> Result<Response, HttpError> {
    let (sandboxes, containers) = state
        .runtime
        .list_sandboxes_and_containers(Default::default())
        .await?;
    let ready = sandboxes
        .iter()
        .filter(|sandbox| sandbox.state() == cri::PodSandboxState::SandboxReady);
    let by_uid: BTreeMap<_, _> = ready
        .filter_map(|sandbox| sandbox.metadata.as_ref())
        .map(|pod| (&pod.uid, pod))
        .collect();
    Ok(pod_list(by_uid.into_values().map(|pod| {
        let running = containers.iter().filter(|container| {
            container.state() == cri::ContainerState::ContainerRunning
                && container.labels.get(labels::POD_UID) == Some(&pod.uid)
        });
        let describe = |container: &cri::Container| {
            let image = container.image.as_ref().map(|image| &image.image);
            json!({"name": container.labels.get(labels::CONTAINER_NAME), "image": image, "resources": {}})
        };
        json!({
            "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "spec": {"containers": running.map(describe).collect::<Vec<_>>()},
            "status": {},
        })
    })))
}
