//! Builds Pod manifests from short specs.

use serde_json::{Value, json};

use crate::ObjectExt;

pub const BUSYBOX_IMAGE: &str = "busybox:1.36";
/// Busybox with `src/bin/testserver`, whose `main.rs` lists its ports.
pub const TEST_SERVER_IMAGE: &str = "testserver:1";
/// A script that sleeps, and exits at once on SIGTERM.
pub const IDLE_SCRIPT: &str = "trap 'exit 0' TERM; sleep 86400 & wait";

/// Removes the indentation that all lines share, so that YAML can be indented with the code around it.
pub(crate) fn dedent(text: &str) -> String {
    let filled = text.lines().filter(|line| !line.trim().is_empty());
    let margin = filled
        .map(|line| line.len() - line.trim_start().len())
        .min()
        .unwrap_or_default();
    text.lines()
        .flat_map(|line| [line.get(margin..).unwrap_or_default(), "\n"])
        .collect()
}

/// Reads one document of YAML or JSON.
#[track_caller]
pub fn yaml(text: &str) -> Value {
    let options = serde_saphyr::options! { strict_booleans: true };
    match serde_saphyr::from_str_with_options(&dedent(text), options) {
        Ok(value) => value,
        Err(error) => panic!("bad YAML: {error}\n{text}"),
    }
}

/// Makes a Pod of a `PodSpec`, in which:
/// - `metadata` is the pod's;
/// - `nodeName` is `node1` unless given (`null` leaves it to the scheduler), and `containers` is `[{}]`;
/// - a container is named `main` and runs [`BUSYBOX_IMAGE`] by default, where it idles unless it has a command;
/// - a container's `sh: SCRIPT` is its command, and `idle: SCRIPT` runs the script and then idles;
/// - `image: server` is [`TEST_SERVER_IMAGE`].
#[track_caller]
pub fn pod_manifest(name: &str, spec: &str) -> Value {
    let mut spec = if spec.trim().is_empty() {
        json!({})
    } else {
        yaml(spec)
    };
    let fields = spec.as_object_mut().expect("a PodSpec is a map");
    let mut metadata = fields.remove("metadata").unwrap_or_default();
    metadata["name"] = name.into();
    fields.entry("nodeName").or_insert("node1".into());
    fields.entry("containers").or_insert(json!([{}]));
    fields.retain(|_, value| !value.is_null());
    for list in ["initContainers", "containers"] {
        fields
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .for_each(apply_container_defaults);
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

fn apply_container_defaults(container: &mut Value) {
    let fields = container.as_object_mut().expect("a container is a map");
    fields.entry("name").or_insert("main".into());
    let image = fields.entry("image").or_insert(BUSYBOX_IMAGE.into());
    if image == "server" {
        *image = TEST_SERVER_IMAGE.into();
    }
    let idles =
        (image == BUSYBOX_IMAGE && !fields.contains_key("args")).then(|| IDLE_SCRIPT.to_owned());
    let before_idling = fields
        .remove("idle")
        .map(|script| format!("trap 'exit 0' TERM\n{}\n{IDLE_SCRIPT}", script.text()));
    // YAML reads `sh: true` as a boolean.
    let script = fields.remove("sh").map(|script| {
        script
            .as_str()
            .map_or_else(|| script.to_string(), Into::into)
    });
    if let Some(script) = script.or(before_idling).or(idles) {
        fields
            .entry("command")
            .or_insert(json!(["sh", "-c", script]));
    }
}
