//! The defaults that the API server gives a pod, for a manifest that never passes through it.
//! A value of the wrong type is skipped here, and reported when the manifest is decoded.

use component::document;
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements, Volume};
use serde_json::{Value, json};

use crate::quantity::{self, Quantity};
use crate::runtime::ImageReference;
use crate::spec::resources;

pub(super) fn apply(pod: &mut Value) {
    let Some(spec) = pod.get_mut("spec") else {
        return;
    };
    set_defaults(
        spec,
        json!({"restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "terminationGracePeriodSeconds": 30, "enableServiceLinks": true}),
    );
    let uses_host_network = spec["hostNetwork"] == true;
    for list in ["initContainers", "containers"] {
        items(spec, list).for_each(|container| default_container(container, uses_host_network));
    }
    canonicalize_resources(spec);
    for volume in items(spec, "volumes").filter(|volume| has_no_source(volume)) {
        set_defaults(volume, json!({"emptyDir": {}}));
    }
    for volume in items(spec, "volumes") {
        if let Some(source) = volume.get_mut("image").filter(|source| source.is_object()) {
            let policy = default_pull_policy(&source["reference"]);
            set_defaults(source, json!({"pullPolicy": policy}));
        }
    }
}

/// A volume that has only a name is an `emptyDir`. An unknown key may be a source, even if its value is null.
fn has_no_source(volume: &Value) -> bool {
    let Some(fields) = volume.as_object() else {
        return false;
    };
    let is_known = |key: &String| {
        let decoded = document::decode::<Volume>(json!({key: {}}));
        decoded.is_ok_and(|decoded| decoded.unknown_fields.is_empty())
    };
    let mut sources = fields.iter().filter(|(key, _)| *key != "name");
    sources.all(|(key, value)| value.is_null() && is_known(key))
}

fn default_pull_policy(image: &Value) -> &'static str {
    let is_latest = image
        .as_str()
        .and_then(|image| ImageReference::parse(image).ok())
        .is_some_and(|image| image.is_latest());
    if is_latest { "Always" } else { "IfNotPresent" }
}

fn default_container(container: &mut Value, uses_host_network: bool) {
    let policy = default_pull_policy(&container["image"]);
    set_defaults(
        container,
        json!({"imagePullPolicy": policy, "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}),
    );
    for port in items(container, "ports") {
        set_defaults(
            port,
            json!({"protocol": "TCP", "hostPort": uses_host_network.then(|| port["containerPort"].clone())}),
        );
    }
    canonicalize_resources(container);
    let Some(resources) = container.get_mut("resources") else {
        return;
    };
    let limits = resources["limits"].clone();
    if limits.is_object() {
        set_defaults(resources, json!({"requests": {}}));
        if let Some(requests) = resources.get_mut("requests") {
            set_defaults(requests, limits);
        }
    }
}

/// As upstream's `defaultPodRequests`: if a pod has pod-level limits, its requests default to the containers' total,
/// or else to those limits.
pub(super) fn default_pod_requests(pod: &mut Pod) {
    let container_requests = resources::container_requests(pod);
    let Some(ResourceRequirements {
        limits: Some(limits),
        requests,
        ..
    }) = pod.spec.as_mut().and_then(|spec| spec.resources.as_mut())
    else {
        return;
    };
    let sums = ["cpu", "memory"].into_iter().filter_map(|name| {
        Some((
            name.to_owned(),
            quantity::from_amount(name, *container_requests.get(name)?),
        ))
    });
    for (name, amount) in sums.chain(limits.clone()) {
        requests
            .get_or_insert_default()
            .entry(name)
            .or_insert(amount);
    }
}

fn canonicalize_resources(parent: &mut Value) {
    for pointer in ["/resources/limits", "/resources/requests"] {
        let amounts = parent.pointer_mut(pointer).and_then(Value::as_object_mut);
        amounts
            .into_iter()
            .flatten()
            .for_each(|(name, amount)| canonicalize(name, amount));
    }
}

/// Converts a quantity that is written as a bare number to a string.
fn canonicalize(resource: &str, amount: &mut Value) {
    if let Value::Number(number) = amount {
        let written = Quantity(number.to_string());
        *amount = if resource == "cpu" {
            quantity::from_amount(resource, quantity::amount(resource, &written)).0
        } else {
            written.0
        }
        .into();
    }
}

/// Sets each field of `defaults` that is missing, null or empty in `target`.
fn set_defaults(target: &mut Value, defaults: Value) {
    let (Value::Object(target), Value::Object(defaults)) = (target, defaults) else {
        return;
    };
    for (key, default) in defaults {
        let given = target.entry(key).or_insert(Value::Null);
        if given.is_null() || *given == "" {
            *given = default;
        }
    }
}

fn items<'a>(parent: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}
