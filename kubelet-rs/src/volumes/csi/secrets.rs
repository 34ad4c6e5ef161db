//! Reads the Secrets that a volume references for its CSI driver.

use k8s_openapi::api::core::v1::{Secret, SecretReference};

use super::protocol::StringMap;
use crate::sources::objects::WatchedObject;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;

pub(super) struct DriverSecret {
    name: String,
    pub(super) watched: WatchedObject<Secret>,
}

impl DriverSecret {
    pub(super) fn watch(task: &VolumeTask, reference: &SecretReference) -> Self {
        let SecretReference { namespace, name } = reference.clone();
        let namespace = namespace.unwrap_or_default();
        let name = name.unwrap_or_default();
        Self {
            watched: task.context.objects.secret(&namespace, &name),
            name,
        }
    }

    pub(super) async fn values(&mut self, task: &VolumeTask) -> Result<StringMap, Error> {
        let Some(secret) = task.unless_stopped(self.watched.get()).await?? else {
            failed_precondition!("secret {:?} not found", self.name)
        };
        let entries = secret.data.iter().flatten().map(|(key, value)| {
            match String::from_utf8(value.0.clone()) {
                Ok(text) => Ok((key.clone(), text)),
                Err(_) => failed_precondition!(
                    "key {key:?} of secret {:?} is not text, which is all that CSI can carry",
                    self.name
                ),
            }
        });
        entries.collect()
    }

    /// Reads a secret once. With no reference there are no values.
    pub(super) async fn read(
        task: &VolumeTask,
        reference: Option<&SecretReference>,
    ) -> Result<StringMap, Error> {
        match reference {
            Some(reference) => Self::watch(task, reference).values(task).await,
            None => Ok(StringMap::new()),
        }
    }
}
