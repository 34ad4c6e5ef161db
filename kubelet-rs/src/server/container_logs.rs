//! `/containerLogs`, which serves `kubectl logs`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;

use super::request::{HttpError, QueryParams, find_pod};
use super::state::ServerState;
use crate::ids::{ContainerId, PodUid};
use crate::pod_store::PodStore;
use crate::runtime::logs::LogStream;
use crate::runtime::logs::{self, FollowSignals, LogOptions};
use crate::spec::PodExt;
use crate::spec::api_values::WaitingReason;

pub(super) async fn serve(
    State(state): State<Arc<ServerState>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    query: QueryParams,
) -> Result<Response, HttpError> {
    let selection = log_options(&query)?;
    let snapshot = find_pod(&state.pods, &format!("{namespace}/{pod}"))?;
    let id = container_id(&snapshot.pod, &container, query.is_true("previous"))?;
    let Some(instance) = snapshot
        .runtime_status
        .containers
        .iter()
        .find(|instance| id.ends_with(&*instance.id))
    else {
        return Err(HttpError::bad_request(format!(
            "unable to retrieve container logs for {id}"
        )));
    };
    let follow = query.is_true("follow").then(|| FollowSignals {
        file_changes: state.file_watcher.subscribe(),
        container_stopped: wait_until_stopped(
            state.pods.clone(),
            snapshot.pod.pod_uid(),
            instance.id.clone(),
        )
        .boxed(),
    });
    let chunks = logs::read(instance.log_path.clone().into(), selection, follow).await;
    let chunks = chunks.map_err(|error| {
        HttpError::internal(format!("cannot read {}: {error}", instance.log_path))
    })?;
    Ok((
        [(header::CONTENT_TYPE, "text/plain")],
        Body::from_stream(chunks),
    )
        .into_response())
}

async fn wait_until_stopped(pods: PodStore, uid: PodUid, id: ContainerId) {
    let mut changes = pods.subscribe();
    let has_stopped = changes.wait_for(|pods| {
        pods.get(&uid).is_none_or(|pod| {
            !pod.runtime_status
                .containers
                .iter()
                .any(|instance| instance.id == id && instance.is_running())
        })
    });
    has_stopped.await.ok();
}

fn log_options(query: &QueryParams) -> Result<LogOptions, HttpError> {
    let invalid = |message| Err(HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, message));
    let since = match (
        query.parsed::<i64>("sinceSeconds")?,
        query.parsed("sinceTime")?,
    ) {
        (Some(_), Some(_)) => {
            return invalid("at most one of sinceSeconds and sinceTime may be given");
        }
        (Some(..1), None) => return invalid("sinceSeconds must be greater than 0"),
        (Some(seconds), None) => Timestamp::now()
            .checked_sub(SignedDuration::from_secs(seconds))
            .ok(),
        (None, time) => time,
    };
    let stream = match query.first("stream") {
        None | Some("" | "All") => None,
        Some("Stdout") => Some(LogStream::Stdout),
        Some("Stderr") => Some(LogStream::Stderr),
        Some(_) => return invalid("stream must be All, Stdout or Stderr"),
    };
    let tail_lines = query.parsed("tailLines")?;
    let limit_bytes = query.parsed("limitBytes")?;
    if limit_bytes == Some(0) {
        return invalid("limitBytes must be greater than 0");
    }
    Ok(LogOptions {
        tail_lines,
        since,
        limit_bytes,
        stream,
        timestamps: query.is_true("timestamps"),
    })
}

/// Chooses the container instance from the pod's status, so that the log matches the status that the user sees.
/// As upstream's `validateContainerLogStatus`.
fn container_id<'a>(pod: &'a Pod, container: &str, previous: bool) -> Result<&'a str, HttpError> {
    let subject = format!("container {container:?} in pod {:?}", pod.pod_name());
    let refuse = |problem: &str| HttpError::bad_request(format!("{subject} {problem}"));
    let status = pod
        .container_status(container)
        .ok_or_else(|| refuse("is not available"))?;
    let previous_id = status
        .last_state
        .as_ref()
        .and_then(|state| state.terminated.as_ref()?.container_id.as_deref());
    if previous {
        return previous_id.ok_or_else(|| {
            HttpError::bad_request(format!("previous terminated {subject} not found"))
        });
    }
    let state = status.state.as_ref();
    if let Some(terminated) = state.and_then(|state| state.terminated.as_ref()) {
        return terminated
            .container_id
            .as_deref()
            .or(previous_id)
            .ok_or_else(|| refuse("is terminated"));
    }
    let running = state
        .and_then(|state| state.running.as_ref())
        .and(status.container_id.as_deref());
    running.or(previous_id).ok_or_else(|| {
        let Some(reason) = state.and_then(|state| state.waiting.as_ref()?.reason.as_deref()) else {
            return refuse("is waiting to start - no logs yet");
        };
        match WaitingReason::parse(reason) {
            Some(WaitingReason::ErrImagePull) => {
                refuse("is waiting to start: image can't be pulled")
            }
            Some(WaitingReason::ImagePullBackOff) => {
                refuse("is waiting to start: trying and failing to pull image")
            }
            _ => refuse(&format!("is waiting to start: {reason}")),
        }
    })
}
