//! Where the files of a projection come from.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, ConfigMapProjection, DownwardAPIProjection, DownwardAPIVolumeFile, KeyToPath,
    ObjectFieldSelector, Pod, ResourceFieldSelector, Secret, SecretProjection,
    ServiceAccountTokenProjection, VolumeProjection,
};
use tokio::sync::watch;

use super::access::FileAccess;
use super::atomic_writer::{File, Files};
use super::pod_certificate::PodCertificate;
use super::token::Token;
use super::trust_bundle::TrustBundle;
use crate::sources::objects::WatchedObject;
use crate::spec::downward_api;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::{VolumeTask, changed};

pub(super) enum Source {
    ConfigMap(WatchedObject<ConfigMap>, KeySelection),
    Secret(WatchedObject<Secret>, KeySelection),
    DownwardApi(watch::Receiver<Arc<Pod>>, Vec<DownwardAPIVolumeFile>),
    Token {
        token: Token,
        path: String,
        user: Option<i64>,
    },
    TrustBundle(Box<TrustBundle>),
    PodCertificate(Box<PodCertificate>),
}

/// Which keys of an object become files.
pub(super) struct KeySelection {
    kind: ObjectKind,
    name: String,
    /// If this is empty, all keys become files.
    items: Vec<KeyToPath>,
    optional: bool,
}

#[derive(Clone, Copy)]
enum ObjectKind {
    ConfigMap,
    Secret,
}

/// These texts are upstream's.
impl ObjectKind {
    fn as_str(self) -> &'static str {
        match self {
            Self::ConfigMap => "configmap",
            Self::Secret => "secret",
        }
    }

    fn missing_key_message(self) -> &'static str {
        match self {
            Self::ConfigMap => "configmap references non-existent config key",
            Self::Secret => "references non-existent secret key",
        }
    }
}

impl Source {
    /// The API server lets an entry of `sources` have only one.
    pub(super) fn all_in(
        task: &VolumeTask,
        index: usize,
        spec: VolumeProjection,
    ) -> impl Iterator<Item = Self> {
        let VolumeProjection {
            config_map,
            secret,
            downward_api,
            service_account_token,
            cluster_trust_bundle,
            pod_certificate,
        } = spec;
        let sources = [
            config_map.map(|spec| Self::config_map(task, spec)),
            secret.map(|spec| Self::secret(task, spec)),
            downward_api.map(|DownwardAPIProjection { items }| {
                Self::DownwardApi(task.pod.clone(), items.unwrap_or_default())
            }),
            service_account_token.map(Self::token),
            cluster_trust_bundle.map(|spec| Self::TrustBundle(TrustBundle::new(task, spec).into())),
            pod_certificate
                .map(|spec| Self::PodCertificate(PodCertificate::new(task, index, spec).into())),
        ];
        sources.into_iter().flatten()
    }

    fn config_map(task: &VolumeTask, spec: ConfigMapProjection) -> Self {
        let ConfigMapProjection {
            name,
            items,
            optional,
        } = spec;
        Self::ConfigMap(
            task.context.objects.config_map(&task.namespace, &name),
            KeySelection::new(ObjectKind::ConfigMap, name, items, optional),
        )
    }

    fn secret(task: &VolumeTask, spec: SecretProjection) -> Self {
        let SecretProjection {
            name,
            items,
            optional,
        } = spec;
        Self::Secret(
            task.context.objects.secret(&task.namespace, &name),
            KeySelection::new(ObjectKind::Secret, name, items, optional),
        )
    }

    fn token(spec: ServiceAccountTokenProjection) -> Self {
        let ServiceAccountTokenProjection {
            audience,
            expiration_seconds,
            path,
            user,
        } = spec;
        let token = Token::new(audience.unwrap_or_default(), expiration_seconds);
        Self::Token { token, path, user }
    }

    pub(super) async fn files(
        &mut self,
        task: &VolumeTask,
        defaults: FileAccess,
    ) -> Result<Files, Error> {
        match self {
            Self::ConfigMap(watched, keys) => keys.select(
                watched.get().await?.as_deref().map(config_map_data),
                defaults,
            ),
            Self::Secret(watched, keys) => {
                keys.select(watched.get().await?.as_deref().map(secret_data), defaults)
            }
            Self::DownwardApi(pod, items) => {
                let pod = pod.borrow_and_update().clone();
                let file = |item| downward_file(task, &pod, item, defaults);
                items.iter().map(file).collect()
            }
            Self::Token { token, path, user } => {
                let token = token.get(task).await?.token.unwrap_or_default();
                let file = defaults.for_credential(&task.pod(), *user).file(token)?;
                Ok([(path.as_str().into(), file)].into())
            }
            Self::TrustBundle(bundle) => Box::pin(bundle.files(task, defaults)).await,
            Self::PodCertificate(certificate) => Box::pin(certificate.files(task, defaults)).await,
        }
    }

    pub(super) async fn changed(&mut self) {
        match self {
            Self::ConfigMap(watched, _) => watched.changed().await,
            Self::Secret(watched, _) => watched.changed().await,
            Self::DownwardApi(pod, items) if items.iter().any(can_change) => changed(pod).await,
            Self::DownwardApi(..) => std::future::pending().await,
            Self::Token { token, .. } => token.due().await,
            Self::TrustBundle(bundle) => bundle.changed().await,
            Self::PodCertificate(certificate) => Box::pin(certificate.changed()).await,
        }
    }
}

type Data<'a> = BTreeMap<&'a str, &'a [u8]>;

fn config_map_data(map: &ConfigMap) -> Data<'_> {
    let text = map
        .data
        .iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), value.as_bytes()));
    text.chain(
        map.binary_data
            .iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), &value.0[..])),
    )
    .collect()
}

fn secret_data(secret: &Secret) -> Data<'_> {
    secret
        .data
        .iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), &value.0[..]))
        .collect()
}

impl KeySelection {
    fn new(
        kind: ObjectKind,
        name: String,
        items: Option<Vec<KeyToPath>>,
        optional: Option<bool>,
    ) -> Self {
        Self {
            kind,
            name,
            items: items.unwrap_or_default(),
            optional: optional == Some(true),
        }
    }

    fn select(&self, data: Option<Data>, defaults: FileAccess) -> Result<Files, Error> {
        let data = match data {
            Some(data) => data,
            None if self.optional => Data::new(),
            None => failed_precondition!("{} {:?} not found", self.kind.as_str(), self.name),
        };
        if self.items.is_empty() {
            return data
                .iter()
                .map(|(key, value)| Ok((key.into(), defaults.file(*value)?)))
                .collect();
        }
        let mut files = Files::new();
        for KeyToPath {
            key,
            path,
            mode,
            user,
        } in &self.items
        {
            match data.get(key.as_str()) {
                Some(value) => {
                    files.insert(path.into(), defaults.for_item(*mode, *user).file(*value)?);
                }
                None if self.optional => {}
                None => failed_precondition!("{}: {key}", self.kind.missing_key_message()),
            }
        }
        Ok(files)
    }
}

/// Every pod's service account volume has its namespace. Skipping immutable fields avoids work on each status update.
fn can_change(item: &DownwardAPIVolumeFile) -> bool {
    let immutable = ["metadata.name", "metadata.namespace", "metadata.uid"];
    item.field_ref
        .as_ref()
        .is_none_or(|field| !immutable.contains(&field.field_path.as_str()))
}

fn downward_file(
    task: &VolumeTask,
    pod: &Pod,
    item: &DownwardAPIVolumeFile,
    defaults: FileAccess,
) -> Result<(PathBuf, File), Error> {
    let DownwardAPIVolumeFile {
        path,
        field_ref,
        resource_field_ref,
        mode,
        user,
    } = item;
    let value = match (field_ref, resource_field_ref) {
        (
            Some(ObjectFieldSelector {
                api_version: _,
                field_path,
            }),
            _,
        ) => downward_api::field_ref(pod, field_path),
        (None, Some(resource)) => {
            // The call below reads all three.
            let ResourceFieldSelector {
                container_name: _,
                divisor: _,
                resource: _,
            } = resource;
            downward_api::resource_field_ref(pod, "", resource, &task.context.allocatable)
        }
        (None, None) => {
            failed_precondition!("the file {path:?} has neither fieldRef nor resourceFieldRef")
        }
    };
    let value =
        value.map_err(|error| Error::FailedPrecondition(format!("the file {path:?}: {error}")))?;
    Ok((path.into(), defaults.for_item(*mode, *user).file(value)?))
}
