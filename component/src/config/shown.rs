//! Settings as `/flagz` shows them.

use serde_json::Value;

use super::value_type::ValueType;

/// Upstream's word for a value that it does not show.
const HIDDEN: &str = "CLASSIFIED";

/// The value as its flag would spell it. HTTP headers are hidden, and so is what may be a URL with a user or a query,
/// since those can hold credentials.
pub(super) fn flag_text(value_type: ValueType, value: &Value) -> String {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let separator = if value_type == ValueType::Thresholds {
        '<'
    } else {
        '='
    };
    match value {
        _ if value_type == ValueType::Headers => HIDDEN.to_owned(),
        Value::String(url) if value_type == ValueType::Text && url.contains(['@', '?']) => {
            HIDDEN.to_owned()
        }
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        Value::Object(entries) => {
            let entry = |(key, value)| format!("{key}{separator}{}", text(value));
            entries.iter().map(entry).collect::<Vec<_>>().join(",")
        }
        other => text(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_spelt_as_flags_and_credentials_are_hidden() {
        for (value_type, flag, expected) in [
            (ValueType::Bool, "true", "true"),
            (ValueType::List, "a,b", "a,b"),
            (ValueType::FeatureGates, "A=true,B=false", "A=true,B=false"),
            (
                ValueType::Thresholds,
                "memory.available<1Gi",
                "memory.available<1Gi",
            ),
            (ValueType::Text, "https://host/pods", "https://host/pods"),
            (ValueType::Text, "https://user:secret@host/", HIDDEN),
            (ValueType::Text, "https://host/?token=secret", HIDDEN),
            (ValueType::Headers, "Authorization:secret", HIDDEN),
        ] {
            let value = value_type.parse_flag(&[flag]).unwrap();
            assert_eq!(flag_text(value_type, &value), expected);
        }
    }
}
