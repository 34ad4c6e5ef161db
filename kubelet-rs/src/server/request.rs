//! What handlers read from a request, and how they refuse one.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use crate::registry::{Registry, Snapshot};
use crate::runtime::{self, Instance};
use crate::spec::PodExt;

#[derive(Debug)]
pub(super) struct Failure(StatusCode, String);

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self(status, message.to_string())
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

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

/// A query string, in which a name may come more than once.
pub(super) struct Parameters(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default()))
    }
}

impl Parameters {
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

    /// As the API reads a boolean: anything but `0` and `false` is true.
    pub(super) fn is_on(&self, name: &str) -> bool {
        self.first(name)
            .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub(super) fn parsed<T: FromStr>(&self, name: &str) -> Result<Option<T>, Failure> {
        let parse = |value: &str| {
            value
                .parse()
                .map_err(|_| Failure::bad_request(format!("invalid {name}: {value:?}")))
        };
        self.first(name)
            .filter(|value| !value.is_empty())
            .map(parse)
            .transpose()
    }
}

/// The pod of `NAMESPACE/NAME[/UID]`.
pub(super) fn find_pod(pods: &Registry, path: &str) -> Result<Arc<Snapshot>, Failure> {
    let found = match path.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] => pods.by_name(namespace, name),
        // A static pod is also known by its mirror's UID, which is not recorded here.
        [namespace, name, uid] => pods
            .by_name(namespace, name)
            .filter(|found| found.pod.pod_uid() == uid || found.pod.is_static()),
        _ => None,
    };
    found.ok_or_else(|| Failure::not_found("pod does not exist"))
}

/// The running container of `NAMESPACE/NAME[/UID]/CONTAINER`.
pub(super) fn find_running(pods: &Registry, path: &str) -> Result<Arc<Instance>, Failure> {
    let (pod, name) = path.rsplit_once('/').unwrap_or_default();
    let running = find_pod(pods, pod)?
        .observed
        .runs(name)
        .find(|run| run.is_running())
        .cloned();
    running.ok_or_else(|| Failure::internal(format!("container not found ({name:?})")))
}
