//! All that a pod's containers need from the API in order to start. It is kept for the pod's life, so that they also
//! restart while the API server is away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;

use super::objects::{Object, Objects, Watched};
use super::services::Services;
use crate::runtime::translate::environment::{self, Kind};
use crate::spec::PodExt;

/// Each resolves when something that a start depended on changes.
pub(crate) type Changes = Vec<BoxFuture<'static, ()>>;

type Reading<T> = Result<Option<Arc<T>>, String>;

pub(crate) struct PodInputs {
    objects: Objects,
    services: Services,
    namespace: String,
    /// By name.
    config_maps: BTreeMap<String, Watched<ConfigMap>>,
    secrets: BTreeMap<String, Watched<Secret>>,
    runtime_class: Option<Watched<RuntimeClass>>,
}

impl PodInputs {
    /// It keeps nothing yet.
    pub(crate) fn new(objects: Objects, services: Services, pod: &Pod) -> Self {
        Self {
            objects,
            services,
            namespace: pod.pod_namespace().to_owned(),
            config_maps: BTreeMap::new(),
            secrets: BTreeMap::new(),
            runtime_class: None,
        }
    }

    /// Watches all that the pod and these containers of it name.
    pub(crate) fn keeping<'a>(
        mut self,
        pod: &'a Pod,
        containers: impl Iterator<Item = &'a Container>,
    ) -> Self {
        let pull_secrets = pull_secret_names(pod).map(|name| (Kind::Secret, name));
        let references = containers.flat_map(environment::references);
        for (kind, name) in references.chain(pull_secrets).collect::<BTreeSet<_>>() {
            match kind {
                Kind::ConfigMap => {
                    let watched = self.objects.config_map(&self.namespace, name);
                    self.config_maps.insert(name.to_owned(), watched);
                }
                Kind::Secret => {
                    let watched = self.objects.secret(&self.namespace, name);
                    self.secrets.insert(name.to_owned(), watched);
                }
            }
        }
        self.runtime_class = runtime_class_name(pod).map(|name| self.objects.runtime_class(name));
        self
    }

    pub(crate) async fn config_map(&self, name: &str, changes: &mut Changes) -> Reading<ConfigMap> {
        let watched = self.objects.config_map(&self.namespace, name);
        read(watched, self.config_maps.get(name), changes).await
    }

    pub(crate) async fn secret(&self, name: &str, changes: &mut Changes) -> Reading<Secret> {
        let watched = self.objects.secret(&self.namespace, name);
        read(watched, self.secrets.get(name), changes).await
    }

    /// Empty for the runtime's default.
    pub(crate) async fn runtime_handler(&self, pod: &Pod) -> Result<String, String> {
        let Some(name) = runtime_class_name(pod) else {
            return Ok(String::new());
        };
        let class = self.objects.runtime_class(name).get().await;
        match class.map_err(|error| error.to_string())? {
            Some(class) => Ok(class.handler.clone()),
            None => Err(format!("RuntimeClass {name:?} not found")),
        }
    }

    pub(crate) async fn service_variables(
        &self,
        pod: &Pod,
        changes: &mut Changes,
    ) -> Result<BTreeMap<String, String>, String> {
        let variables = self.services.variables(pod).await;
        variables.inspect_err(|_| changes.push(self.services.clone().until_listed().boxed()))
    }
}

pub(crate) fn pull_secret_names(pod: &Pod) -> impl Iterator<Item = &str> {
    let secrets = pod.pod_spec().image_pull_secrets.iter().flatten();
    secrets
        .map(|secret| secret.name.as_str())
        .filter(|name| !name.is_empty())
}

fn runtime_class_name(pod: &Pod) -> Option<&str> {
    let name = pod.pod_spec().runtime_class_name.as_deref();
    name.filter(|name| !name.is_empty())
}

/// `watched` is the watch that is kept, unless the object is immutable. Then it is read anew, since it may have been
/// replaced, and the kept copy serves if that fails.
async fn read<T: Object>(
    mut watched: Watched<T>,
    kept: Option<&Watched<T>>,
    changes: &mut Changes,
) -> Reading<T> {
    let reading = watched.get().await;
    changes.push(async move { watched.changed().await }.boxed());
    reading.or_else(|error| {
        kept.and_then(Watched::known)
            .map(Some)
            .ok_or_else(|| error.to_string())
    })
}
