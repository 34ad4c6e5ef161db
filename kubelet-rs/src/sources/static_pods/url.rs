//! Reads the static pods that `staticPodURL` serves.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use component::document::{self, ErrorKind};
use component::{Causes, blocking, connection};
use http::header::LOCATION;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde_json::Value;
use url::{Position, Url};

use super::loaded::LoadedPod;
use super::manifest::{self, MAX_FILE_BYTES, Manifest};
use crate::config::Config;
use crate::last_error::LastError;
use crate::runtime::RuntimePods;
use crate::sources::PodSet;
use crate::spec::{HTTP_SOURCE, PodExt};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// No message has the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub(crate) enum UrlError {
    #[error("{}", Causes(.0.as_ref()))]
    Request(#[from] tower::BoxError),
    #[error("no answer within {REQUEST_TIMEOUT:?}")]
    TimedOut,
    #[error("the answer is {0}")]
    Status(StatusCode),
    #[error("stopped after {MAX_REDIRECTS} redirects")]
    TooManyRedirects,
    #[error(transparent)]
    Manifest(#[from] ErrorKind),
    #[error("it lists {0} twice")]
    DuplicatePod(String),
}

/// Publishes the pods after each read that succeeds. After any other, the pods stay as they are.
pub(super) async fn poll(
    url: String,
    config: Arc<Config>,
    mut runtime_pods: RuntimePods,
    publish: impl Fn(PodSet),
) {
    let mut loaded = Vec::new();
    let mut last_error = LastError::default();
    loop {
        let fetched = fetch_manifests(&url, &config).await;
        if let Some(error) = last_error.update(fetched.as_ref().err()) {
            tracing::warn!(%error, "cannot read staticPodURL");
        }
        if let Ok(manifests) = fetched {
            let config = config.clone();
            (loaded, runtime_pods) = blocking(move || {
                let loaded = load(manifests, &loaded, &mut runtime_pods, &config);
                (loaded, runtime_pods)
            })
            .await;
            let pods = loaded.iter().map(|loaded| loaded.pod.clone());
            publish(PodSet {
                pods: pods.map(|pod| (pod.pod_uid(), pod)).collect(),
                is_synced: true,
                ..PodSet::default()
            });
        }
        tokio::time::sleep(config.http_check_frequency).await;
    }
}

/// Keeps each of `previous` whose manifest has not changed. Blocks.
fn load(
    manifests: Vec<Manifest>,
    previous: &[LoadedPod],
    runtime_pods: &mut RuntimePods,
    config: &Config,
) -> Vec<LoadedPod> {
    let load_one = |Manifest { pod, digest, .. }| {
        let unchanged = previous.iter().find(|loaded| loaded.digest == digest);
        let new = || LoadedPod::new(pod, digest, HTTP_SOURCE, runtime_pods, &config.root_dir);
        unchanged.cloned().unwrap_or_else(new)
    };
    manifests.into_iter().map(load_one).collect()
}

pub(super) async fn fetch_manifests(url: &str, config: &Config) -> Result<Vec<Manifest>, UrlError> {
    let body = tokio::time::timeout(REQUEST_TIMEOUT, download(url, config)).await;
    let body = body.map_err(|_| UrlError::TimedOut)??;
    let config = config.clone();
    blocking(move || parse(&body, &config)).await
}

async fn download(url: &str, config: &Config) -> Result<bytes::Bytes, UrlError> {
    let first = Url::parse(url).map_err(tower::BoxError::from)?;
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        // The headers may hold credentials, so they do not follow a redirect to another server.
        let is_same_server = url.origin() == first.origin();
        let response = get(&url, config, is_same_server).await?;
        let location = response.headers().get(LOCATION);
        let location = location.and_then(|location| url.join(location.to_str().ok()?).ok());
        match (response.status(), location) {
            (StatusCode::OK, _) => {
                let body = Limited::new(response.into_body(), MAX_FILE_BYTES as usize);
                return Ok(body.collect().await?.to_bytes());
            }
            (status, Some(location)) if status.is_redirection() => url = location,
            (status, _) => return Err(UrlError::Status(status)),
        }
    }
    Err(UrlError::TooManyRedirects)
}

/// The API server's client serves, since it has the system's CAs and Go's rules for web proxies.
async fn get(
    url: &Url,
    config: &Config,
    sends_headers: bool,
) -> Result<Response<Body>, tower::BoxError> {
    let mut server = kube::Config::new(url.origin().ascii_serialization().parse()?);
    if url.scheme() == "http" {
        // No TLS is spoken, and the client would otherwise fail on a host that has no CA bundle.
        server.root_cert = Some(Vec::new());
        server.accept_invalid_certs = true;
    }
    if let Some(password) = url.password() {
        let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
        server.auth_info.username = Some(decode(url.username()).into_owned());
        server.auth_info.password = Some(decode(password).into_owned().into());
    }
    let user_agent = config.features.release.user_agent("kubelet");
    let client = blocking(move || connection::client(server, &user_agent)).await?;
    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery]);
    for (name, values) in sends_headers
        .then_some(config)
        .iter()
        .flat_map(|config| &config.static_pod_url_header)
    {
        for value in values {
            request = request.header(name, value);
        }
    }
    Ok(client.send(request.body(Body::empty())?).await?)
}

/// As upstream's `extractFromURL`: nothing means no pods, and one bad pod spoils its list.
fn parse(body: &[u8], config: &Config) -> Result<Vec<Manifest>, UrlError> {
    if body.is_empty() {
        return Ok(Vec::new());
    }
    let written = document::parse(body)?;
    if written["kind"] != "PodList" {
        return Ok(vec![manifest::from_document(written, config)?]);
    }
    let mut names = BTreeSet::new();
    let read_item = |mut item: Value| {
        document::merge(
            &mut item,
            serde_json::json!({"apiVersion": "v1", "kind": "Pod"}),
        );
        let manifest = manifest::from_document(item, config)?;
        if !names.insert(manifest.pod.full_name()) {
            return Err(UrlError::DuplicatePod(manifest.pod.full_name()));
        }
        Ok(manifest)
    };
    let list = document::decode::<PodList>(written)?.value;
    list.items.into_iter().map(read_item).collect()
}

#[derive(serde::Deserialize)]
struct PodList {
    #[serde(default)]
    items: Vec<Value>,
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "metadata: {name: a}, spec: {containers: [{name: a, image: app}]}";

    fn names(body: &str) -> Result<Vec<String>, String> {
        let config = Config::for_test(&["--hostname-override=node"]);
        let manifests = parse(body.as_bytes(), &config).map_err(|error| error.to_string())?;
        Ok(manifests.iter().map(|one| one.pod.full_name()).collect())
    }

    fn list(items: &str) -> String {
        format!("{{apiVersion: v1, kind: PodList, items: {items}}}")
    }

    #[test]
    fn a_body_is_a_pod_a_list_or_nothing() {
        let one = Ok(vec!["default/a-node".to_owned()]);
        assert_eq!(names(&format!("{{apiVersion: v1, kind: Pod, {POD}}}")), one);
        assert_eq!(names(&list(&format!("[{{{POD}}}]"))), one);
        for empty in [String::new(), list("[]"), list("null")] {
            assert_eq!(names(&empty), Ok(Vec::new()));
        }
    }

    #[test]
    fn anything_else_is_an_error_and_not_an_empty_list() {
        let twice = list(&format!("[{{{POD}}}, {{{POD}}}]"));
        for body in [
            "<html>",
            " ",
            &list("7"),
            &list("[7]"),
            &list("[{}]"),
            &twice,
        ] {
            assert!(names(body).is_err(), "{body}");
        }
    }
}
