//! Where the files of a projection come from.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, DownwardAPIVolumeFile, KeyToPath, Pod, Secret, VolumeProjection,
};
use tokio::sync::watch;

use super::atomic_writer::{File, Files};

use super::token::Token;
use crate::sources::objects::WatchedObject;
use crate::spec::{PodExt, downward_api};
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::task::{VolumeTask, changed};

const PRIVATE_TOKEN_MODE: i32 = 0o600;

pub(super) enum Source {
    ConfigMap(WatchedObject<ConfigMap>, KeySelection),
    Secret(WatchedObject<Secret>, KeySelection),
    DownwardApi(watch::Receiver<Arc<Pod>>, Vec<DownwardAPIVolumeFile>),
    /// The token, and the path of its file.
    Token(Token, String),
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
    pub(super) fn new(task: &VolumeTask, spec: VolumeProjection) -> Option<Self> {
        let objects = &task.context.objects;
        let keys = |kind, name: &str, items: Option<_>, optional| KeySelection {
            kind,
            name: name.to_owned(),
            items: items.unwrap_or_default(),
            optional: optional == Some(true),
        };
        Some(if let Some(spec) = spec.config_map {
            let keys = keys(ObjectKind::ConfigMap, &spec.name, spec.items, spec.optional);
            Self::ConfigMap(objects.config_map(&task.namespace, &spec.name), keys)
        } else if let Some(spec) = spec.secret {
            Self::Secret(
                objects.secret(&task.namespace, &spec.name),
                keys(ObjectKind::Secret, &spec.name, spec.items, spec.optional),
            )
        } else if let Some(spec) = spec.downward_api {
            Self::DownwardApi(task.pod.clone(), spec.items.unwrap_or_default())
        } else {
            let spec = spec.service_account_token?;
            Self::Token(
                Token::new(spec.audience.unwrap_or_default(), spec.expiration_seconds),
                spec.path,
            )
        })
    }

    pub(super) async fn files(
        &mut self,
        task: &VolumeTask,
        default_mode: i32,
    ) -> Result<Files, Error> {
        match self {
            Self::ConfigMap(watched, keys) => keys.select(
                watched.get().await?.as_deref().map(config_map_data),
                default_mode,
            ),
            Self::Secret(watched, keys) => keys.select(
                watched.get().await?.as_deref().map(secret_data),
                default_mode,
            ),
            Self::DownwardApi(pod, items) => {
                let pod = pod.borrow_and_update().clone();
                let file = |item: &DownwardAPIVolumeFile| {
                    let data = downward_value(task, &pod, item)?.into_bytes();
                    Ok((
                        item.path.as_str().into(),
                        File::new(data, item.mode.unwrap_or(default_mode)),
                    ))
                };
                items.iter().map(file).collect()
            }
            Self::Token(token, path) => {
                let owner = common_run_as_user(&task.pod());
                let group = FsGroup::of(&task.pod());
                // If the user or group that reads the token is known, deny access to everyone else.
                let mode = if owner.is_some() || group.is_some() {
                    PRIVATE_TOKEN_MODE
                } else {
                    default_mode
                };
                let file = File {
                    owner,
                    ..File::new(
                        token
                            .get(task)
                            .await?
                            .token
                            .unwrap_or_default()
                            .into_bytes(),
                        mode,
                    )
                };
                Ok([(path.as_str().into(), file)].into())
            }
        }
    }

    pub(super) async fn changed(&mut self) {
        match self {
            Self::ConfigMap(watched, _) => watched.changed().await,
            Self::Secret(watched, _) => watched.changed().await,
            Self::DownwardApi(pod, items) if items.iter().any(can_change) => changed(pod).await,
            Self::DownwardApi(..) => std::future::pending().await,
            Self::Token(token, _) => token.due().await,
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
    fn select(&self, data: Option<Data>, default_mode: i32) -> Result<Files, Error> {
        let data = match data {
            Some(data) => data,
            None if self.optional => Data::new(),
            None => failed_precondition!("{} {:?} not found", self.kind.as_str(), self.name),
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
                None => failed_precondition!("{}: {}", self.kind.missing_key_message(), item.key),
            }
        }
        Ok(files)
    }
}

/// The user that all of the pod's containers run as, if the spec sets one.
fn common_run_as_user(pod: &Pod) -> Option<u32> {
    let pod_context = pod.pod_spec().security_context.as_ref();
    let pod_user = pod_context.and_then(|context| context.run_as_user);
    let mut users = pod.init_and_regular_containers().map(|container| {
        let context = container.security_context.as_ref();
        context.and_then(|context| context.run_as_user).or(pod_user)
    });
    let first = users.next()??;
    if users.all(|owner| owner == Some(first)) {
        first.try_into().ok()
    } else {
        None
    }
}

/// Every pod's service account volume has its namespace. Skipping immutable fields avoids work on each status update.
fn can_change(item: &DownwardAPIVolumeFile) -> bool {
    let immutable = ["metadata.name", "metadata.namespace", "metadata.uid"];
    item.field_ref
        .as_ref()
        .is_none_or(|field| !immutable.contains(&field.field_path.as_str()))
}

fn downward_value(
    task: &VolumeTask,
    pod: &Pod,
    item: &DownwardAPIVolumeFile,
) -> Result<String, Error> {
    let value = match (&item.field_ref, &item.resource_field_ref) {
        (Some(field), _) => downward_api::field_ref(pod, &field.field_path),
        (None, Some(resource)) => {
            downward_api::resource_field_ref(pod, "", resource, &task.context.allocatable)
        }
        (None, None) => failed_precondition!(
            "the file {:?} has neither fieldRef nor resourceFieldRef",
            item.path
        ),
    };
    value.map_err(|error| Error::FailedPrecondition(format!("the file {:?}: {error}", item.path)))
}
