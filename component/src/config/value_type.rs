//! The types of settings. A flag's text and a file's field both become the JSON that `/configz` shows.

use std::collections::BTreeMap;
use std::num::ParseIntError;

use serde_json::{Map, Value, json};

use crate::duration::{GoDuration, InvalidDuration};
use crate::flags::split_list;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    Bool,
    Int,
    Int32,
    /// An integer for which zero in a file means the default.
    Positive,
    /// A duration that may be negative.
    Duration,
    UnsignedDuration,
    Text,
    /// In a file, a relative path starts at that file's directory.
    Path,
    /// A path for which an empty string in a file means none, and not the default.
    OptionalPath,
    List,
    Map,
    /// Eviction thresholds: a map that a flag spells `signal<quantity`.
    Thresholds,
    FeatureGates,
    Taints,
    /// HTTP headers: a map of lists, which a flag spells `name:value`.
    Headers,
    /// Any JSON value, which is not checked.
    Structure,
    /// A structure whose flag may be repeated, as if its values were separated by semicolons.
    Reservations,
}

/// Why a value does not fit its [`ValueType`].
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("{0:?} is neither true nor false")]
    Bool(String),
    #[error("{0:?} is not a whole number")]
    Int(String),
    #[error(transparent)]
    Int32(#[from] ParseIntError),
    #[error(transparent)]
    Duration(#[from] InvalidDuration),
    #[error("{item:?} is not of the form key{separator}value")]
    MapEntry { item: String, separator: char },
    #[error("{0:?} is not KEY[=VALUE]:EFFECT")]
    Taint(String),
    #[error("expected {expected}, found {found}")]
    WrongType {
        expected: &'static str,
        found: Value,
    },
}

impl ValueType {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "bool" => Self::Bool,
            "int" => Self::Int,
            "int32" => Self::Int32,
            "positive" => Self::Positive,
            "duration" => Self::Duration,
            "unsigned-duration" => Self::UnsignedDuration,
            "text" => Self::Text,
            "path" => Self::Path,
            "optional-path" => Self::OptionalPath,
            "list" => Self::List,
            "map" => Self::Map,
            "thresholds" => Self::Thresholds,
            "feature-gates" => Self::FeatureGates,
            "taints" => Self::Taints,
            "headers" => Self::Headers,
            "structure" => Self::Structure,
            "reservations" => Self::Reservations,
            _ => return None,
        })
    }

    /// The value of a flag from all its occurrences. Lists and maps accumulate; otherwise the last one wins.
    pub(super) fn parse_flag(self, occurrences: &[&str]) -> Result<Value, ValueError> {
        let last = occurrences.last().copied().unwrap_or_default();
        let all = occurrences.join(",");
        match self {
            Self::Bool => parse_bool(last),
            Self::Int | Self::Positive => last
                .parse::<i64>()
                .map(Value::from)
                .map_err(|_| ValueError::Int(last.to_owned())),
            Self::Int32 => Ok(last.parse::<i32>()?.into()),
            Self::Duration => canonical_duration(last),
            Self::UnsignedDuration => Ok(last.parse::<GoDuration>().map(|_| last)?.into()),
            Self::Text | Self::Path | Self::OptionalPath => Ok(last.into()),
            Self::Structure => Ok(serde_json::from_str(last).unwrap_or_else(|_| last.into())),
            Self::Reservations => Ok(occurrences.join(";").into()),
            Self::List => Ok(split_list(&all).collect()),
            Self::Map => parse_map(&all, '=', |text| Ok(text.into())),
            Self::Thresholds => parse_map(&all, '<', |text| Ok(text.into())),
            Self::FeatureGates => parse_map(&all, '=', parse_bool),
            Self::Taints => split_list(&all).map(parse_taint).collect(),
            Self::Headers => parse_headers(&all),
        }
    }

    /// The canonical value of a file's field, or null if the field means the default.
    /// Most zero values do, because Go cannot tell them from absent fields.
    pub(super) fn parse_field(self, value: Value) -> Result<Value, ValueError> {
        match (self, value) {
            (_, Value::Null) => Ok(Value::Null),
            (Self::Positive | Self::Duration | Self::Structure, zero) if zero == 0 => {
                Ok(Value::Null)
            }
            (Self::Text | Self::Path, empty) if empty == "" => Ok(Value::Null),
            (Self::Duration, Value::String(text)) => canonical_duration(&text)
                .map(|value| if value == "0s" { Value::Null } else { value }),
            (Self::UnsignedDuration, Value::String(text)) => self.parse_flag(&[&text]),
            (Self::Int | Self::Int32 | Self::Positive, number) if number.is_i64() => Ok(number),
            (Self::Text | Self::Path | Self::OptionalPath, value) => to_string_value(value),
            (Self::List, Value::Array(items)) => items.into_iter().map(to_string_value).collect(),
            (Self::Map | Self::Thresholds, Value::Object(mut entries)) => {
                // A null stays, so that it removes the entry of an earlier file.
                for value in entries.values_mut().filter(|value| !value.is_null()) {
                    *value = to_string_value(value.take())?;
                }
                Ok(Value::Object(entries))
            }
            (Self::Bool, value @ Value::Bool(_))
            | (Self::FeatureGates | Self::Headers, value @ Value::Object(_))
            | (Self::Taints, value @ Value::Array(_))
            | (Self::Structure | Self::Reservations, value) => Ok(value),
            (_, found) => Err(ValueError::WrongType {
                expected: self.description(),
                found,
            }),
        }
    }

    /// The value in the form from which serde reads the matching Rust type, or `None` for an empty string.
    /// A negative duration becomes zero.
    pub fn to_deserializable(self, value: &Value) -> Option<Value> {
        match (self, value.as_str()) {
            (_, Some("")) => None,
            (Self::Duration | Self::UnsignedDuration, Some(text)) => {
                Some(json!(text.parse::<GoDuration>().unwrap_or_default().0))
            }
            _ => Some(value.clone()),
        }
    }

    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Bool => "true or false",
            Self::Int | Self::Int32 | Self::Positive => "a whole number",
            Self::Duration | Self::UnsignedDuration => "a duration such as 1m30s",
            Self::Text | Self::Path | Self::OptionalPath => "a string",
            Self::List | Self::Taints | Self::Reservations => "a list",
            Self::Map | Self::Thresholds | Self::FeatureGates | Self::Headers | Self::Structure => {
                "a map"
            }
        }
    }
}

fn parse_bool(text: &str) -> Result<Value, ValueError> {
    let parsed = crate::flags::parse_bool(text).map(Value::from);
    parsed.ok_or_else(|| ValueError::Bool(text.to_owned()))
}

/// The duration as Go prints it. The sign is kept, because a negative duration switches some features off.
fn canonical_duration(text: &str) -> Result<Value, ValueError> {
    let canonical = match text.strip_prefix('-') {
        Some(magnitude) => format!("-{}", magnitude.parse::<GoDuration>()?),
        None => text.parse::<GoDuration>()?.to_string(),
    };
    Ok(canonical.into())
}

/// Takes a number too, because YAML reads `cpu: 1` as one.
fn to_string_value(value: Value) -> Result<Value, ValueError> {
    match value {
        Value::String(_) => Ok(value),
        Value::Number(number) => Ok(number.to_string().into()),
        found => Err(ValueError::WrongType {
            expected: ValueType::Text.description(),
            found,
        }),
    }
}

/// Reads a list such as `a=1,b=2`.
fn parse_map(
    list: &str,
    separator: char,
    parse_value: impl Fn(&str) -> Result<Value, ValueError>,
) -> Result<Value, ValueError> {
    let entries = split_list(list).map(|item| {
        item.split_once(separator)
            .ok_or_else(|| ValueError::MapEntry {
                item: item.to_owned(),
                separator,
            })
    });
    let mut map = Map::new();
    for (key, value) in entries.collect::<Result<Vec<_>, _>>()? {
        map.insert(key.trim().to_owned(), parse_value(value.trim())?);
    }
    Ok(Value::Object(map))
}

/// Reads a list such as `a:1,a:2,b:3`.
fn parse_headers(list: &str) -> Result<Value, ValueError> {
    let mut headers = BTreeMap::<_, Vec<_>>::new();
    for item in split_list(list) {
        let (name, value) = item.split_once(':').ok_or_else(|| ValueError::MapEntry {
            item: item.to_owned(),
            separator: ':',
        })?;
        headers.entry(name.trim()).or_default().push(value.trim());
    }
    Ok(json!(headers))
}

fn parse_taint(item: &str) -> Result<Value, ValueError> {
    let (label, effect) = item
        .split_once(':')
        .ok_or_else(|| ValueError::Taint(item.to_owned()))?;
    Ok(match label.split_once('=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": label, "effect": effect}),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_may_be_empty_but_not_malformed() {
        let parse = |text| ValueType::Map.parse_flag(&[text]);
        assert_eq!(parse("").unwrap(), json!({}));
        assert_eq!(parse("a=1, b=,").unwrap(), json!({"a": "1", "b": ""}));
        assert!(parse("a").unwrap_err().to_string().contains("key=value"));
    }
}
