//! The Secrets that a volume names for its driver.

use k8s_openapi::api::core::v1::{Secret, SecretReference};

use super::protocol::Map;
use crate::sources::objects::Watched;
use crate::volumes::error::{Error, unmet};
use crate::volumes::job::Job;

pub(super) struct DriverSecret {
    name: String,
    pub(super) watched: Watched<Secret>,
}

impl DriverSecret {
    pub(super) fn watch(job: &Job, reference: &SecretReference) -> Self {
        let [namespace, name] =
            [&reference.namespace, &reference.name].map(|part| part.clone().unwrap_or_default());
        Self {
            watched: job.node.context.objects.secret(&namespace, &name),
            name,
        }
    }

    pub(super) async fn values(&mut self, job: &Job) -> Result<Map, Error> {
        let Some(secret) = job.unless_stopped(self.watched.get()).await?? else {
            unmet!("secret {:?} not found", self.name)
        };
        let entries = secret.data.iter().flatten().map(|(key, value)| {
            match String::from_utf8(value.0.clone()) {
                Ok(text) => Ok((key.clone(), text)),
                Err(_) => unmet!(
                    "key {key:?} of secret {:?} is not text, which is all that CSI can carry",
                    self.name
                ),
            }
        });
        entries.collect()
    }

    /// Reads a secret once. With no reference there are no values.
    pub(super) async fn read(job: &Job, reference: Option<&SecretReference>) -> Result<Map, Error> {
        match reference {
            Some(reference) => Self::watch(job, reference).values(job).await,
            None => Ok(Map::new()),
        }
    }
}
