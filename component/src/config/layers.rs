//! Merges configuration files and flags, and remembers where each value came from.

use std::collections::BTreeMap;
use std::path::Path;

use clap::ArgMatches;
use serde_json::{Map, Value, json};

use super::error::{Error, Origin};
use super::shown::flag_text;
use super::table::{Precedence, Setting, Support, Table, TypeCheck};
use super::value_type::{ValueError, ValueType};
use crate::document;

/// The values that have been given so far. Read the files first, in order, and then the flags.
pub struct Layers {
    table: &'static Table,
    /// By the field's path, or by the flag's name if it has no field.
    given: BTreeMap<String, GivenValue>,
    has_file: bool,
}

struct GivenValue {
    value: Value,
    origin: Origin,
}

/// A configuration field that is set but has no effect.
#[derive(Debug)]
pub struct UnusedField {
    /// The path of the enclosing map with a final dot, or nothing at the top level.
    pub prefix: String,
    pub name: String,
    pub value: Value,
    /// True if the table lists it as inert, and false if the table does not have it.
    pub is_known: bool,
}

impl UnusedField {
    pub fn path(&self) -> String {
        format!("{}{}", self.prefix, self.name)
    }
}

impl Layers {
    pub fn new(table: &'static Table) -> Self {
        Self {
            table,
            given: BTreeMap::new(),
            has_file: false,
        }
    }

    /// Merges a file over what has been read. Maps merge, null removes, and other values replace. Blocks.
    pub fn read_file(&mut self, file: &Path) -> Result<Vec<UnusedField>, Error> {
        let mut fields = match document::read(file)? {
            Value::Object(fields) => fields,
            _ => Map::new(),
        };
        let type_meta = [
            ("apiVersion", self.table.api_version),
            ("kind", self.table.kind),
        ];
        for (field, expected) in type_meta {
            let found = fields.remove(field).unwrap_or_default();
            if found != expected {
                return Err(Error::TypeMeta {
                    origin: field_origin(file, field),
                    found,
                    expected,
                });
            }
        }
        self.has_file = true;
        self.read_fields(file, "", fields)
    }

    fn read_fields(
        &mut self,
        file: &Path,
        prefix: &str,
        fields: Map<String, Value>,
    ) -> Result<Vec<UnusedField>, Error> {
        let table = self.table;
        let mut unused = Vec::new();
        for (name, value) in fields {
            let path = format!("{prefix}{name}");
            let inner_prefix = format!("{path}.");
            let unused_field = |is_known| UnusedField {
                prefix: prefix.to_owned(),
                name: name.clone(),
                value: value.clone(),
                is_known,
            };
            if table.type_check == TypeCheck::Parsers && name.contains('.') {
                // To serde, a dotted name is not a path.
                unused.push(unused_field(false));
            } else if let Some((_, setting)) = table.fields().find(|(field, _)| *field == path) {
                if setting.support == Support::Inert {
                    unused.push(unused_field(true));
                }
                self.read_field(file, &path, setting.value_type, value)?;
            } else if table
                .fields()
                .any(|(field, _)| field.starts_with(&inner_prefix))
            {
                unused.extend(self.read_section(file, &path, value)?);
            } else {
                unused.push(unused_field(false));
            }
        }
        Ok(unused)
    }

    fn read_field(
        &mut self,
        file: &Path,
        path: &str,
        value_type: ValueType,
        value: Value,
    ) -> Result<(), Error> {
        let origin = field_origin(file, path);
        let value = match self.table.type_check {
            TypeCheck::Parsers => value,
            TypeCheck::Layers => match value_type.parse_field(value) {
                Ok(value) => resolve_path(file, value_type, value),
                Err(cause) => return Err(Error::Value { origin, cause }),
            },
        };
        self.merge(path, value, origin);
        Ok(())
    }

    /// Reads a field that only holds other fields, such as `logging`.
    fn read_section(
        &mut self,
        file: &Path,
        path: &str,
        value: Value,
    ) -> Result<Vec<UnusedField>, Error> {
        let prefix = format!("{path}.");
        let origin = field_origin(file, path);
        match value {
            Value::Object(fields) => return self.read_fields(file, &prefix, fields),
            Value::Null => self.given.retain(|key, _| !key.starts_with(&prefix)),
            value if self.table.type_check == TypeCheck::Parsers => self.merge(path, value, origin),
            found => {
                let expected = ValueType::Map.description();
                let cause = ValueError::WrongType { expected, found };
                return Err(Error::Value { origin, cause });
            }
        }
        Ok(Vec::new())
    }

    /// Applies the flags by the table's [`Precedence`].
    pub fn read_flags(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        let table = self.table;
        for setting in &table.settings {
            let Some(flag) = setting.flag else { continue };
            let Some(occurrences) = setting.flag_values(matches) else {
                continue;
            };
            let origin = Origin::Flag(flag);
            let value = match setting.value_type.parse_flag(&occurrences) {
                Ok(value) => value,
                Err(cause) => return Err(Error::Value { origin, cause }),
            };
            if self.file_wins(setting, &value) {
                continue;
            }
            let other_fields = setting.fields.iter().copied().skip(1);
            for key in std::iter::once(setting.key()).chain(other_fields) {
                // A flag replaces a file's whole map, but feature gates merge with the file's.
                if setting.value_type != ValueType::FeatureGates {
                    self.given.remove(key);
                }
                self.merge(key, value.clone(), origin.clone());
            }
        }
        Ok(())
    }

    fn file_wins(&self, setting: &Setting, flag_value: &Value) -> bool {
        self.has_file
            && matches!(self.table.precedence, Precedence::File { .. })
            && (self.table.is_ignored_with_file(setting) || *flag_value == "")
    }

    fn merge(&mut self, key: &str, patch: Value, origin: Origin) {
        let mut value = match self.given.remove(key) {
            Some(given) => given.value,
            // Merging into an empty map drops the patch's nulls.
            None if patch.is_object() => json!({}),
            None => Value::Null,
        };
        document::merge(&mut value, patch);
        if !value.is_null() {
            self.given
                .insert(key.to_owned(), GivenValue { value, origin });
        }
    }

    /// Gives a setting a value unless it has one. This is for defaults that depend on other settings.
    pub fn set_default(&mut self, key: &str, value: Value) {
        let origin = self.origin(key);
        self.given
            .entry(key.to_owned())
            .or_insert(GivenValue { value, origin });
    }

    /// Adds to a given map the entries of its default that it lacks.
    pub fn merge_with_default(&mut self, key: &str) {
        let default = self.table.find(key).and_then(Setting::default_value);
        if let Some(given) = self.given.get_mut(key)
            && let Some(mut merged) = default
        {
            document::merge(&mut merged, given.value.take());
            given.value = merged;
        }
    }

    /// The value from a file, a flag or [`Self::set_default`].
    pub fn given(&self, key: &str) -> Option<&Value> {
        self.given.get(key).map(|given| &given.value)
    }

    /// The given value, or else the table's default.
    pub fn value(&self, key: &str) -> Option<Value> {
        let default = || self.table.find(key)?.default_value();
        self.given(key).cloned().or_else(default)
    }

    /// Whether the setting has a value other than its default or one of Go's zero values.
    pub fn differs_from_default(&self, setting: &Setting) -> bool {
        let Some(value) = self.given(setting.key()) else {
            return false;
        };
        let zero_values = [
            json!(""),
            json!("0"),
            json!("0s"),
            json!(0),
            json!({}),
            json!([]),
        ];
        !zero_values.contains(value) && setting.default_value().as_ref() != Some(value)
    }

    pub fn origin(&self, key: &str) -> Origin {
        match self.given.get(key) {
            Some(given) => given.origin.clone(),
            None => Origin::Default {
                key: key.to_owned(),
            },
        }
    }

    /// Each flag with the value that its setting has from any source, for `/flagz`.
    pub fn shown_flags(&self) -> BTreeMap<String, String> {
        let show = |setting: &Setting| {
            let value = self.value(setting.key());
            let text = value.map(|value| flag_text(setting.value_type, &value));
            Some((setting.flag?.to_owned(), text.unwrap_or_default()))
        };
        self.table.settings.iter().filter_map(show).collect()
    }

    /// The given fields, nested as in a configuration file.
    pub fn document(&self) -> Value {
        let is_field = |key: &str| {
            let setting = self.table.find(key);
            setting.is_none_or(|setting| !setting.fields.is_empty())
        };
        let fields = self.given.iter().filter(|(key, _)| is_field(key));
        nest(fields.map(|(key, given)| (key.as_str(), given.value.clone())))
    }

    /// Every field that is given or has a default, nested as in a configuration file.
    pub fn document_with_defaults(&self) -> Value {
        nest(self.table.fields().filter_map(|(field, setting)| {
            let given = self.given(field).cloned();
            Some((field, given.or_else(|| setting.default_value())?))
        }))
    }
}

fn field_origin(file: &Path, path: &str) -> Origin {
    Origin::Field {
        file: file.to_owned(),
        path: path.to_owned(),
    }
}

/// Makes a path absolute, starting from the directory of the file that holds it. Other values are left alone.
fn resolve_path(file: &Path, value_type: ValueType, value: Value) -> Value {
    match (value_type, value.as_str()) {
        (ValueType::Path | ValueType::OptionalPath, Some(path)) if !path.is_empty() => {
            let path = file.parent().unwrap_or(file).join(path);
            std::path::absolute(&path)
                .unwrap_or(path)
                .to_string_lossy()
                .into()
        }
        _ => value,
    }
}

/// Builds nested maps from values by their dotted paths.
fn nest<'a>(fields: impl Iterator<Item = (&'a str, Value)>) -> Value {
    let mut root = json!({});
    for (path, value) in fields {
        let patch = path
            .rsplit('.')
            .fold(value, |inner, name| json!({name: inner}));
        document::merge(&mut root, patch);
    }
    root
}
