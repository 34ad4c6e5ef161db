//! Lays the file, the drop-ins and the flags over the defaults, in that order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use component::document;
use serde_json::{Map, Value, json};

use super::Error;
use super::kind::Kind;
use super::table::{self, SETTINGS, Setting};

const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
const KIND: &str = "KubeletConfiguration";

/// With no `--config`, upstream has these defaults, which let anyone run commands in any container. We do not.
const UPSTREAM_DEFAULTS_WITHOUT_A_FILE: [(&str, &str); 4] = [
    ("authentication.anonymous.enabled", "true"),
    ("authentication.webhook.enabled", "false"),
    ("authorization.mode", "AlwaysAllow"),
    ("readOnlyPort", "10255"),
];

/// What was given, by the setting's key.
#[derive(Default)]
pub(super) struct Layers {
    given: BTreeMap<&'static str, Given>,
    pub(super) notices: Vec<String>,
}

struct Given {
    value: Value,
    /// The flag, or the file and field, for messages.
    origin: String,
}

impl Layers {
    pub(super) fn read(flags: &ArgMatches) -> Result<Self, Error> {
        let mut layers = Self::default();
        let path = |flag| {
            uses(flags, flag)?
                .pop()
                .filter(|path| !path.is_empty())
                .map(Path::new)
        };
        if let Some(file) = path("config") {
            layers.read_main_file(file)?;
        }
        for file in path("config-dir")
            .map(drop_ins)
            .transpose()?
            .unwrap_or_default()
        {
            layers.read_file(&file)?;
        }
        layers.read_flags(flags)?;
        if path("config").is_none() {
            layers.tell_of_stricter_defaults();
        }
        Ok(layers)
    }

    pub(super) fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    pub(super) fn value(&self, setting: &Setting) -> Option<Value> {
        self.given
            .get(setting.key())
            .map(|given| given.value.clone())
            .or_else(|| default(setting))
    }

    pub(super) fn differs_from_default(&self, setting: &Setting) -> bool {
        let Some(Given { value, .. }) = self.given.get(setting.key()) else {
            return false;
        };
        let blanks = [
            json!(""),
            json!("0"),
            json!("0s"),
            json!(0),
            json!({}),
            json!([]),
        ];
        !blanks.contains(value) && default(setting).as_ref() != Some(value)
    }

    pub(super) fn origin(&self, key: &str) -> String {
        self.given
            .get(key)
            .map_or_else(|| key.to_owned(), |given| given.origin.clone())
    }

    pub(super) fn invalid(&self, key: &str, cause: impl ToString) -> Error {
        Error::Setting {
            origin: self.origin(key),
            cause: cause.to_string(),
        }
    }

    /// Gives a setting a default that depends on other settings.
    pub(super) fn imply(&mut self, key: &'static str, value: Value) {
        self.given.entry(key).or_insert_with(|| Given {
            value,
            origin: key.to_owned(),
        });
    }

    fn tell_of_stricter_defaults(&mut self) {
        let flags: Vec<_> = UPSTREAM_DEFAULTS_WITHOUT_A_FILE
            .into_iter()
            .filter(|(key, _)| !self.is_given(key))
            .filter_map(|(key, value)| Some(format!("--{}={value}", table::find(key)?.flag?)))
            .collect();
        if !flags.is_empty() {
            self.notices.push(format!(
                "with no --config, upstream's kubelet is open to anyone, and kubelet-rs is not. To have it open, pass {}",
                flags.join(" ")
            ));
        }
    }

    fn read_main_file(&mut self, path: &Path) -> Result<(), Error> {
        self.read_file(path)?;
        // The thresholds are settled here, so that drop-ins add to the defaults only where the file does.
        let merge = self
            .given
            .get("mergeDefaultEvictionSettings")
            .is_some_and(|given| given.value == true);
        let mut thresholds = table::find("evictionHard")
            .and_then(default)
            .unwrap_or_default();
        match self.given.get_mut("evictionHard") {
            Some(given) if merge => {
                document::merge(&mut thresholds, given.value.take());
                given.value = thresholds;
            }
            _ => self.imply("evictionHard", thresholds),
        }
        Ok(())
    }

    fn read_file(&mut self, path: &Path) -> Result<(), Error> {
        let mut fields = match document::read(path)? {
            Value::Object(fields) => fields,
            _ => Map::new(),
        };
        for (field, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            if fields.remove(field).is_none_or(|found| found != expected) {
                return Err(Error::Setting {
                    origin: origin(path, field),
                    cause: format!("must be {expected}"),
                });
            }
        }
        self.read_fields(path, "", fields)
    }

    fn read_fields(
        &mut self,
        file: &Path,
        prefix: &str,
        fields: Map<String, Value>,
    ) -> Result<(), Error> {
        for (name, value) in fields {
            let path = format!("{prefix}{name}");
            let (origin, inner) = (origin(file, &path), format!("{path}."));
            if let Some((_, setting)) = table::fields().find(|(field, _)| *field == path) {
                match setting.kind.read_field(value) {
                    Ok(value) => self.patch(setting, beside(file, setting.kind, value), origin),
                    Err(cause) => return Err(Error::Setting { origin, cause }),
                }
            } else if table::fields().any(|(field, _)| field.starts_with(&inner)) {
                match value {
                    Value::Object(fields) => self.read_fields(file, &inner, fields)?,
                    Value::Null => self.given.retain(|key, _| !key.starts_with(&inner)),
                    other => {
                        return Err(Error::Setting {
                            origin,
                            cause: format!("expected a map, found {other}"),
                        });
                    }
                }
            } else {
                self.notices
                    .push(format!("{origin} is unknown{}", suggestion(prefix, &name)));
            }
        }
        Ok(())
    }

    fn read_flags(&mut self, flags: &ArgMatches) -> Result<(), Error> {
        for setting in SETTINGS.iter() {
            let Some((flag, uses)) = setting
                .flag
                .and_then(|flag| Some((flag, uses(flags, flag)?)))
            else {
                continue;
            };
            let origin = format!("--{flag}");
            let value = match setting.kind.read_flag(&uses) {
                Ok(value) => value,
                Err(cause) => return Err(Error::Setting { origin, cause }),
            };
            // A flag replaces a file's map, except that gates add up.
            if setting.kind != Kind::Gates {
                self.given.remove(setting.key());
            }
            self.patch(setting, value, origin);
        }
        Ok(())
    }

    fn patch(&mut self, setting: &Setting, patch: Value, origin: String) {
        let blank = if patch.is_object() {
            Value::Object(Map::new())
        } else {
            Value::Null
        };
        let mut value = self
            .given
            .remove(setting.key())
            .map_or(blank, |given| given.value);
        document::merge(&mut value, patch);
        if !value.is_null() {
            self.given.insert(setting.key(), Given { value, origin });
        }
    }
}

fn default(setting: &Setting) -> Option<Value> {
    setting.kind.read_flag(&[setting.default?]).ok()
}

fn uses<'a>(flags: &'a ArgMatches, flag: &str) -> Option<Vec<&'a str>> {
    Some(
        flags
            .get_many::<String>(flag)?
            .map(String::as_str)
            .collect(),
    )
}

fn origin(file: &Path, field: &str) -> String {
    format!("{}: field {field}", file.display())
}

fn suggestion(prefix: &str, name: &str) -> String {
    let siblings =
        table::fields().filter_map(|(field, _)| field.strip_prefix(prefix)?.split('.').next());
    document::nearest(name, siblings)
        .map(|known| format!("; did you mean {prefix}{known}?"))
        .unwrap_or_default()
}

/// A relative path in a file starts at that file's folder.
fn beside(file: &Path, kind: Kind, value: Value) -> Value {
    match (kind, value.as_str()) {
        (Kind::Path | Kind::Optional, Some(path)) if !path.is_empty() => {
            let path = file.parent().unwrap_or(file).join(path);
            std::path::absolute(&path)
                .unwrap_or(path)
                .to_string_lossy()
                .into()
        }
        _ => value,
    }
}

fn drop_ins(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let entry = entry.map_err(|error| Error::Setting {
            origin: "--config-dir".into(),
            cause: error.to_string(),
        })?;
        if !entry.file_type().is_dir()
            && entry
                .path()
                .extension()
                .is_some_and(|extension| extension == "conf")
        {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}
