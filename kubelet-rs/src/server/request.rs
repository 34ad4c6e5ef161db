//! Helpers for handlers: query parameters, pod and container look-ups, and error responses.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use crate::pod_store::{PodSnapshot, PodStore};
use crate::runtime::{self, ContainerInstance};
use crate::spec::PodExt;

/// An error response with a plain-text body.
#[derive(Debug)]
pub(super) struct HttpError {
    status: StatusCode,
    message: String,
}

impl HttpError {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<runtime::Error> for HttpError {
    fn from(error: runtime::Error) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, self.message).into_response()
    }
}

/// A query string, in which a name may appear more than once.
pub(super) struct QueryParams(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for QueryParams {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default()))
    }
}

impl QueryParams {
    pub(super) fn parse(query: &str) -> Self {
        Self(
            url::form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    pub(super) fn first(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    /// Reads a boolean as the API server does: anything but `0` and `false` is true.
    pub(super) fn is_true(&self, name: &str) -> bool {
        self.first(name)
            .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub(super) fn parsed<T: FromStr>(&self, name: &str) -> Result<Option<T>, HttpError> {
        let parse = |value: &str| {
            value
                .parse()
                .map_err(|_| HttpError::bad_request(format!("invalid {name}: {value:?}")))
        };
        self.first(name)
            .filter(|value| !value.is_empty())
            .map(parse)
            .transpose()
    }
}

/// The pod of `NAMESPACE/NAME[/UID]`.
pub(super) fn find_pod(pods: &PodStore, path: &str) -> Result<Arc<PodSnapshot>, HttpError> {
    let found = match path.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] => pods.by_name(namespace, name),
        // Clients may give the UID of a static pod's mirror pod, which is not known here, so any UID matches.
        [namespace, name, uid] => pods
            .by_name(namespace, name)
            .filter(|found| found.pod.pod_uid() == uid || found.pod.is_static()),
        _ => None,
    };
    found.ok_or_else(|| HttpError::not_found("pod does not exist"))
}

/// The pod and the running container of `NAMESPACE/NAME[/UID]/CONTAINER`.
pub(super) fn find_running_container(
    pods: &PodStore,
    path: &str,
) -> Result<(Arc<PodSnapshot>, Arc<ContainerInstance>), HttpError> {
    let (pod_path, name) = path.rsplit_once('/').unwrap_or_default();
    let pod = find_pod(pods, pod_path)?;
    let running = pod
        .runtime_status
        .instances_of(name)
        .find(|instance| instance.is_running())
        .cloned();
    let container =
        running.ok_or_else(|| HttpError::internal(format!("container not found ({name:?})")))?;
    Ok((pod, container))
}
