use std::collections::BTreeSet;

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};

use super::*;

/// Gives a value to every field that a type asks for.
struct Filler;

impl IntoDeserializer<'_, Error> for Filler {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Filler {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let is_constant = |field: &str| name == "Pod" && ["apiVersion", "kind"].contains(&field);
        let fields = fields.iter().filter(|field| !is_constant(field));
        visitor.visit_map(MapDeserializer::new(fields.map(|field| (*field, Self))))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "Time" => visitor.visit_newtype_struct("2026-01-02T03:04:05Z".into_deserializer()),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new([Self].into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new([("key", Self)].into_iter()))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(true)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str("1")
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(1)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct enum
        identifier ignored_any
    }
}

/// Checks a value against its message, and returns the names of the fields that the message takes from it.
fn check_fields(message: &str, object: &Value) -> BTreeSet<&'static str> {
    let mut names = BTreeSet::new();
    for field in &MESSAGES[message] {
        if field.json_name == INLINE {
            names.extend(check_fields(field.message.unwrap(), object));
            continue;
        }
        names.insert(field.json_name);
        let value = match &object[field.json_name] {
            Value::Array(items) => &items[0],
            map if field.is_map => &map["key"],
            value => value,
        };
        match field.message {
            Some("Quantity" | "FieldsV1" | "Time" | "IntOrString") | None => {
                assert!(!value.is_object(), "{message}.{}", field.json_name);
            }
            Some(inner) => check_message(inner, value),
        }
    }
    names
}

fn check_message(message: &str, object: &Value) {
    let in_json = object.as_object().unwrap().keys().map(String::as_str);
    assert_eq!(
        check_fields(message, object),
        in_json.collect(),
        "{message}"
    );
}

#[test]
fn the_table_has_exactly_the_fields_of_a_pod() {
    let mut pod = json!(Pod::deserialize(Filler).unwrap());
    let fields = pod.as_object_mut().unwrap();
    fields.retain(|name, _| name != "apiVersion" && name != "kind");
    check_message("Pod", &pod);
}

/// The expected bytes were checked with the decoder of `k8s.io/api`.
#[test]
fn each_form_of_field_is_encoded() {
    let pod = json!({
        "metadata": {
            "creationTimestamp": "2026-01-02T03:04:05Z",
            "labels": {"a": "b"},
            "managedFields": [{"fieldsV1": {"f:spec": {}}}],
        },
        "spec": {
            "priority": -1,
            "hostUsers": false,
            "volumes": [{"name": "v", "emptyDir": {}}],
            "containers": [{
                "name": "c",
                "args": ["x", ""],
                "resources": {"limits": {"cpu": "1"}},
                "livenessProbe": {"tcpSocket": {"port": 80}},
                "readinessProbe": {"tcpSocket": {"port": "web"}},
            }],
        },
    });
    let encoded = encode(&serde_json::from_value(pod).unwrap());
    let expected = "0a24420608a5ebdcca065a060a01611201628a01113a0f0a0d7b22663a73706563223a7b7d7d\
        124b0a070a01761202120012310a01632201782200420c0a0a0a0363707512030a0131520a0a081a060a0408001050\
        5a0d0a0b1a090a0708011a03776562c801ffffffffffffffffff01a80200";
    assert_eq!(hex::encode(encoded), expected);
}
