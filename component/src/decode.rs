//! Decodes any object that the API server accepts, including some that the generated types alone would refuse.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::value::RawValue;
use serde_json::{Error, Map, Value};

/// Go's time range is wider than jiff's. A time outside jiff's is clamped to one of these.
const EARLIEST_TIME: &str = "0000-01-01T00:00:00Z";
const LATEST_TIME: &str = "9999-01-01T00:00:00Z";
const MAX_YEAR: u64 = 9999;

/// Decodes one API object. If that fails, tries again more slowly, with times clamped and without `managedFields`.
pub fn object<K: DeserializeOwned>(json: &str) -> Result<K, Error> {
    serde_json::from_str(json)
        .or_else(|_| K::deserialize(TimeClampingDeserializer(without_managed_fields(json)?)))
}

/// Removes `managedFields`, which nothing reads and which can be nested too deeply for serde_json.
fn without_managed_fields(json: &str) -> Result<Value, Error> {
    let mut object = Map::new();
    for (name, field) in raw_fields(json)? {
        let value = if name == "metadata" {
            let mut metadata = raw_fields(field.get())?;
            metadata.remove("managedFields");
            serde_json::to_value(metadata)?
        } else {
            serde_json::from_str(field.get())?
        };
        object.insert(name, value);
    }
    Ok(object.into())
}

fn raw_fields(json: &str) -> Result<BTreeMap<String, &RawValue>, Error> {
    serde_json::from_str(json)
}

/// A deserializer that clamps `Time` and `MicroTime` fields. Strings that only look like times are left alone.
struct TimeClampingDeserializer(Value);

impl<'de> Deserializer<'de> for TimeClampingDeserializer {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor)
            }
            Value::Object(fields) => {
                let fields = fields.into_iter().map(|(name, value)| (name, Self(value)));
                MapDeserializer::new(fields).deserialize_any(visitor)
            }
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if matches!(name, "Time" | "MicroTime")
            && let Some(nearest) = self.0.as_str().and_then(nearest_in_range)
        {
            self.0 = nearest.into();
        }
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for TimeClampingDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The replacement for a time that is out of range, or else `None`. The API server converts times to UTC, which can
/// move one into the year -1 or 10000.
fn nearest_in_range(time: &str) -> Option<&'static str> {
    if time.parse::<Timestamp>().is_ok() {
        return None;
    } else if time.starts_with('-') {
        return Some(EARLIEST_TIME);
    }
    let year: u64 = time.split_once('-')?.0.parse().ok()?;
    (year >= MAX_YEAR).then_some(LATEST_TIME)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Pod, Secret};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_time_out_of_range_is_clamped_and_all_else_is_kept() {
        let pod = |time: &str| {
            json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"name": "far", "annotations": {"until": "9999-12-31T23:59:59Z"}},
                "spec": {"containers": [{
                    "name": "main",
                    "resources": {"limits": {"cpu": "100m"}},
                    "livenessProbe": {"tcpSocket": {"port": 80}, "httpGet": {"port": "web"}},
                }]},
                "status": {"conditions": [{"type": "a", "status": "True", "lastProbeTime": time}]},
            })
        };
        for (given, read) in [
            ("9999-12-31T23:59:59Z", LATEST_TIME),
            ("10000-01-01T09:59:59Z", LATEST_TIME),
            ("-0001-12-31T14:00:00Z", EARLIEST_TIME),
            ("2024-02-29T12:00:00Z", "2024-02-29T12:00:00Z"),
        ] {
            let decoded: Pod = object(&pod(given).to_string()).unwrap();
            assert_eq!(json!(decoded), pod(read), "{given}");
        }
        assert!(object::<Pod>(&pod("tomorrow").to_string()).is_err());
    }

    #[test]
    fn nothing_in_managed_fields_keeps_an_object_from_being_read() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(5000), "}".repeat(5000));
        for entry in [
            r#""time": "9999-12-31T23:59:59Z""#.to_owned(),
            format!(r#""fieldsV1": {deep}"#),
            r#""fieldsV1": {"f:\ud800": {}}"#.to_owned(),
        ] {
            let json = format!(
                r#"{{"metadata": {{"name": "odd", "managedFields": [{{{entry}}}]}}, "data": {{"key": "aGk="}}}}"#
            );
            let secret: Secret = object(&json).unwrap();
            assert_eq!(secret.data.unwrap()["key"].0, b"hi");
        }
    }
}
