//! The content of upstream's files under `image_manager/`, and which credentials a record lets in.

use std::collections::BTreeMap;

use component::document::null_as_empty;
use component::features::Release;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

/// As upstream's `writeRecordWhileMatchingLimit`, so that short-lived namespaces cannot grow a record without bound.
const MAX_MATCHED_SECRETS: usize = 100;

/// Both versions have the same fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ApiVersion {
    #[serde(rename = "kubelet.config.k8s.io/v1alpha1")]
    V1Alpha1,
    #[serde(rename = "kubelet.config.k8s.io/v1beta1")]
    V1Beta1,
}

impl ApiVersion {
    pub(super) fn of(release: Release) -> Self {
        if release == Release::V1_34 {
            Self::V1Alpha1
        } else {
            Self::V1Beta1
        }
    }
}

/// Decoding is strict, as upstream's is: an unknown field might be a restriction.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all_fields = "camelCase", deny_unknown_fields)]
pub(super) enum Document {
    ImagePullIntent {
        api_version: ApiVersion,
        /// As the pod spells it.
        image: String,
    },
    ImagePulledRecord {
        api_version: ApiVersion,
        last_updated_time: Option<Time>,
        /// The image's ID.
        image_ref: String,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        credential_mapping: CredentialMapping,
    },
}

impl Document {
    pub(super) fn api_version_mut(&mut self) -> &mut ApiVersion {
        let (Self::ImagePullIntent { api_version, .. }
        | Self::ImagePulledRecord { api_version, .. }) = self;
        api_version
    }
}

/// By the image's name as the pod spells it, without tag or digest.
pub(super) type CredentialMapping = BTreeMap<String, ImagePullCredentials>;

/// Who is known to have access to an image. The default is nobody.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ImagePullCredentials {
    #[serde(
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "null_as_empty"
    )]
    kubernetes_secrets: Vec<ImagePullSecret>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kubernetes_service_accounts: Vec<ImagePullServiceAccount>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    node_pods_accessible: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ImagePullSecret {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) credential_hash: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImagePullServiceAccount {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

/// Whose credential a pull is made with.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CredentialSource {
    /// One that every pod of the node gets, or none at all.
    Node,
    Secret(ImagePullSecret),
    ServiceAccount(ImagePullServiceAccount),
}

impl ImagePullSecret {
    fn is_same_object(&self, other: &Self) -> bool {
        (&self.uid, &self.namespace, &self.name) == (&other.uid, &other.namespace, &other.name)
    }

    fn has_same_login(&self, other: &Self) -> bool {
        !self.credential_hash.is_empty() && self.credential_hash == other.credential_hash
    }
}

impl ImagePullCredentials {
    pub(crate) fn is_open_to_all(&self) -> bool {
        self.node_pods_accessible
    }

    pub(crate) fn has_service_accounts(&self) -> bool {
        !self.kubernetes_service_accounts.is_empty()
    }

    /// A Secret is known by its login, and also by its identity, so that its password can be rotated.
    pub(crate) fn allows(&self, source: &CredentialSource) -> bool {
        self.node_pods_accessible
            || match source {
                CredentialSource::Node => false,
                CredentialSource::Secret(secret) => self
                    .kubernetes_secrets
                    .iter()
                    .any(|known| known.has_same_login(secret) || known.is_same_object(secret)),
                CredentialSource::ServiceAccount(account) => {
                    self.kubernetes_service_accounts.contains(account)
                }
            }
    }

    /// Whether a source that [`Self::allows`] is a copy or a rotation of a known Secret, and so worth adding.
    pub(crate) fn should_learn(&self, source: &CredentialSource) -> bool {
        let known = &self.kubernetes_secrets;
        matches!(source, CredentialSource::Secret(secret)
            if known.len() < MAX_MATCHED_SECRETS && !known.contains(secret))
    }

    pub(super) fn add(&mut self, source: CredentialSource) {
        if self.node_pods_accessible {
            return;
        }
        match source {
            CredentialSource::Node => {
                *self = Self {
                    node_pods_accessible: true,
                    ..Self::default()
                };
            }
            CredentialSource::Secret(secret) => {
                let secrets = &mut self.kubernetes_secrets;
                match secrets.iter_mut().find(|old| old.is_same_object(&secret)) {
                    Some(old) => *old = secret,
                    None => secrets.push(secret),
                }
            }
            CredentialSource::ServiceAccount(account) => {
                if !self.kubernetes_service_accounts.contains(&account) {
                    self.kubernetes_service_accounts.push(account);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(uid: &str, hash: &str) -> CredentialSource {
        CredentialSource::Secret(ImagePullSecret {
            uid: uid.into(),
            namespace: "team".into(),
            name: "login".into(),
            credential_hash: hash.into(),
        })
    }

    fn account(uid: &str) -> CredentialSource {
        CredentialSource::ServiceAccount(ImagePullServiceAccount {
            uid: uid.into(),
            namespace: "team".into(),
            name: "default".into(),
        })
    }

    #[test]
    fn a_secret_matches_by_login_or_identity_and_an_account_by_identity() {
        let mut known = ImagePullCredentials::default();
        for source in [secret("1", "a"), secret("2", ""), account("3")] {
            assert!(!known.allows(&source));
            known.add(source);
        }
        for source in [secret("1", "rotated"), secret("copy", "a"), account("3")] {
            assert!(known.allows(&source), "{source:?}");
        }
        let strangers = [
            secret("recreated", "b"),
            secret("unhashed", ""),
            account("recreated"),
            CredentialSource::Node,
        ];
        assert!(!strangers.iter().any(|source| known.allows(source)));

        known.add(secret("1", "rotated"));
        assert!(!known.allows(&secret("copy", "a")));
        known.add(CredentialSource::Node);
        assert!(strangers.iter().all(|source| known.allows(source)));
    }

    #[test]
    fn a_public_image_in_a_record_of_1_34_serves_every_pod() {
        let written = r#"{"kubernetesSecrets": null, "nodePodsAccessible": true}"#;
        let known: ImagePullCredentials = serde_json::from_str(written).unwrap();
        assert!(known.allows(&CredentialSource::Node));
    }

    #[test]
    fn copies_of_a_secret_are_learned_up_to_a_limit() {
        let mut known = ImagePullCredentials::default();
        for uid in 0..MAX_MATCHED_SECRETS {
            let copy = secret(&uid.to_string(), "a");
            assert!(known.should_learn(&copy));
            known.add(copy.clone());
            assert!(!known.should_learn(&copy));
        }
        let another = secret("another", "a");
        assert!(known.allows(&another) && !known.should_learn(&another));
    }
}
