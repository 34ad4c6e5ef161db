//! Configuration files and manifests, read as Go's Kubernetes libraries read them.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
#[error("{}: {kind}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub kind: ErrorKind,
}

#[derive(Debug, thiserror::Error)]
pub enum ErrorKind {
    #[error("{0}")]
    Read(std::io::Error),
    #[error("{0}")]
    Syntax(String),
    #[error("the file is empty")]
    Empty,
    #[error("field {field}: {cause}")]
    Field { field: String, cause: String },
}

impl ErrorKind {
    pub fn in_file(self, path: &Path) -> Error {
        Error {
            path: path.to_owned(),
            kind: self,
        }
    }
}

/// A typed document, and the paths of its fields that the type does not know.
#[derive(Debug)]
pub struct Decoded<T> {
    pub value: T,
    pub unknown_fields: Vec<String>,
}

pub fn read(path: &Path) -> Result<Value, Error> {
    std::fs::read(path)
        .map_err(ErrorKind::Read)
        .and_then(|bytes| parse(&bytes))
        .map_err(|kind| kind.in_file(path))
}

/// The first document of YAML 1.1 or JSON text, in UTF-8 or, with a byte order mark, UTF-16.
pub fn parse(bytes: &[u8]) -> Result<Value, ErrorKind> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    let mut text = bytes;
    let mut documents = serde_saphyr::read_with_options::<_, Value>(&mut text, options);
    let first = documents
        .find(|document| !matches!(document, Ok(Value::Null)))
        .ok_or(ErrorKind::Empty)?;
    first.map_err(|error| ErrorKind::Syntax(error.to_string()))
}

/// Deserializes a document. A null field counts as absent.
pub fn decode<T: DeserializeOwned>(mut document: Value) -> Result<Decoded<T>, ErrorKind> {
    remove_nulls(&mut document);
    let mut unknown_fields = Vec::new();
    let mut record_unknown = |path: serde_ignored::Path<'_>| unknown_fields.push(field_path(&path));
    match serde_path_to_error::deserialize(serde_ignored::Deserializer::new(
        document,
        &mut record_unknown,
    )) {
        Ok(value) => Ok(Decoded {
            value,
            unknown_fields,
        }),
        Err(error) => Err(ErrorKind::Field {
            field: error.path().to_string(),
            cause: error.into_inner().to_string(),
        }),
    }
}

/// Such as `spec.containers.0.name`, without the marks that stand for `Option`.
pub fn field_path(path: &serde_ignored::Path<'_>) -> String {
    path.to_string().replace(".?", "")
}

/// For `deserialize_with`. Go writes a list or a map that was never set as null.
pub fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Applies a JSON merge patch: objects merge, null removes, and all else is replaced.
pub fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() {
                    base.remove(&key);
                } else {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (base, patch) => *base = patch,
    }
}

/// The known name that a misspelt one most likely meant. About one letter in three may differ.
pub fn closest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let distances = known.into_iter().map(|known| {
        (
            strsim::damerau_levenshtein(&name, &known.to_lowercase()),
            known,
        )
    });
    distances
        .min()
        .filter(|(distance, _)| *distance <= name.len() / 3 + 1)
        .map(|(_, known)| known)
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_yaml_1_1_scalars() {
        let document = parse(b"mode: 0644\nenabled: yes\nword: 'yes'\nquoted: '0644'\n").unwrap();
        assert_eq!(
            document,
            json!({"mode": 420, "enabled": true, "word": "yes", "quoted": "0644"})
        );
    }

    #[test]
    fn encodings_line_endings_and_markers_do_not_change_the_result() {
        let utf16: Vec<u8> = "\u{feff}a: [1]\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let texts = [
            "\u{feff}a: [1]",
            "# note\r\n---\r\na:\r\n- 1\r\n",
            "{\n\t\"a\": [\n\t\t1\n\t]\n}",
            "a: [1]\n---\n",
        ];
        for bytes in texts.iter().map(|text| text.as_bytes()).chain([&utf16[..]]) {
            assert_eq!(parse(bytes).unwrap(), json!({"a": [1]}), "{bytes:?}");
        }
    }

    #[test]
    fn errors_name_the_line_or_the_field() {
        assert!(
            parse(b"a: 1\nb: 2\nc: }")
                .unwrap_err()
                .to_string()
                .contains("line 3")
        );
        assert!(matches!(parse(b"# nothing\n"), Err(ErrorKind::Empty)));
        let error =
            decode::<std::collections::BTreeMap<String, Vec<u16>>>(json!({"ports": [1, "x"]}))
                .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("field ports[1]: invalid type"),
            "{error}"
        );
    }

    #[test]
    fn unknown_fields_are_listed_and_nulls_are_absent() {
        #[derive(Debug, Default, serde::Deserialize)]
        #[serde(default)]
        struct Settings {
            port: u16,
        }
        let decoded = decode::<Settings>(json!({"port": null, "prot": 1})).unwrap();
        assert_eq!(
            (decoded.value.port, decoded.unknown_fields),
            (0, vec!["prot".to_owned()])
        );
        assert_eq!(closest_name("prot", ["port", "address"]), Some("port"));
        assert_eq!(closest_name("colour", ["port", "address"]), None);
    }

    #[test]
    fn merging_replaces_lists_and_merges_objects() {
        let mut base = json!({"list": [1], "map": {"a": 1, "b": 2}});
        merge(&mut base, json!({"list": [2], "map": {"b": null, "c": 3}}));
        assert_eq!(base, json!({"list": [2], "map": {"a": 1, "c": 3}}));
    }
}
