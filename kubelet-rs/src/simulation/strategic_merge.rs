//! As much of the API server's strategic merge as a pod's status needs.

use serde_json::Value;

pub(super) fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        *target = without_directives(patch);
        return;
    };
    if patch["$patch"] == "replace" {
        *target = Value::Object(Default::default());
    }
    for (key, change) in changes.iter().filter(|(key, _)| !key.starts_with('$')) {
        match change {
            Value::Null => remove(target, key),
            // The API server drops a new map that has a directive.
            Value::Object(map) if map.contains_key("$patch") && target[key].is_null() => {}
            Value::Array(conditions) if key == "conditions" => {
                merge_conditions(&mut target[key], conditions)
            }
            _ => merge(&mut target[key], change),
        }
    }
    if let Some(Value::Array(order)) = changes.get("$setElementOrder/conditions") {
        let conditions = target["conditions"].as_array_mut().unwrap();
        conditions.sort_by_key(|condition| {
            order
                .iter()
                .position(|place| place["type"] == condition["type"])
        });
    }
}

fn remove(target: &mut Value, key: &str) {
    if let Value::Object(fields) = target {
        fields.remove(key);
    }
}

fn without_directives(value: &Value) -> Value {
    match value {
        Value::Array(items) => items
            .iter()
            .filter(|item| item["$patch"].is_null())
            .cloned()
            .collect(),
        other => other.clone(),
    }
}

fn merge_conditions(target: &mut Value, changes: &[Value]) {
    let mut conditions = target.as_array().cloned().unwrap_or_default();
    for change in changes {
        let known = conditions
            .iter()
            .position(|condition| condition["type"] == change["type"]);
        let mut condition = known
            .map(|index| conditions.remove(index))
            .unwrap_or_default();
        if change["$patch"] != "delete" {
            merge(&mut condition, change);
            conditions.push(condition);
        }
    }
    *target = conditions.into();
}
