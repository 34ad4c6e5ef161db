//! A container's environment variables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, Container, EnvFromSource, EnvVar, EnvVarSource, Pod, Secret,
};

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
    #[error(
        "key {key} of Secret {secret:?} is not UTF-8, and so cannot be an environment variable; mount it as a file"
    )]
    NotUtf8 { secret: String, key: String },
    #[error("the value of the environment variable {variable} contains a NUL byte")]
    NulByte { variable: String },
    #[error("the environment is larger than {MAX_EXPANDED_MIB} MiB once expanded")]
    EnvironmentTooLarge,
    #[error("the command is larger than {MAX_EXPANDED_MIB} MiB once expanded")]
    CommandTooLarge,
    #[error(transparent)]
    DownwardApi(#[from] downward_api::Error),
}

/// The ConfigMaps and Secrets that a container's variables refer to, by name. Those that do not exist are absent.
#[derive(Default)]
pub(crate) struct ReferencedObjects {
    pub(crate) config_maps: HashMap<String, Arc<ConfigMap>>,
    pub(crate) secrets: HashMap<String, Arc<Secret>>,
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
    pairs: Vec<(String, String)>,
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
        environment.set(name, value)?;
    }
    for source in container.env_from.iter().flatten() {
        let Some(object) = ObjectRef::of_env_from(source) else {
            continue;
        };
        for (key, value) in objects.data(object)?.into_iter().flatten() {
            let name = format!("{}{key}", source.prefix.as_deref().unwrap_or_default());
            environment.set(name, as_text(value, object.name, key)?)?;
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
            (text, _) => Some(environment.expand(text)),
        };
        if let Some(value) = value {
            environment.set(name.clone(), value)?;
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
) -> Result<Option<String>, Error> {
    // `fileKeyRef` is refused at admission.
    let EnvVarSource {
        field_ref,
        resource_field_ref,
        config_map_key_ref: _,
        secret_key_ref: _,
        file_key_ref: _,
    } = source;
    if let Some(selector) = field_ref {
        return Ok(Some(downward_api::field_ref(pod, &selector.field_path)?));
    }
    if let Some(selector) = resource_field_ref {
        return Ok(Some(downward_api::resource_field_ref(
            pod,
            &container.name,
            selector,
            allocatable,
        )?));
    }
    let Some(KeySelector { object, key }) = KeySelector::of(source) else {
        return Ok(Some(String::new()));
    };
    match objects
        .data(object)?
        .and_then(|data| data.get(key).copied())
    {
        Some(value) => as_text(value, object.name, key).map(Some),
        None if object.is_optional => Ok(None),
        None => Err(Error::KeyNotFound {
            kind: object.kind,
            namespace: pod.pod_namespace().to_owned(),
            name: object.name.to_owned(),
            key: key.to_owned(),
        }),
    }
}

/// CRI carries variables as UTF-8. Only a Secret can hold other bytes.
fn as_text(value: &[u8], secret: &str, key: &str) -> Result<String, Error> {
    String::from_utf8(value.to_vec()).map_err(|_| Error::NotUtf8 {
        secret: secret.to_owned(),
        key: key.to_owned(),
    })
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
        self.set(name.to_owned(), value.to_owned())
    }

    pub(super) fn into_pairs(self) -> Vec<(String, String)> {
        self.pairs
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

    fn set(&mut self, name: String, value: String) -> Result<(), Error> {
        // The runtime would refuse it too, in a message that shows the value.
        if value.contains('\0') {
            return Err(Error::NulByte { variable: name });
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
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn built(container: Value) -> Result<Vec<(String, String)>, Error> {
        let settings = Arc::new(from_value(json!({"data": {"A": "from-map"}})).unwrap());
        let objects = ReferencedObjects {
            config_maps: [("settings".to_owned(), settings)].into(),
            secrets: [(
                "keys".to_owned(),
                Arc::new(from_value(json!({"data": {"raw": "Qf/+Qg=="}})).unwrap()),
            )]
            .into(),
        };
        let services = [("HOST".to_owned(), "10.96.0.1".to_owned())].into();
        let container = from_value(container).unwrap();
        build(
            &Pod::default(),
            &container,
            &objects,
            services,
            &ResourceList::new(),
        )
        .map(Environment::into_pairs)
    }

    #[test]
    fn later_definitions_win_and_see_only_earlier_ones() {
        let env = json!([{"name": "A", "value": "$(A) $(HOST) $(B)"}, {"name": "B", "value": "b"}]);
        let pairs = built(json!({"envFrom": [{"configMapRef": {"name": "settings"}}], "env": env}))
            .unwrap();
        assert_eq!(
            pairs[1],
            ("A".to_owned(), "from-map 10.96.0.1 $(B)".to_owned())
        );
    }

    #[test]
    fn a_missing_object_or_key_is_an_error_unless_optional() {
        let key = |object, optional| json!({"env": [{"name": "X", "valueFrom": {"configMapKeyRef": {"name": object, "key": "k", "optional": optional}}}]});
        assert_eq!(
            built(key("absent", false)).unwrap_err().to_string(),
            "configmap \"absent\" not found"
        );
        assert!(
            built(key("settings", false))
                .unwrap_err()
                .to_string()
                .starts_with("couldn't find key k in ConfigMap")
        );
        assert_eq!(built(key("absent", true)).unwrap().len(), 1);
    }

    #[test]
    fn exponential_expansion_is_refused() {
        let env: Vec<_> = (0..5000)
            .map(|n| json!({"name": format!("V{}", n + 1), "value": format!("$(V{n})$(V{n})")}))
            .collect();
        assert!(
            built(json!({"env": env}))
                .unwrap_err()
                .to_string()
                .contains("larger than 2 MiB")
        );
    }

    #[test]
    fn secret_values_that_are_not_utf8_are_refused() {
        let one_key =
            json!({"name": "X", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "raw"}}});
        for container in [
            json!({"env": [one_key]}),
            json!({"envFrom": [{"secretRef": {"name": "keys"}}]}),
        ] {
            let error = built(container).unwrap_err().to_string();
            assert!(
                error.starts_with(r#"key raw of Secret "keys" is not UTF-8"#),
                "{error}"
            );
        }
    }
}
