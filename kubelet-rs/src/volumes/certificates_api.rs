//! The kinds in `certificates.k8s.io` that each release serves under another version.

use std::borrow::Cow;

use component::api::{status_code, with_request_timeout};
use http::StatusCode;
use kube::api::ObjectMeta;
use kube::core::DynamicResourceScope;
use kube::{Client, Resource};
use pem::{EncodeConfig, LineEnding, Pem};
use serde::{Deserialize, Serialize};

const GROUP: &str = "certificates.k8s.io";
pub(super) const V1: &str = "v1";
pub(super) const V1_BETA_1: &str = "v1beta1";
pub(super) const V1_ALPHA_1: &str = "v1alpha1";

/// An object of any version. The generated types refuse an `apiVersion` that is not their own.
#[derive(Deserialize, Serialize)]
pub(super) struct Object<Spec, Status = ()> {
    pub(super) metadata: ObjectMeta,
    pub(super) spec: Spec,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) status: Option<Status>,
}

/// Implemented by the spec of each kind.
pub(super) trait Kind {
    const KIND: &str;
    const PLURAL: &str;
}

impl<Spec: Kind, Status> Resource for Object<Spec, Status> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        Spec::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        V1.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        Spec::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// The newest version in which the API server has the kind, if any. It can change when the server is upgraded.
pub(super) async fn served_version<Spec: Kind>(
    client: Client,
) -> kube::Result<Option<&'static str>> {
    for version in [V1, V1_BETA_1, V1_ALPHA_1] {
        let api_version = format!("{GROUP}/{version}");
        match with_request_timeout(client.list_api_group_resources(&api_version)).await {
            Ok(list)
                if list
                    .resources
                    .iter()
                    .any(|resource| resource.name == Spec::PLURAL) =>
            {
                return Ok(Some(version));
            }
            Err(error) if status_code(&error) != Some(StatusCode::NOT_FOUND.as_u16()) => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The contents of the PEM blocks in a text, without the comments and headers around them.
pub(super) fn decode_pem(text: &str) -> Result<Vec<Vec<u8>>, pem::PemError> {
    let blocks = pem::parse_many(text)?;
    Ok(blocks.into_iter().map(Pem::into_contents).collect())
}

pub(super) fn encode_pem(label: &str, der: &[u8]) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_config(&Pem::new(label, der), config)
}

pub(super) fn encode_certificates<'a>(
    certificates: impl IntoIterator<Item = &'a Vec<u8>>,
) -> String {
    let blocks = certificates
        .into_iter()
        .map(|der| encode_pem("CERTIFICATE", der));
    blocks.collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::certificates::v1::ClusterTrustBundleSpec;
    use serde_json::json;

    use super::*;

    /// A server that has the kind in these versions, and only other kinds in `v1` otherwise.
    fn server(versions: &'static [&str]) -> Client {
        let answer = move |request: http::Request<kube::client::Body>| async move {
            let version = request.uri().path().rsplit('/').next().unwrap();
            let (code, name) = match version {
                _ if versions.contains(&version) => (200, "clustertrustbundles"),
                V1 => (200, "certificatesigningrequests"),
                _ => (404, ""),
            };
            let list = json!({"code": code, "resources": [{"name": name}]}).to_string();
            http::Response::builder()
                .status(code)
                .body(kube::client::Body::from(list.into_bytes()))
        };
        Client::new(tower::service_fn(answer), "default")
    }

    #[tokio::test]
    async fn the_newest_version_that_has_the_kind_is_used() {
        let version = async |versions| {
            served_version::<ClusterTrustBundleSpec>(server(versions))
                .await
                .unwrap()
        };
        assert_eq!(version(&[V1_BETA_1, V1]).await, Some(V1));
        assert_eq!(version(&[V1_ALPHA_1, V1_BETA_1]).await, Some(V1_BETA_1));
        assert_eq!(version(&[V1_ALPHA_1]).await, Some(V1_ALPHA_1));
        assert_eq!(version(&[]).await, None);
    }
}
