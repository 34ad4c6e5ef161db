//! The types of settings, and how a flag and a file each spell them. Both end as the JSON that `/configz` shows.

use component::{GoDuration, flags};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Bool,
    Int,
    /// A number for which a file's zero means the default.
    Positive,
    Duration,
    Text,
    /// In a file, relative to that file.
    Path,
    /// A path for which a file's empty string means none, where it otherwise means the default.
    Optional,
    List,
    Map,
    /// A map that a flag spells `name<value`.
    Thresholds,
    Gates,
    Taints,
    /// Anything else. It is passed on as it came.
    Structure,
}

impl Kind {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "bool" => Self::Bool,
            "int" => Self::Int,
            "positive" => Self::Positive,
            "duration" => Self::Duration,
            "text" => Self::Text,
            "path" => Self::Path,
            "optional" => Self::Optional,
            "list" => Self::List,
            "map" => Self::Map,
            "thresholds" => Self::Thresholds,
            "gates" => Self::Gates,
            "taints" => Self::Taints,
            "structure" => Self::Structure,
            _ => return None,
        })
    }

    /// The value of a flag from all of its uses: collections add up, and otherwise the last one wins.
    pub(super) fn read_flag(self, uses: &[&str]) -> Result<Value, String> {
        let last = uses.last().copied().unwrap_or_default();
        let all = uses.join(",");
        match self {
            Self::Bool => boolean(last),
            Self::Int | Self::Positive => last
                .parse::<i64>()
                .map(Value::from)
                .map_err(|_| format!("{last:?} is not a whole number")),
            Self::Duration => canonical_duration(last),
            Self::Text | Self::Path | Self::Optional => Ok(last.into()),
            Self::Structure => Ok(serde_json::from_str(last).unwrap_or_else(|_| last.into())),
            Self::List => Ok(flags::list(&all).collect()),
            Self::Map => pairs(&all, '=', |text| Ok(text.into())),
            Self::Thresholds => pairs(&all, '<', |text| Ok(text.into())),
            Self::Gates => pairs(&all, '=', boolean),
            Self::Taints => flags::list(&all).map(taint).collect(),
        }
    }

    /// The value of a field, or null where it asks for the default: Go cannot tell most zeros from absent fields.
    pub(super) fn read_field(self, value: Value) -> Result<Value, String> {
        match (self, value) {
            (_, Value::Null) => Ok(Value::Null),
            (Self::Positive | Self::Duration | Self::Structure, zero) if zero == 0 => {
                Ok(Value::Null)
            }
            (Self::Text | Self::Path, empty) if empty == "" => Ok(Value::Null),
            (Self::Duration, Value::String(text)) => canonical_duration(&text)
                .map(|value| if value == "0s" { Value::Null } else { value }),
            (Self::Int | Self::Positive, number) if number.is_i64() => Ok(number),
            (Self::Text | Self::Path | Self::Optional, value) => text(value),
            (Self::List, Value::Array(items)) => items.into_iter().map(text).collect(),
            (Self::Map | Self::Thresholds, Value::Object(entries)) => {
                let entry = |(name, value): (String, Value)| {
                    Ok((name, if value.is_null() { value } else { text(value)? }))
                };
                entries
                    .into_iter()
                    .map(entry)
                    .collect::<Result<Map<_, _>, _>>()
                    .map(Value::Object)
            }
            (Self::Bool, value @ Value::Bool(_))
            | (Self::Gates, value @ Value::Object(_))
            | (Self::Taints, value @ Value::Array(_))
            | (Self::Structure, value) => Ok(value),
            (_, other) => Err(format!("expected {}, found {other}", self.description())),
        }
    }

    /// The value in the shape that serde reads the matching Rust type from, or nothing if it is unset.
    pub(super) fn typed(self, value: &Value) -> Option<Value> {
        match (self, value.as_str()) {
            (_, Some("")) => None,
            (Self::Duration, Some(text)) => {
                Some(json!(text.parse::<GoDuration>().unwrap_or_default().0))
            }
            _ => Some(value.clone()),
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Bool => "true or false",
            Self::Int | Self::Positive => "a whole number",
            Self::Duration => "a duration such as 1m30s",
            Self::Text | Self::Path | Self::Optional => "a string",
            Self::List | Self::Taints => "a list",
            Self::Map | Self::Thresholds | Self::Gates | Self::Structure => "a map",
        }
    }
}

fn boolean(text: &str) -> Result<Value, String> {
    flags::boolean(text).map(Value::Bool)
}

/// Negative durations switch a few things off upstream, so the sign is kept; they are typed as zero.
fn canonical_duration(text: &str) -> Result<Value, String> {
    let (sign, magnitude) = text
        .strip_prefix('-')
        .map_or(("", text), |magnitude| ("-", magnitude));
    let parsed = magnitude
        .parse::<GoDuration>()
        .map_err(|error| error.to_string())?;
    Ok(format!("{sign}{parsed}").into())
}

/// YAML reads `cpu: 1` as a number.
fn text(value: Value) -> Result<Value, String> {
    match value {
        Value::String(_) => Ok(value),
        Value::Number(number) => Ok(number.to_string().into()),
        other => Err(format!("expected a string, found {other}")),
    }
}

fn pairs(
    list: &str,
    separator: char,
    read: impl Fn(&str) -> Result<Value, String>,
) -> Result<Value, String> {
    let entry = |(name, value): (&str, &str)| Ok((name.to_owned(), read(value)?));
    flags::pairs(list, separator)?
        .into_iter()
        .map(entry)
        .collect::<Result<Map<_, _>, _>>()
        .map(Value::Object)
}

fn taint(item: &str) -> Result<Value, String> {
    let (label, effect) = item
        .split_once(':')
        .ok_or(format!("{item:?} is not KEY[=VALUE]:EFFECT"))?;
    Ok(match label.split_once('=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": label, "effect": effect}),
    })
}
