//! `/checkpoint`: has the runtime save a running container's state to an archive.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::request::{HttpError, QueryParams, find_pod};
use super::state::ServerState;
use crate::pod_store::PodSnapshot;
use crate::runtime::{self, cri};
use crate::spec::PodExt;

/// An archive holds all of a container's memory, so only root may read it.
const DIRECTORY_MODE: u32 = 0o700;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the container is not running")]
    NotRunning,
    #[error("cannot create the directory of checkpoints: {0}")]
    Directory(std::io::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
}

pub(super) async fn serve(
    State(state): State<Arc<ServerState>>,
    Path((namespace, name, container)): Path<(String, String, String)>,
    query: QueryParams,
) -> Result<Json<Value>, HttpError> {
    let pod = find_pod(&state.pods, &format!("{namespace}/{name}"))?;
    if !has_container(&pod.pod, &container) {
        return Err(HttpError::not_found(format!(
            "container {container} does not exist"
        )));
    }
    // Upstream answers a malformed timeout with 404 too.
    let seconds = query
        .all("timeout")
        .last()
        .map(str::parse::<u32>)
        .transpose();
    let seconds =
        seconds.map_err(|_| HttpError::not_found("cannot parse value of timeout parameter"))?;
    let timeout = Duration::from_secs(seconds.unwrap_or_default().into());
    match checkpoint(&state, &pod, &container, timeout).await {
        Ok(archive) => Ok(Json(json!({"items": [archive]}))),
        Err(error) => Err(HttpError::internal(format!(
            "checkpointing of {namespace}/{name}/{container} failed ({error})"
        ))),
    }
}

fn has_container(pod: &Pod, name: &str) -> bool {
    let mut ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    pod.init_and_regular_containers().any(|it| it.name == name)
        || ephemeral.any(|it| it.name == name)
}

/// Returns the archive's path. As upstream, `timeout` can only lengthen `runtimeRequestTimeout`.
async fn checkpoint(
    state: &ServerState,
    pod: &PodSnapshot,
    container: &str,
    timeout: Duration,
) -> Result<String, Error> {
    let running = pod
        .runtime_status
        .instances_of(container)
        .find(|it| it.is_running());
    let container_id = running.ok_or(Error::NotRunning)?.id.to_string();
    let directory = state.config.root_dir.join("checkpoints");
    let archive = directory.join(archive_name(&pod.pod, container, Timestamp::now()));
    component::blocking(move || {
        DirBuilder::new()
            .recursive(true)
            .mode(DIRECTORY_MODE)
            .create(directory)
    })
    .await
    .map_err(Error::Directory)?;
    let timeout = timeout.max(state.config.runtime_request_timeout);
    let location = archive.to_string_lossy().into_owned();
    let request = cri::CheckpointContainerRequest {
        container_id,
        location: location.clone(),
        timeout: timeout.as_secs().cast_signed(),
    };
    state.runtime.call_with_timeout(timeout, request).await?;
    Ok(location)
}

fn archive_name(pod: &Pod, container: &str, now: Timestamp) -> String {
    let (name, namespace) = (pod.pod_name(), pod.pod_namespace());
    format!("checkpoint-{name}_{namespace}-{container}-{now:.0}.tar")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_has_upstreams_name() {
        let pod = json!({"metadata": {"name": "web", "namespace": "shop"}});
        let now = "2026-01-02T03:04:05.678Z".parse().unwrap();
        assert_eq!(
            archive_name(&serde_json::from_value(pod).unwrap(), "main", now),
            "checkpoint-web_shop-main-2026-01-02T03:04:05Z.tar"
        );
    }
}
