//! The defaults that the API server gives a pod, for a manifest that never passes through it.
//! A part of the wrong type is left alone here, and reported when the manifest is decoded.

use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use serde_json::{Value, json};

use crate::quantity::{self, Quantity};
use crate::runtime::Reference;
use crate::spec::demand;

pub(super) fn apply(pod: &mut Value) {
    let Some(spec) = pod.get_mut("spec") else {
        return;
    };
    fill(
        spec,
        json!({"restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "terminationGracePeriodSeconds": 30, "enableServiceLinks": true}),
    );
    let is_on_host = spec["hostNetwork"] == true;
    for list in ["initContainers", "containers"] {
        items(spec, list).for_each(|item| container(item, is_on_host));
    }
    canonicalize_all(spec);
    for volume in items(spec, "volumes").filter(|volume| {
        volume
            .as_object()
            .is_some_and(|fields| fields.values().filter(|v| !v.is_null()).count() == 1)
    }) {
        fill(volume, json!({"emptyDir": {}}));
    }
}

fn container(container: &mut Value, is_on_host: bool) {
    let is_latest = container["image"]
        .as_str()
        .and_then(|image| Reference::parse(image).ok())
        .is_some_and(|image| image.is_latest());
    let policy = if is_latest { "Always" } else { "IfNotPresent" };
    fill(
        container,
        json!({"imagePullPolicy": policy, "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}),
    );
    for port in items(container, "ports") {
        fill(
            port,
            json!({"protocol": "TCP", "hostPort": is_on_host.then(|| port["containerPort"].clone())}),
        );
    }
    canonicalize_all(container);
    let Some(resources) = container.get_mut("resources") else {
        return;
    };
    let limits = resources["limits"].clone();
    if limits.is_object() {
        fill(resources, json!({"requests": {}}));
        resources
            .get_mut("requests")
            .into_iter()
            .for_each(|requests| fill(requests, limits.clone()));
    }
}

/// As upstream's `defaultPodRequests`: a pod with limits of its own requests what its containers do, or else those limits.
pub(super) fn pod_requests(pod: &mut Pod) {
    let of_containers = demand::container_requests(pod);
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
            quantity::from_amount(name, *of_containers.get(name)?),
        ))
    });
    for (name, amount) in sums.chain(limits.clone()) {
        requests
            .get_or_insert_default()
            .entry(name)
            .or_insert(amount);
    }
}

fn canonicalize_all(owner: &mut Value) {
    for side in ["/resources/limits", "/resources/requests"] {
        let amounts = owner.pointer_mut(side).and_then(Value::as_object_mut);
        amounts
            .into_iter()
            .flatten()
            .for_each(|(name, amount)| canonicalize(name, amount));
    }
}

/// YAML lets a quantity be a bare number.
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

fn fill(target: &mut Value, defaults: Value) {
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
