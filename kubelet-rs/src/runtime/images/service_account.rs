//! The `tokenAttributes` of a credential provider, by which it gets a token of the pulling pod's service account.

use std::collections::BTreeMap;

use component::{Api, ClientHandle};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use serde::Deserialize;

use super::pull_records::ImagePullServiceAccount;
use crate::spec::PodExt;

/// The only version of the plugins' API that carries a token.
const TOKEN_API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TokenAttributes {
    service_account_token_audience: String,
    pub(super) cache_type: TokenCacheType,
    require_service_account: bool,
    #[serde(default)]
    required_service_account_annotation_keys: Vec<String>,
    #[serde(default)]
    optional_service_account_annotation_keys: Vec<String>,
}

/// Who may share the credentials that a plugin gave for a token.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) enum TokenCacheType {
    /// Only the pod that the token is bound to.
    Token,
    ServiceAccount,
}

/// The pod that an image is pulled for.
#[derive(Clone, Copy)]
pub(crate) struct PullingPod<'a> {
    pub(crate) pod: &'a Pod,
    pub(crate) connection: &'a ClientHandle,
}

/// On whose behalf a plugin is asked.
pub(super) enum Identity {
    Node,
    ServiceAccount(Box<Account>),
    /// The pod lacks what the plugin requires, so the plugin is not run.
    Ineligible,
}

pub(super) struct Account {
    api: Api<ServiceAccount>,
    pub(super) reference: ImagePullServiceAccount,
    token_spec: TokenRequestSpec,
    /// Those that the plugin asked for.
    pub(super) annotations: BTreeMap<String, String>,
    /// Equal for the pods that may share credentials.
    pub(super) cache_scope: String,
}

impl TokenAttributes {
    /// Why a provider with this `apiVersion` cannot have these attributes, if it cannot.
    pub(super) fn violation(&self, api_version: &str) -> Option<String> {
        let required = &self.required_service_account_annotation_keys;
        if api_version != TOKEN_API_VERSION {
            Some(format!("needs the apiVersion {TOKEN_API_VERSION}"))
        } else if self.service_account_token_audience.is_empty() {
            Some("serviceAccountTokenAudience is empty".to_owned())
        } else if !self.require_service_account && !required.is_empty() {
            Some("requiredServiceAccountAnnotationKeys needs requireServiceAccount".to_owned())
        } else {
            let mut optional = self.optional_service_account_annotation_keys.iter();
            let key = optional.find(|key| required.contains(key))?;
            Some(format!(
                "the annotation {key} is both required and optional"
            ))
        }
    }

    /// Reads the account at each pull, since its UID and annotations decide which cached credentials apply.
    pub(super) async fn identity(&self, puller: PullingPod<'_>) -> kube::Result<Identity> {
        let PullingPod { pod, connection } = puller;
        let name = pod.pod_spec().service_account_name.clone();
        let Some(name) = name.filter(|name| !name.is_empty() && !pod.is_static()) else {
            return Ok(if self.require_service_account {
                Identity::Ineligible
            } else {
                Identity::Node
            });
        };
        let api = Api::<ServiceAccount>::namespaced(connection.client().await, pod.pod_namespace());
        let metadata = api.get(&name).await?.metadata;
        let mut annotations = metadata.annotations.unwrap_or_default();
        let required = &self.required_service_account_annotation_keys;
        if !required.iter().all(|key| annotations.contains_key(key)) {
            return Ok(Identity::Ineligible);
        }
        let optional = &self.optional_service_account_annotation_keys;
        annotations.retain(|key, _| required.contains(key) || optional.contains(key));
        let pod_uid = (self.cache_type == TokenCacheType::Token).then_some(&pod.metadata.uid);
        Ok(Identity::ServiceAccount(Box::new(Account {
            api,
            reference: ImagePullServiceAccount {
                uid: metadata.uid.clone().unwrap_or_default(),
                namespace: pod.pod_namespace().to_owned(),
                name,
            },
            token_spec: self.token_spec(pod),
            cache_scope: serde_json::json!([metadata.uid, annotations, pod_uid]).to_string(),
            annotations,
        })))
    }

    fn token_spec(&self, pod: &Pod) -> TokenRequestSpec {
        TokenRequestSpec {
            audiences: Some(vec![self.service_account_token_audience.clone()]),
            attestations: None,
            expiration_seconds: None,
            bound_object_ref: Some(pod.bound_object_ref()),
        }
    }
}

impl Account {
    pub(super) async fn request_token(&self) -> kube::Result<TokenRequest> {
        let request = TokenRequest {
            spec: Some(self.token_spec.clone()),
            ..TokenRequest::default()
        };
        self.api
            .create_subresource("token", &self.reference.name, &request)
            .await
    }
}
