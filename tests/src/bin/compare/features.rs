//! The parts that pods are made of, as `features.yaml` lists them.

use std::collections::HashMap;

use blackbox::{ObjectExt, Value, json, yaml};
use fastrand::Rng;

/// The containers' default script. A step chooses its exit code by sending SIGUSR1 or SIGUSR2.
const SIGNAL_HANDLING_SCRIPT: &str =
    "trap 'exit 0' TERM USR1; trap 'exit 3' USR2; sleep 86400 & wait";

/// A fragment of a pod's manifest, with a fragment of one of its containers.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Feature {
    pod: Value,
    container_name: String,
    container: Value,
}

impl Feature {
    pub(crate) fn new(pod: Value, container_name: &str, container: Value) -> Self {
        Self {
            pod,
            container_name: container_name.into(),
            container,
        }
    }
}

/// The entries of `features.yaml`, and how often this batch has drawn each.
pub(crate) struct FeatureCatalog {
    entries: Vec<Value>,
    /// The index of each entry, as many times as its weight.
    weighted_indices: Vec<usize>,
    drawn: HashMap<usize, u64>,
}

impl FeatureCatalog {
    pub(crate) fn new() -> Self {
        let entries = yaml(include_str!("features.yaml")).items().to_vec();
        let weighted_indices = entries.iter().enumerate().flat_map(|(index, entry)| {
            (0..entry["weight"].as_u64().unwrap_or(1)).map(move |_| index)
        });
        Self {
            weighted_indices: weighted_indices.collect(),
            entries,
            drawn: HashMap::new(),
        }
    }

    /// Draws a feature for this pod. None if the drawn entry has reached its `perBatch` limit or does not suit the
    /// container.
    pub(crate) fn draw(&mut self, random: &mut Rng, pod: &Value) -> Option<Feature> {
        let index = *random.choice(&self.weighted_indices)?;
        let drawn = self.drawn.entry(index).or_default();
        *drawn += 1;
        let entry = choose(random, &self.entries[index]);
        if entry["perBatch"]
            .as_u64()
            .is_some_and(|limit| *drawn > limit)
        {
            return None;
        }
        let containers = containers(pod);
        let target = random.choice(containers)?;
        // A probe or hook would race with a container that exits at once.
        let mut fields = entry["container"].as_object().into_iter().flatten();
        if !handles_signals(target)
            && fields.any(|(name, _)| name.ends_with("Probe") || name == "lifecycle")
        {
            return None;
        }
        let target = target["name"].text();
        if entry["volume"].is_null() {
            return Some(Feature::new(
                entry["pod"].clone(),
                target,
                entry["container"].clone(),
            ));
        }
        let name = format!("v{}", pod["spec"]["volumes"].items().len());
        let mut volume = entry["volume"].clone();
        volume["name"] = name.clone().into();
        let mut mount = json!({"name": name, "mountPath": format!("/{name}")});
        for (field, value) in entry["mount"].as_object().into_iter().flatten() {
            mount[field] = value.clone();
        }
        Some(Feature::new(
            json!({"spec": {"volumes": [volume]}}),
            target,
            json!({"volumeMounts": [mount]}),
        ))
    }
}

/// Replaces each `{$one: [...]}` by one of its values.
fn choose(random: &mut Rng, value: &Value) -> Value {
    match value {
        Value::Object(fields) if fields.contains_key("$one") => {
            let chosen = random
                .choice(value["$one"].items())
                .expect("something to choose");
            choose(random, chosen)
        }
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| (name.clone(), choose(random, value)))
            .collect(),
        Value::Array(items) => items.iter().map(|item| choose(random, item)).collect(),
        plain => plain.clone(),
    }
}

pub(crate) fn containers(pod: &Value) -> Vec<&Value> {
    ["initContainers", "containers"]
        .iter()
        .flat_map(|list| pod["spec"][list].items())
        .collect()
}

pub(crate) fn handles_signals(container: &Value) -> bool {
    container["command"][2] == SIGNAL_HANDLING_SCRIPT
        && container["image"] == blackbox::BUSYBOX_IMAGE
}

/// The pod that has these features. None if two contradict each other, or one is for a container that is not there.
pub(crate) fn manifest(features: &[Feature]) -> Option<Value> {
    let mut pod =
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "main"}]}});
    for feature in features {
        overlay(&mut pod, &feature.pod)?;
        if !feature.container.is_null() {
            let container =
                containers_mut(&mut pod).find(|each| each["name"] == *feature.container_name)?;
            overlay(container, &feature.container)?;
        }
    }
    containers_mut(&mut pod).for_each(apply_container_defaults);
    Some(pod)
}

/// Sets the image and the command, unless a feature has set them.
pub(crate) fn apply_container_defaults(container: &mut Value) {
    let fields = container.as_object_mut().expect("a container is a map");
    fields
        .entry("image")
        .or_insert(blackbox::BUSYBOX_IMAGE.into());
    fields
        .entry("command")
        .or_insert(json!(["sh", "-c", SIGNAL_HANDLING_SCRIPT]));
}

fn containers_mut(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod["spec"].as_object_mut().into_iter().flatten();
    fields
        .filter(|(name, _)| ["initContainers", "containers"].contains(&name.as_str()))
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
}

fn overlay(base: &mut Value, addition: &Value) -> Option<()> {
    match (base, addition) {
        (_, Value::Null) => {}
        (base @ Value::Null, _) => *base = addition.clone(),
        (Value::Array(items), Value::Array(more)) => items.extend_from_slice(more),
        (base @ Value::Object(_), Value::Object(fields)) => {
            for (name, value) in fields {
                overlay(&mut base[name], value)?;
            }
        }
        (base, _) if base == addition => {}
        _ => return None,
    }
    Some(())
}
