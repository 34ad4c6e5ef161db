//! The API objects that a pod's containers need in order to start. They are cached for the pod's lifetime, so that
//! containers can restart while the API server is unreachable.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;

use super::objects::{ObjectCache, ObjectReadError, WatchableObject, WatchedObject};
use super::services::{ServiceCache, ServicesNotListed};
use crate::runtime::translate::environment::{self, ObjectKind};
use crate::spec::{PodExt, pull_secret_names};

/// Futures that resolve when an input of a container start changes, so that a failed start can be retried at once.
pub(crate) type InputChanges = Vec<BoxFuture<'static, ()>>;

/// `Ok(None)` means that the object does not exist.
type Lookup<T> = Result<Option<Arc<T>>, ObjectReadError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum RuntimeClassError {
    #[error(transparent)]
    ObjectReadError(#[from] ObjectReadError),
    #[error("RuntimeClass {name:?} not found")]
    NotFound { name: String },
}

pub(crate) struct PodInputs {
    objects: ObjectCache,
    services: ServiceCache,
    namespace: String,
    /// By name.
    config_maps: BTreeMap<String, WatchedObject<ConfigMap>>,
    secrets: BTreeMap<String, WatchedObject<Secret>>,
    runtime_class: Option<WatchedObject<RuntimeClass>>,
}

impl PodInputs {
    /// Starts no watch: see [`Self::keeping`].
    pub(crate) fn new(objects: ObjectCache, services: ServiceCache, pod: &Pod) -> Self {
        Self {
            objects,
            services,
            namespace: pod.pod_namespace().to_owned(),
            config_maps: BTreeMap::new(),
            secrets: BTreeMap::new(),
            runtime_class: None,
        }
    }

    /// Watches and caches every object that the pod and the given containers refer to.
    pub(crate) fn with_watches<'a>(
        mut self,
        pod: &'a Pod,
        containers: impl Iterator<Item = &'a Container>,
    ) -> Self {
        let pull_secrets = pull_secret_names(pod).map(|name| (ObjectKind::Secret, name));
        let references = containers.flat_map(environment::references);
        for (kind, name) in references.chain(pull_secrets).collect::<BTreeSet<_>>() {
            match kind {
                ObjectKind::ConfigMap => {
                    let watched = self.objects.config_map(&self.namespace, name);
                    self.config_maps.insert(name.to_owned(), watched);
                }
                ObjectKind::Secret => {
                    let watched = self.objects.secret(&self.namespace, name);
                    self.secrets.insert(name.to_owned(), watched);
                }
            }
        }
        self.runtime_class = runtime_class_name(pod).map(|name| self.objects.runtime_class(name));
        self
    }

    pub(crate) async fn config_map(
        &self,
        name: &str,
        changes: &mut InputChanges,
    ) -> Lookup<ConfigMap> {
        let watched = self.objects.config_map(&self.namespace, name);
        read(watched, self.config_maps.get(name), changes).await
    }

    pub(crate) async fn secret(&self, name: &str, changes: &mut InputChanges) -> Lookup<Secret> {
        let watched = self.objects.secret(&self.namespace, name);
        read(watched, self.secrets.get(name), changes).await
    }

    /// The handler of the pod's RuntimeClass, or an empty string for the runtime's default.
    pub(crate) async fn runtime_handler(&self, pod: &Pod) -> Result<String, RuntimeClassError> {
        let Some(name) = runtime_class_name(pod) else {
            return Ok(String::new());
        };
        let class = self.objects.runtime_class(name).get().await;
        match class? {
            Some(class) => Ok(class.handler.clone()),
            None => Err(RuntimeClassError::NotFound {
                name: name.to_owned(),
            }),
        }
    }

    pub(crate) async fn service_env_vars(
        &self,
        pod: &Pod,
        changes: &mut InputChanges,
    ) -> Result<BTreeMap<String, String>, ServicesNotListed> {
        let variables = self.services.variables(pod).await;
        variables.inspect_err(|_| changes.push(self.services.clone().until_listed().boxed()))
    }
}

fn runtime_class_name(pod: &Pod) -> Option<&str> {
    let name = pod.pod_spec().runtime_class_name.as_deref();
    name.filter(|name| !name.is_empty())
}

/// Reads an object, and falls back to the cached copy on failure. `watched` and `cached` are the same watch unless the
/// object is immutable: then it is read again, since it may have been recreated.
async fn read<T: WatchableObject>(
    mut watched: WatchedObject<T>,
    cached: Option<&WatchedObject<T>>,
    changes: &mut InputChanges,
) -> Lookup<T> {
    let lookup = watched.get().await;
    changes.push(async move { watched.changed().await }.boxed());
    lookup.or_else(|error| {
        cached
            .and_then(WatchedObject::cached)
            .map(Some)
            .ok_or(error)
    })
}
