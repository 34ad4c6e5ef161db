//! A container's environment variables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, Container, EnvFromSource, EnvVar, EnvVarSource, FileKeySelector, Pod, Secret,
};

use super::env_file::{EnvFile, SyntaxError};
use crate::quantity::ResourceList;
use crate::spec::expand::{MAX_EXPANSION_BYTES, expand};
use crate::spec::{PodExt, downward_api};

const MAX_EXPANDED_MIB: usize = MAX_EXPANSION_BYTES >> 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{} {name:?} not found", .kind.lowercase_name())]
    ObjectNotFound { kind: ObjectKind, name: String },
    #[error("couldn't find key {key} in {kind:?} {namespace}/{name}")]
    KeyNotFound {
        kind: ObjectKind,
        namespace: String,
        name: String,
        key: String,
    },
    #[error("environment variable key {key:?} not found in file {path:?}")]
    FileKeyNotFound { key: String, path: String },
    #[error("couldn't parse env file {path:?}: {cause}")]
    FileSyntax { path: String, cause: SyntaxError },
    #[error("the value of the environment variable {variable} contains a NUL byte")]
    NulByte { variable: String },
    #[error("the environment is larger than {MAX_EXPANDED_MIB} MiB once expanded")]
    EnvironmentTooLarge,
    #[error("the command is larger than {MAX_EXPANDED_MIB} MiB once expanded")]
    CommandTooLarge,
    #[error(transparent)]
    DownwardApi(#[from] downward_api::Error),
}

/// The ConfigMaps, Secrets and files that a container's variables refer to, by name. Those that do not exist are absent.
#[derive(Default)]
pub(crate) struct ReferencedObjects {
    pub(crate) config_maps: HashMap<String, Arc<ConfigMap>>,
    pub(crate) secrets: HashMap<String, Arc<Secret>>,
    /// By [`file_id`].
    pub(crate) files: HashMap<(String, String), EnvFile>,
}

/// The kind of object that a variable refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ObjectKind {
    ConfigMap,
    Secret,
}

impl ObjectKind {
    fn lowercase_name(self) -> &'static str {
        match self {
            Self::ConfigMap => "configmap",
            Self::Secret => "secret",
        }
    }
}

/// Variables in the order of their first definition. A later definition replaces the value.
#[derive(Default)]
pub(crate) struct Environment {
    /// A value that is not UTF-8 is here as [`as_text`] gives it, which is what `$(VAR)` expands to.
    pairs: Vec<(String, String)>,
    /// The bytes of the values that are not UTF-8, by name.
    binary_values: BTreeMap<String, Vec<u8>>,
    /// Each variable's index in `pairs`.
    positions: HashMap<String, usize>,
    /// The bytes of all definitions so far, including replaced ones.
    size: usize,
}

/// The objects to fetch before [`build`].
pub(crate) fn references(container: &Container) -> impl Iterator<Item = (ObjectKind, &str)> {
    let env_from = container
        .env_from
        .iter()
        .flatten()
        .filter_map(ObjectRef::of_env_from);
    let value_from = container
        .env
        .iter()
        .flatten()
        .filter_map(|variable| variable.value_from.as_ref().and_then(KeySelector::of))
        .map(|selector| selector.object);
    env_from
        .chain(value_from)
        .map(|object| (object.kind, object.name))
}

/// The files to read before [`build`].
pub(crate) fn file_references(container: &Container) -> impl Iterator<Item = &FileKeySelector> {
    let variables = container.env.iter().flatten();
    variables.filter_map(|variable| variable.value_from.as_ref()?.file_key_ref.as_ref())
}

pub(crate) fn file_id(selector: &FileKeySelector) -> (String, String) {
    (selector.volume_name.clone(), selector.path.clone())
}

/// As upstream's `makeEnvironmentVariables`: `envFrom` overrides `service_variables`, and `env` overrides both.
pub(crate) fn build(
    pod: &Pod,
    container: &Container,
    objects: &ReferencedObjects,
    service_variables: BTreeMap<String, String>,
    allocatable: &ResourceList,
) -> Result<Environment, Error> {
    let mut environment = Environment::default();
    for (name, value) in service_variables {
        environment.set(name, value.as_bytes())?;
    }
    for source in container.env_from.iter().flatten() {
        let Some(object) = ObjectRef::of_env_from(source) else {
            continue;
        };
        for (key, value) in objects.data(object)?.into_iter().flatten() {
            let name = format!("{}{key}", source.prefix.as_deref().unwrap_or_default());
            environment.set(name, value)?;
        }
    }
    for EnvVar {
        name,
        value,
        value_from,
    } in container.env.iter().flatten()
    {
        let value = match (value.as_deref().unwrap_or_default(), value_from) {
            ("", Some(source)) => resolve_value_from(pod, container, source, objects, allocatable)?,
            (text, _) => Some(environment.expand(text).into()),
        };
        if let Some(value) = value {
            environment.set(name.clone(), &value)?;
        }
    }
    Ok(environment)
}

/// Returns `None` for an optional key or object that does not exist.
fn resolve_value_from(
    pod: &Pod,
    container: &Container,
    source: &EnvVarSource,
    objects: &ReferencedObjects,
    allocatable: &ResourceList,
) -> Result<Option<Vec<u8>>, Error> {
    let EnvVarSource {
        field_ref,
        resource_field_ref,
        config_map_key_ref: _,
        secret_key_ref: _,
        file_key_ref,
    } = source;
    if let Some(selector) = field_ref {
        return Ok(Some(
            downward_api::field_ref(pod, &selector.field_path)?.into(),
        ));
    }
    if let Some(selector) = resource_field_ref {
        let value = downward_api::resource_field_ref(pod, &container.name, selector, allocatable)?;
        return Ok(Some(value.into()));
    }
    if let Some(selector) = file_key_ref {
        return Ok(objects.file_value(selector)?.map(<[u8]>::to_vec));
    }
    let Some(KeySelector { object, key }) = KeySelector::of(source) else {
        return Ok(Some(Vec::new()));
    };
    match objects
        .data(object)?
        .and_then(|data| data.get(key).copied())
    {
        Some(value) => Ok(Some(value.to_vec())),
        None if object.is_optional => Ok(None),
        None => Err(Error::KeyNotFound {
            kind: object.kind,
            namespace: pod.pod_namespace().to_owned(),
            name: object.name.to_owned(),
            key: key.to_owned(),
        }),
    }
}

/// Replaces each byte that is not UTF-8, as Go does when a runtime writes the container's OCI configuration as JSON.
fn as_text(value: &[u8]) -> String {
    let mut text = String::with_capacity(value.len());
    for chunk in value.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text
}

/// A reference to a ConfigMap or Secret in the pod's namespace.
#[derive(Clone, Copy)]
struct ObjectRef<'a> {
    kind: ObjectKind,
    name: &'a str,
    is_optional: bool,
}

impl<'a> ObjectRef<'a> {
    fn new(kind: ObjectKind, name: &'a str, optional: Option<bool>) -> Self {
        Self {
            kind,
            name,
            is_optional: optional == Some(true),
        }
    }

    fn of_env_from(source: &'a EnvFromSource) -> Option<Self> {
        let EnvFromSource {
            config_map_ref,
            secret_ref,
            prefix: _,
        } = source;
        if let Some(config_map) = config_map_ref {
            return Some(Self::new(
                ObjectKind::ConfigMap,
                &config_map.name,
                config_map.optional,
            ));
        }
        let secret = secret_ref.as_ref()?;
        Some(Self::new(ObjectKind::Secret, &secret.name, secret.optional))
    }
}

/// A `configMapKeyRef` or a `secretKeyRef`.
struct KeySelector<'a> {
    object: ObjectRef<'a>,
    key: &'a str,
}

impl<'a> KeySelector<'a> {
    fn of(source: &'a EnvVarSource) -> Option<Self> {
        if let Some(selector) = &source.config_map_key_ref {
            return Some(Self {
                object: ObjectRef::new(ObjectKind::ConfigMap, &selector.name, selector.optional),
                key: &selector.key,
            });
        }
        let selector = source.secret_key_ref.as_ref()?;
        Some(Self {
            object: ObjectRef::new(ObjectKind::Secret, &selector.name, selector.optional),
            key: &selector.key,
        })
    }
}

impl ReferencedObjects {
    /// Returns `None` for an optional key that the file does not have.
    fn file_value(&self, selector: &FileKeySelector) -> Result<Option<&[u8]>, Error> {
        let FileKeySelector {
            key,
            path,
            optional,
            volume_name: _,
        } = selector;
        let file = self.files.get(&file_id(selector));
        match file.map_or(Ok(None), |file| file.get(key)) {
            Ok(None) if *optional != Some(true) => Err(Error::FileKeyNotFound {
                key: key.clone(),
                path: path.clone(),
            }),
            Ok(value) => Ok(value),
            Err(cause) => Err(Error::FileSyntax {
                path: path.clone(),
                cause,
            }),
        }
    }

    /// Returns `None` for an optional object that does not exist.
    fn data(&self, object: ObjectRef<'_>) -> Result<Option<BTreeMap<&str, &[u8]>>, Error> {
        let data = match object.kind {
            ObjectKind::ConfigMap => self.config_maps.get(object.name).map(|config_map| {
                let entries = config_map.data.iter().flatten();
                entries
                    .map(|(key, value)| (key.as_str(), value.as_bytes()))
                    .collect()
            }),
            ObjectKind::Secret => self.secrets.get(object.name).map(|secret| {
                let entries = secret.data.iter().flatten();
                entries
                    .map(|(key, value)| (key.as_str(), value.0.as_slice()))
                    .collect()
            }),
        };
        if data.is_none() && !object.is_optional {
            return Err(Error::ObjectNotFound {
                kind: object.kind,
                name: object.name.to_owned(),
            });
        }
        Ok(data)
    }
}

impl Environment {
    pub(crate) fn variables(&self) -> &[(String, String)] {
        &self.pairs
    }

    /// Adds a device plugin's variable. The container's own variables take precedence, and cannot refer to it.
    pub(crate) fn add_if_unset(&mut self, name: &str, value: &str) -> Result<(), Error> {
        if self.positions.contains_key(name) {
            return Ok(());
        }
        self.set(name.to_owned(), value.as_bytes())
    }

    /// The names of the variables whose values are not UTF-8.
    pub(crate) fn binary_variables(&self) -> Vec<&str> {
        self.binary_values.keys().map(String::as_str).collect()
    }

    pub(super) fn into_pairs(mut self) -> Vec<(String, Vec<u8>)> {
        let with_bytes = |(name, text): (String, String)| {
            let value = self.binary_values.remove(&name).unwrap_or(text.into());
            (name, value)
        };
        self.pairs.into_iter().map(with_bytes).collect()
    }

    /// Expands the `$(VAR)` references in a command or its arguments.
    pub(super) fn expand_all(&self, words: &[String]) -> Result<Vec<String>, Error> {
        let mut size = 0;
        let expand = |word: &String| {
            let word = self.expand(word);
            size += word.len();
            if size > MAX_EXPANSION_BYTES {
                return Err(Error::CommandTooLarge);
            }
            Ok(word)
        };
        words.iter().map(expand).collect()
    }

    fn expand(&self, text: &str) -> String {
        expand(text, |name| {
            self.positions
                .get(name)
                .map(|position| self.pairs[*position].1.as_str())
        })
    }

    fn set(&mut self, name: String, bytes: &[u8]) -> Result<(), Error> {
        // The runtime would refuse it too, in a message that shows the value.
        if bytes.contains(&0) {
            return Err(Error::NulByte { variable: name });
        }
        let value = as_text(bytes);
        if value.as_bytes() == bytes {
            self.binary_values.remove(&name);
        } else {
            self.binary_values.insert(name.clone(), bytes.to_vec());
        }
        self.size += name.len() + value.len();
        if self.size > MAX_EXPANSION_BYTES {
            return Err(Error::EnvironmentTooLarge);
        }
        match self.positions.get(&name) {
            Some(position) => self.pairs[*position].1 = value,
            None => {
                self.positions.insert(name.clone(), self.pairs.len());
                self.pairs.push((name, value));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
