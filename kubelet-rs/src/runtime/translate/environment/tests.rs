use serde_json::{Value, from_value, json};

use super::*;

fn built(container: Value) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let settings = Arc::new(from_value(json!({"data": {"A": "from-map"}})).unwrap());
    let objects = ReferencedObjects {
        config_maps: [("settings".to_owned(), settings)].into(),
        secrets: [(
            "keys".to_owned(),
            Arc::new(from_value(json!({"data": {"raw": "Qf/+Qg=="}})).unwrap()),
        )]
        .into(),
        files: HashMap::new(),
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
    let pairs =
        built(json!({"envFrom": [{"configMapRef": {"name": "settings"}}], "env": env})).unwrap();
    assert_eq!(pairs[1], ("A".to_owned(), "from-map 10.96.0.1 $(B)".into()));
}

#[test]
fn a_missing_object_or_key_is_an_error_unless_optional() {
    let key = |object, optional| json!({"env": [{"name": "X", "valueFrom": {"configMapKeyRef": {"name": object, "key": "k", "optional": optional}}}]});
    assert_eq!(
        built(key("absent", false)).unwrap_err().to_string(),
        "configmap \"absent\" not found"
    );
    assert!(
        built(key("settings", false))
            .unwrap_err()
            .to_string()
            .starts_with("couldn't find key k in ConfigMap")
    );
    assert_eq!(built(key("absent", true)).unwrap().len(), 1);
}

#[test]
fn exponential_expansion_is_refused() {
    let env: Vec<_> = (0..5000)
        .map(|n| json!({"name": format!("V{}", n + 1), "value": format!("$(V{n})$(V{n})")}))
        .collect();
    assert!(
        built(json!({"env": env}))
            .unwrap_err()
            .to_string()
            .contains("larger than 2 MiB")
    );
}

#[test]
fn a_value_that_is_not_utf8_keeps_its_bytes_and_expands_as_text() {
    let env = json!([
        {"name": "X", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "raw"}}},
        {"name": "raw", "value": "$(raw)!"},
    ]);
    let pairs = built(json!({"envFrom": [{"secretRef": {"name": "keys"}}], "env": env})).unwrap();
    assert_eq!(pairs[1], ("raw".into(), "A\u{fffd}\u{fffd}B!".into()));
    assert_eq!(pairs[2], ("X".into(), b"A\xff\xfeB".into()));
}
