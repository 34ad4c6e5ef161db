//! The parts that pods are made of, as `features.yaml` lists them.

use std::collections::HashMap;

use blackbox::{Value, View, json, yaml};
use fastrand::Rng;

/// The signals let a history choose the exit code.
const OBEDIENT: &str = "trap 'exit 0' TERM USR1; trap 'exit 3' USR2; sleep 86400 & wait";

/// Something that a pod has: a part of its manifest, and a part of one container.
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

/// The entries, and how often one batch has drawn each.
pub(crate) struct Catalogue {
    entries: Vec<Value>,
    /// The index of each entry, as many times as its weight.
    lots: Vec<usize>,
    drawn: HashMap<usize, u64>,
}

impl Catalogue {
    pub(crate) fn new() -> Self {
        let entries = yaml(include_str!("features.yaml")).items().to_vec();
        let lots = entries.iter().enumerate().flat_map(|(index, entry)| {
            (0..entry["weight"].as_u64().unwrap_or(1)).map(move |_| index)
        });
        Self {
            lots: lots.collect(),
            entries,
            drawn: HashMap::new(),
        }
    }

    /// A feature for this pod. None if the batch has had enough of the one that was drawn.
    pub(crate) fn draw(&mut self, random: &mut Rng, pod: &Value) -> Option<Feature> {
        let index = *random.choice(&self.lots)?;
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
        // Whether a probe or a hook reaches a container that ends at once is chance.
        let mut fields = entry["container"].as_object().into_iter().flatten();
        if !obeys_signals(target)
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

pub(crate) fn obeys_signals(container: &Value) -> bool {
    container["command"][2] == OBEDIENT && container["image"] == blackbox::BUSYBOX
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
    containers_mut(&mut pod).for_each(complete);
    Some(pod)
}

/// Gives a container what its features have left open.
pub(crate) fn complete(container: &mut Value) {
    let fields = container.as_object_mut().expect("a container is a map");
    fields.entry("image").or_insert(blackbox::BUSYBOX.into());
    fields
        .entry("command")
        .or_insert(json!(["sh", "-c", OBEDIENT]));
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
