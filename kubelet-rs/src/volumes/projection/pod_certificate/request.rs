//! Creates a PodCertificateRequest, and watches it until its signer has answered.

use std::collections::BTreeMap;
use std::time::Duration;

use component::Api;
use component::api::status_code;
use component::watch::{self, Event, Selector};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::StatusCode;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::PodCertificateRequestStatus;
use k8s_openapi::api::core::v1::{Node, ServiceAccount};
use kube::api::ObjectMeta;
use kube::{Client, Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::key::Key;
use crate::spec::PodExt;
use crate::volumes::certificates_api::{Kind, Object, V1_ALPHA_1, V1_BETA_1, served_version};
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;

/// A request of this age is given up when its watch fails, since the API server may have dropped its version.
const UNWATCHABLE_REQUEST_TIMEOUT: Duration = Duration::from_mins(10);

/// What the pod's spec asks for.
pub(super) struct RequestOptions {
    pub(super) signer_name: String,
    pub(super) max_expiration_seconds: Option<i32>,
    pub(super) user_annotations: Option<BTreeMap<String, String>>,
}

type Request = Object<RequestSpec, PodCertificateRequestStatus>;

/// The fields of all versions.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestSpec {
    signer_name: String,
    pod_name: String,
    #[serde(rename = "podUID")]
    pod_uid: String,
    service_account_name: String,
    #[serde(rename = "serviceAccountUID")]
    service_account_uid: String,
    node_name: String,
    #[serde(rename = "nodeUID")]
    node_uid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_expiration_seconds: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unverified_user_annotations: Option<BTreeMap<String, String>>,
    #[serde(rename = "stubPKCS10Request", skip_serializing_if = "Option::is_none")]
    stub_request: Option<ByteString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pkix_public_key: Option<ByteString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proof_of_possession: Option<ByteString>,
}

impl Kind for RequestSpec {
    const KIND: &str = "PodCertificateRequest";
    const PLURAL: &str = "podcertificaterequests";
}

#[derive(Clone)]
pub(super) enum Answer {
    Issued(PodCertificateRequestStatus),
    Denied {
        reason: String,
        message: String,
    },
    Failed {
        reason: String,
        message: String,
    },
    /// The request was deleted before its signer answered, or can no longer be watched.
    Lost,
}

pub(super) struct PendingRequest {
    /// With its namespace.
    pub(super) name: String,
    created_at: Instant,
    events: BoxStream<'static, Result<Event<Request>, watch::Error>>,
    /// Whether the list that is in progress has had the request.
    is_listed: bool,
    answer: Option<Answer>,
}

impl PendingRequest {
    pub(super) async fn create(
        task: &VolumeTask,
        options: &RequestOptions,
        key: &Key,
    ) -> Result<Self, Error> {
        if task.context.connection.is_standalone() {
            failed_precondition!("cannot request a certificate: this node has no API server");
        }
        let action = "find the API of PodCertificateRequests".to_owned();
        let Some(version) = task.request(action, served_version::<RequestSpec>).await? else {
            failed_precondition!("the API server has no PodCertificateRequests in any version")
        };
        let metadata = ObjectMeta {
            generate_name: Some("req-".to_owned()),
            namespace: Some(task.namespace.clone()),
            owner_references: Some(Vec::from_iter(task.pod().owner_ref(&()))),
            ..ObjectMeta::default()
        };
        let spec = spec_without_key(task, options).await?;
        let post = |client| post(client, version, metadata, spec, key);
        let created = task
            .request("create a PodCertificateRequest".to_owned(), post)
            .await?;
        let name = created.name_any();
        // A node may watch only the requests that name it.
        let fields = format!(
            "spec.nodeName={},metadata.name={name}",
            task.context.node_name
        );
        let selector = Selector::by_fields(&fields)
            .in_namespace(&task.namespace)
            .in_version(version);
        Ok(Self {
            name: format!("{}/{name}", task.namespace),
            created_at: Instant::now(),
            events: watch::all_with_errors(task.context.connection.clone(), selector),
            is_listed: false,
            answer: None,
        })
    }

    /// Cancel-safe, and returns the same answer each time.
    pub(super) async fn answer(&mut self) -> Answer {
        loop {
            if let Some(answer) = &self.answer {
                return answer.clone();
            }
            self.answer = match self.events.next().await {
                Some(Ok(Event::Init)) => {
                    self.is_listed = false;
                    None
                }
                Some(Ok(Event::InitApply(request) | Event::Apply(request))) => {
                    self.is_listed = true;
                    request.status.and_then(answer_in)
                }
                Some(Ok(Event::InitDone)) if self.is_listed => None,
                Some(Err(_)) if self.created_at.elapsed() < UNWATCHABLE_REQUEST_TIMEOUT => None,
                _ => Some(Answer::Lost),
            };
        }
    }
}

async fn spec_without_key(
    task: &VolumeTask,
    options: &RequestOptions,
) -> Result<RequestSpec, Error> {
    let pod = task.pod();
    let Some(account_name) = &pod.pod_spec().service_account_name else {
        failed_precondition!("the pod has no service account to request a certificate for")
    };
    let get = |client| async {
        Api::<ServiceAccount>::namespaced(client, &task.namespace)
            .get(account_name)
            .await
    };
    let account = task
        .request(format!("read service account {account_name:?}"), get)
        .await?;
    let node_name = &task.context.node_name;
    let get = |client| async { Api::<Node>::all(client).get(node_name).await };
    let node = task.request("read this Node".to_owned(), get).await?;
    Ok(RequestSpec {
        signer_name: options.signer_name.clone(),
        pod_name: pod.name_any(),
        pod_uid: pod.uid().unwrap_or_default(),
        service_account_name: account_name.clone(),
        service_account_uid: account.uid().unwrap_or_default(),
        node_name: node_name.clone(),
        node_uid: node.uid().unwrap_or_default(),
        max_expiration_seconds: options.max_expiration_seconds,
        unverified_user_annotations: options.user_annotations.clone(),
        ..RequestSpec::default()
    })
}

/// `v1alpha1` takes a signature of the pod's UID, and `v1` a stub request. `v1beta1` takes the stub only from 1.36.
async fn post(
    client: Client,
    version: &str,
    metadata: ObjectMeta,
    spec: RequestSpec,
    key: &Key,
) -> kube::Result<Request> {
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    let api = Api::<Request>::namespaced(client, namespace).in_version(version);
    let mut request = Request {
        metadata,
        spec,
        status: None,
    };
    if version != V1_ALPHA_1 {
        request.spec.stub_request = Some(ByteString(key.stub_request.clone()));
        let is_invalid = |error: &kube::Error| {
            status_code(error) == Some(StatusCode::UNPROCESSABLE_ENTITY.as_u16())
        };
        match api.create(&request).await {
            Err(error) if version == V1_BETA_1 && is_invalid(&error) => {}
            outcome => return outcome,
        }
    }
    request.spec.stub_request = None;
    request.spec.pkix_public_key = Some(ByteString(key.public_key.clone()));
    request.spec.proof_of_possession = Some(ByteString(key.pod_uid_signature.clone()));
    api.create(&request).await
}

fn answer_in(status: PodCertificateRequestStatus) -> Option<Answer> {
    status.conditions.iter().flatten().find_map(|condition| {
        let reason = condition.reason.clone();
        let message = condition.message.clone();
        match condition.type_.as_str() {
            "Issued" => Some(Answer::Issued(status.clone())),
            "Denied" => Some(Answer::Denied { reason, message }),
            "Failed" => Some(Answer::Failed { reason, message }),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use kube::client::Body;
    use serde_json::Value;

    use super::*;
    use crate::volumes::certificates_api::V1;

    const STUB: &str = "stubPKCS10Request";
    const SIGNATURE: &str = "proofOfPossession";

    /// Posts to a server that finds a request invalid unless it has one of these proofs. Returns what was accepted.
    async fn accepted_spec(version: &'static str, proofs: &'static [&str]) -> Option<RequestSpec> {
        let answer = move |request: http::Request<Body>| async move {
            let path =
                format!("/apis/certificates.k8s.io/{version}/namespaces/a/podcertificaterequests");
            assert_eq!(request.uri().path(), path);
            let body = request.into_body().collect_bytes().await.unwrap();
            let object: Value = serde_json::from_slice(&body).unwrap();
            let is_valid = proofs.iter().any(|proof| object["spec"][proof].is_string());
            let code = if is_valid { 201 } else { 422 };
            let body = if is_valid { body.to_vec() } else { Vec::new() };
            http::Response::builder()
                .status(code)
                .body(Body::from(body))
        };
        let client = Client::new(tower::service_fn(answer), "default");
        let metadata = ObjectMeta {
            namespace: Some("a".into()),
            ..ObjectMeta::default()
        };
        let key = super::super::key::generate("ED25519", "uid").await.unwrap();
        let created = post(client, version, metadata, RequestSpec::default(), &key).await;
        Some(created.ok()?.spec)
    }

    #[tokio::test]
    async fn each_release_gets_the_newest_proof_that_it_takes_and_no_other() {
        let sent = async |version, proofs| {
            let spec = accepted_spec(version, proofs).await?;
            Some(
                [
                    spec.stub_request,
                    spec.pkix_public_key,
                    spec.proof_of_possession,
                ]
                .map(|field| field.is_some()),
            )
        };
        let stub = Some([true, false, false]);
        let signature = Some([false, true, true]);
        assert_eq!(sent(V1_ALPHA_1, &[SIGNATURE]).await, signature, "1.34");
        assert_eq!(sent(V1_BETA_1, &[SIGNATURE]).await, signature, "1.35");
        assert_eq!(sent(V1_BETA_1, &[SIGNATURE, STUB]).await, stub, "1.36");
        assert_eq!(sent(V1, &[STUB]).await, stub, "1.37");
    }
}
