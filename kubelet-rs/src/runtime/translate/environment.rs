//! A container's environment variables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    ConfigMap, Container, EnvFromSource, EnvVar, EnvVarSource, Pod, Secret,
};

use crate::quantity::ResourceList;
use crate::spec::expand::{LONGEST_EXPANSION, expand};
use crate::spec::{PodExt, downward};

/// The objects that a container's variables name, by name. One that does not exist is left out.
#[derive(Default)]
pub(crate) struct Referenced {
    pub(crate) config_maps: HashMap<String, Arc<ConfigMap>>,
    pub(crate) secrets: HashMap<String, Arc<Secret>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    ConfigMap,
    Secret,
}

/// In the order of definition, a later value replacing an earlier one.
#[derive(Default)]
pub(crate) struct Environment {
    pairs: Vec<(String, String)>,
    positions: HashMap<String, usize>,
    size: usize,
}

/// The objects to fetch before [`build`].
pub(crate) fn references(container: &Container) -> impl Iterator<Item = (Kind, &str)> {
    let whole = container
        .env_from
        .iter()
        .flatten()
        .filter_map(whole_object)
        .map(|(kind, name, _)| (kind, name));
    let keys = container
        .env
        .iter()
        .flatten()
        .filter_map(|variable| variable.value_from.as_ref().and_then(one_key));
    whole.chain(keys.map(|key| (key.kind, key.object)))
}

pub(crate) fn build(
    pod: &Pod,
    container: &Container,
    objects: &Referenced,
    defaults: BTreeMap<String, String>,
    allocatable: &ResourceList,
) -> Result<Environment, String> {
    let mut environment = Environment::default();
    for (name, value) in defaults {
        environment.set(name, value)?;
    }
    for source in container.env_from.iter().flatten() {
        let Some((kind, source_name, optional)) = whole_object(source) else {
            continue;
        };
        for (key, value) in objects
            .entries(kind, source_name, optional)?
            .into_iter()
            .flatten()
        {
            let name = format!("{}{key}", source.prefix.as_deref().unwrap_or_default());
            environment.set(name, as_text(value, source_name, key)?)?;
        }
    }
    for EnvVar {
        name,
        value,
        value_from,
    } in container.env.iter().flatten()
    {
        let value = match (value.as_deref().unwrap_or_default(), value_from) {
            ("", Some(source)) => looked_up(pod, container, source, objects, allocatable)?,
            (text, _) => Some(environment.expand(text)),
        };
        if let Some(value) = value {
            environment.set(name.clone(), value)?;
        }
    }
    Ok(environment)
}

fn looked_up(
    pod: &Pod,
    container: &Container,
    source: &EnvVarSource,
    objects: &Referenced,
    allocatable: &ResourceList,
) -> Result<Option<String>, String> {
    // The last is refused at admission.
    let EnvVarSource {
        field_ref,
        resource_field_ref,
        config_map_key_ref: _,
        secret_key_ref: _,
        file_key_ref: _,
    } = source;
    if let Some(selector) = field_ref {
        return downward::field(pod, &selector.field_path)
            .map(Some)
            .map_err(|error| error.to_string());
    }
    if let Some(selector) = resource_field_ref {
        return downward::resource(pod, &container.name, selector, allocatable)
            .map(Some)
            .map_err(|error| error.to_string());
    }
    let Some(Key {
        kind,
        object,
        key,
        optional,
    }) = one_key(source)
    else {
        return Ok(Some(String::new()));
    };
    match objects
        .entries(kind, object, optional)?
        .and_then(|entries| entries.get(key).copied())
    {
        None if !optional => Err(format!(
            "couldn't find key {key} in {kind:?} {}/{object}",
            pod.pod_namespace()
        )),
        value => value.map(|value| as_text(value, object, key)).transpose(),
    }
}

/// CRI carries variables as text. Only a Secret can hold anything else.
fn as_text(value: &[u8], secret: &str, key: &str) -> Result<String, String> {
    String::from_utf8(value.to_vec()).map_err(|_| {
        format!("key {key} of Secret {secret:?} is not UTF-8, and so cannot be an environment variable; mount it as a file")
    })
}

struct Key<'a> {
    kind: Kind,
    object: &'a str,
    key: &'a str,
    optional: bool,
}

fn one_key(source: &EnvVarSource) -> Option<Key<'_>> {
    let (kind, object, key, optional) = match (&source.config_map_key_ref, &source.secret_key_ref) {
        (Some(selector), _) => (
            Kind::ConfigMap,
            &selector.name,
            &selector.key,
            selector.optional,
        ),
        (_, Some(selector)) => (
            Kind::Secret,
            &selector.name,
            &selector.key,
            selector.optional,
        ),
        (None, None) => return None,
    };
    Some(Key {
        kind,
        object,
        key,
        optional: optional == Some(true),
    })
}

fn whole_object(
    EnvFromSource {
        config_map_ref,
        secret_ref,
        prefix: _,
    }: &EnvFromSource,
) -> Option<(Kind, &str, bool)> {
    let config_map = config_map_ref.as_ref().map(|source| {
        (
            Kind::ConfigMap,
            &*source.name,
            source.optional == Some(true),
        )
    });
    config_map.or(secret_ref
        .as_ref()
        .map(|source| (Kind::Secret, &*source.name, source.optional == Some(true))))
}

impl Referenced {
    fn entries(
        &self,
        kind: Kind,
        name: &str,
        optional: bool,
    ) -> Result<Option<BTreeMap<&str, &[u8]>>, String> {
        let entries = match kind {
            Kind::ConfigMap => self.config_maps.get(name).map(|map| {
                map.data
                    .iter()
                    .flatten()
                    .map(|(k, v)| (&**k, v.as_bytes()))
                    .collect()
            }),
            Kind::Secret => self.secrets.get(name).map(|secret| {
                secret
                    .data
                    .iter()
                    .flatten()
                    .map(|(k, v)| (&**k, &v.0[..]))
                    .collect()
            }),
        };
        if entries.is_none() && !optional {
            return Err(format!(
                "{} {name:?} not found",
                format!("{kind:?}").to_lowercase()
            ));
        }
        Ok(entries)
    }
}

impl Environment {
    pub(crate) fn pairs(&self) -> &[(String, String)] {
        &self.pairs
    }

    /// For a device plugin's variables, which yield to all others and take no part in their expansion.
    pub(crate) fn add_if_unset(&mut self, name: &str, value: &str) -> Result<(), String> {
        if self.positions.contains_key(name) {
            return Ok(());
        }
        self.set(name.to_owned(), value.to_owned())
    }

    pub(super) fn into_pairs(self) -> Vec<(String, String)> {
        self.pairs
    }

    pub(super) fn expand_all(&self, words: &[String]) -> Result<Vec<String>, String> {
        let mut size = 0;
        let expand = |word: &String| {
            let word = self.expand(word);
            size += word.len();
            within_limit(size, "the command").map(|()| word)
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

    fn set(&mut self, name: String, value: String) -> Result<(), String> {
        // The runtime would refuse it too, in a message that shows the value.
        if value.contains('\0') {
            return Err(format!(
                "the value of the environment variable {name} contains a NUL byte"
            ));
        }
        self.size += name.len() + value.len();
        within_limit(self.size, "the environment")?;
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

fn within_limit(size: usize, what: &str) -> Result<(), String> {
    if size > LONGEST_EXPANSION {
        Err(format!(
            "{what} is larger than {} MiB once expanded",
            LONGEST_EXPANSION >> 20
        ))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn built(container: Value) -> Result<Vec<(String, String)>, String> {
        let settings = Arc::new(from_value(json!({"data": {"A": "from-map"}})).unwrap());
        let objects = Referenced {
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
    fn what_is_missing_is_named_unless_optional() {
        let key = |object, optional| json!({"env": [{"name": "X", "valueFrom": {"configMapKeyRef": {"name": object, "key": "k", "optional": optional}}}]});
        assert_eq!(
            built(key("absent", false)).unwrap_err(),
            "configmap \"absent\" not found"
        );
        assert!(
            built(key("settings", false))
                .unwrap_err()
                .starts_with("couldn't find key k in ConfigMap")
        );
        assert_eq!(built(key("absent", true)).unwrap().len(), 1);
    }

    #[test]
    fn variables_that_double_one_another_are_refused() {
        let env: Vec<_> = (0..5000)
            .map(|n| json!({"name": format!("V{}", n + 1), "value": format!("$(V{n})$(V{n})")}))
            .collect();
        assert!(
            built(json!({"env": env}))
                .unwrap_err()
                .contains("larger than 2 MiB")
        );
    }

    #[test]
    fn bytes_that_are_not_text_are_refused_and_never_changed() {
        let one_key =
            json!({"name": "X", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "raw"}}});
        for container in [
            json!({"env": [one_key]}),
            json!({"envFrom": [{"secretRef": {"name": "keys"}}]}),
        ] {
            let error = built(container).unwrap_err();
            assert!(
                error.starts_with(r#"key raw of Secret "keys" is not UTF-8"#),
                "{error}"
            );
        }
    }
}
