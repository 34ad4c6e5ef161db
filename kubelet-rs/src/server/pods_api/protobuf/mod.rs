//! Encodes a Pod in Kubernetes' Protobuf. The API's Rust types know only JSON, so this walks a pod's JSON with the field
//! numbers of `fields.txt`. A JSON value's own type tells how to write it, since every number in a Pod is a plain varint.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::LazyLock;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use prost::encoding::{bytes, int64, string};
use serde_json::{Value, json};

/// The name of a field whose own fields are in its parent in JSON.
const INLINE: &str = "*";

static MESSAGES: LazyLock<HashMap<&str, Vec<Field>>> =
    LazyLock::new(|| parse_messages(include_str!("fields.txt")));

struct Field {
    json_name: &'static str,
    number: u32,
    is_map: bool,
    /// The message of its values, unless they are scalars.
    message: Option<&'static str>,
}

/// # Panics
/// If the text is malformed, which is a mistake in the source.
fn parse_messages(text: &'static str) -> HashMap<&'static str, Vec<Field>> {
    let mut messages = HashMap::<_, Vec<_>>::new();
    let mut current = "";
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    for word in lines.flat_map(str::split_whitespace) {
        if let Some(name) = word.strip_suffix(':') {
            current = name;
        } else {
            let field =
                parse_field(word).unwrap_or_else(|| panic!("bad field in fields.txt: {word}"));
            messages.entry(current).or_default().push(field);
        }
    }
    messages
}

fn parse_field(word: &'static str) -> Option<Field> {
    let (json_name, rest) = word.split_once('=')?;
    let mut parts = rest.split('/').peekable();
    Some(Field {
        json_name,
        number: parts.next()?.parse().ok()?,
        is_map: parts.next_if_eq(&"map").is_some(),
        message: parts.next(),
    })
}

pub(super) fn encode(pod: &Pod) -> Vec<u8> {
    encode_message("Pod", &json!(pod))
}

fn encode_message(name: &str, value: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    match name {
        // These four are not JSON objects with their message's fields.
        "Quantity" => put_value(&mut out, 1, None, value),
        "FieldsV1" => string::encode(1, &value.to_string(), &mut out),
        "Time" => {
            let time = value
                .as_str()
                .and_then(|text| text.parse::<Timestamp>().ok());
            put_value(&mut out, 1, None, &time.map(Timestamp::as_second).into());
        }
        "IntOrString" => {
            put_value(&mut out, 1, None, &value.is_string().into());
            put_value(&mut out, if value.is_string() { 3 } else { 2 }, None, value);
        }
        _ => {
            for field in MESSAGES.get(name).into_iter().flatten() {
                put_field(&mut out, field, value);
            }
        }
    }
    out
}

fn put_field(out: &mut Vec<u8>, field: &Field, parent: &Value) {
    let value = match field.json_name {
        INLINE => parent,
        name => &parent[name],
    };
    match value {
        Value::Array(items) => {
            for item in items {
                put_value(out, field.number, field.message, item);
            }
        }
        Value::Object(entries) if field.is_map => {
            for (key, value) in entries {
                let mut entry = Vec::new();
                string::encode(1, key, &mut entry);
                put_value(&mut entry, 2, field.message, value);
                bytes::encode(field.number, &entry, out);
            }
        }
        _ => put_value(out, field.number, field.message, value),
    }
}

fn put_value(out: &mut Vec<u8>, number: u32, message: Option<&str>, value: &Value) {
    match (message, value) {
        (_, Value::Null) => {}
        (Some(message), _) => bytes::encode(number, &encode_message(message, value), out),
        (None, Value::String(text)) => string::encode(number, text, out),
        (None, Value::Bool(flag)) => int64::encode(number, &i64::from(*flag), out),
        (None, _) => int64::encode(number, &value.as_i64().unwrap_or_default(), out),
    }
}
