//! Where the files of a projection come from.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, DownwardAPIVolumeFile, KeyToPath, Pod, Secret, VolumeProjection,
};
use tokio::sync::watch;

use super::atomic::{File, Files};
use super::sole_user;
use super::token::Token;
use crate::sources::objects::Watched;
use crate::spec::downward;
use crate::volumes::error::{Error, unmet};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::job::{Job, changed};

pub(super) enum Source {
    ConfigMap(Watched<ConfigMap>, Keys),
    Secret(Watched<Secret>, Keys),
    Downward(watch::Receiver<Arc<Pod>>, Vec<DownwardAPIVolumeFile>),
    Token(Token, String),
}

/// Which keys of an object become files.
pub(super) struct Keys {
    object: String,
    /// Upstream's words for a key that it lacks.
    lack: &'static str,
    /// Empty for all of them.
    items: Vec<KeyToPath>,
    optional: bool,
}

impl Source {
    pub(super) fn new(job: &Job, spec: VolumeProjection) -> Option<Self> {
        let objects = &job.node.context.objects;
        let keys = |kind, name: &str, items: Option<_>, optional| Keys {
            object: format!("{kind} {name:?}"),
            lack: match kind {
                "secret" => "references non-existent secret key",
                _ => "configmap references non-existent config key",
            },
            items: items.unwrap_or_default(),
            optional: optional == Some(true),
        };
        Some(if let Some(spec) = spec.config_map {
            let keys = keys("configmap", &spec.name, spec.items, spec.optional);
            Self::ConfigMap(objects.config_map(&job.namespace, &spec.name), keys)
        } else if let Some(spec) = spec.secret {
            Self::Secret(
                objects.secret(&job.namespace, &spec.name),
                keys("secret", &spec.name, spec.items, spec.optional),
            )
        } else if let Some(spec) = spec.downward_api {
            Self::Downward(job.pod.clone(), spec.items.unwrap_or_default())
        } else {
            let spec = spec.service_account_token?;
            Self::Token(
                Token::new(spec.audience.unwrap_or_default(), spec.expiration_seconds),
                spec.path,
            )
        })
    }

    pub(super) async fn files(&mut self, job: &Job, default_mode: i32) -> Result<Files, Error> {
        match self {
            Self::ConfigMap(watched, keys) => {
                keys.select(watched.get().await?.as_deref().map(map_data), default_mode)
            }
            Self::Secret(watched, keys) => keys.select(
                watched.get().await?.as_deref().map(secret_data),
                default_mode,
            ),
            Self::Downward(pod, items) => {
                let pod = pod.borrow_and_update().clone();
                let file = |item: &DownwardAPIVolumeFile| {
                    let data = downward_value(job, &pod, item)?.into_bytes();
                    Ok((
                        item.path.as_str().into(),
                        File::new(data, item.mode.unwrap_or(default_mode)),
                    ))
                };
                items.iter().map(file).collect()
            }
            Self::Token(token, path) => {
                let (user, group) = (sole_user(&job.pod()), FsGroup::of(&job.pod()));
                // When it is known who will read the token, nobody else may.
                let mode = if user.is_some() || group.is_some() {
                    0o600
                } else {
                    default_mode
                };
                let file = File {
                    user,
                    ..File::new(token.get(job).await?.token.into_bytes(), mode)
                };
                Ok([(path.as_str().into(), file)].into())
            }
        }
    }

    pub(super) async fn changed(&mut self) {
        match self {
            Self::ConfigMap(watched, _) => watched.changed().await,
            Self::Secret(watched, _) => watched.changed().await,
            Self::Downward(pod, items) if items.iter().any(can_change) => changed(pod).await,
            Self::Downward(..) => std::future::pending().await,
            Self::Token(token, _) => token.due().await,
        }
    }
}

type Data<'a> = BTreeMap<&'a str, &'a [u8]>;

fn map_data(map: &ConfigMap) -> Data<'_> {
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

impl Keys {
    fn select(&self, data: Option<Data>, default_mode: i32) -> Result<Files, Error> {
        let data = match data {
            Some(data) => data,
            None if self.optional => Data::new(),
            None => unmet!("{} not found", self.object),
        };
        if self.items.is_empty() {
            return Ok(data
                .iter()
                .map(|(key, value)| (key.into(), File::new(value.to_vec(), default_mode)))
                .collect());
        }
        let mut files = Files::new();
        for item in &self.items {
            match data.get(item.key.as_str()) {
                Some(value) => {
                    files.insert(
                        item.path.as_str().into(),
                        File::new(value.to_vec(), item.mode.unwrap_or(default_mode)),
                    );
                }
                None if self.optional => {}
                None => unmet!("{}: {}", self.lack, item.key),
            }
        }
        Ok(files)
    }
}

/// Every pod's service account volume holds its namespace, which need not be looked at on each status update.
fn can_change(item: &DownwardAPIVolumeFile) -> bool {
    let fixed = ["metadata.name", "metadata.namespace", "metadata.uid"];
    item.field_ref
        .as_ref()
        .is_none_or(|field| !fixed.contains(&field.field_path.as_str()))
}

fn downward_value(job: &Job, pod: &Pod, item: &DownwardAPIVolumeFile) -> Result<String, Error> {
    let value = match (&item.field_ref, &item.resource_field_ref) {
        (Some(field), _) => downward::field(pod, &field.field_path),
        (None, Some(resource)) => {
            downward::resource(pod, "", resource, &job.node.context.allocatable)
        }
        (None, None) => unmet!(
            "the file {:?} has neither fieldRef nor resourceFieldRef",
            item.path
        ),
    };
    value.map_err(|error| Error::Unmet(format!("the file {:?}: {error}", item.path)))
}
