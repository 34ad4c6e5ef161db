//! Helpers that build volumes, PersistentVolumes and claims.

use std::fmt::Display;

use crate::{Node, ObjectExt, Test, Value, json, yaml};

/// A short pod spec with the volume `v` added. Containers that do not say otherwise mount it at `/v`.
pub fn with_volume(volume: impl Display, spec: impl Display) -> Value {
    let mut spec = merged(json!({"containers": [{}], "volumes": []}), spec);
    let volume = merged(json!({"name": "v"}), volume);
    spec["volumes"] = [&[volume], spec["volumes"].items()].concat().into();
    for container in spec["containers"].as_array_mut().into_iter().flatten() {
        if container["volumeMounts"].is_null() && container["volumeDevices"].is_null() {
            container["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
        }
    }
    spec
}

/// `defaults`, with the top-level fields of some YAML put over it.
pub fn merged(mut defaults: Value, fields: impl Display) -> Value {
    let fields = fields.to_string();
    if !fields.is_empty() {
        for (key, value) in yaml(&fields).as_object().expect("a map") {
            defaults[key] = value.clone();
        }
    }
    defaults
}

/// Makes a PersistentVolume and a claim that is bound to it, both called [`volume_name`]. Returns a pod's volume.
pub fn create_bound_claim(test: &Test, name: &str, spec: impl Display) -> Value {
    let name = volume_name(test, name);
    let size = json!({"storage": "1Gi"});
    let spec = merged(
        json!({"accessModes": ["ReadWriteOnce"], "capacity": size, "storageClassName": ""}),
        spec,
    );
    let mut wanted = json!({"volumeName": name, "resources": {"requests": size}});
    for field in ["accessModes", "storageClassName", "volumeMode"]
        .into_iter()
        .filter(|field| !spec[field].is_null())
    {
        wanted[field] = spec[field].clone();
    }
    test.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
    test.apply(
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": wanted}),
    );
    test.until("PersistentVolumeClaim", &name, "bound", |claim| {
        claim.phase() == "Bound"
    });
    json!({"persistentVolumeClaim": {"claimName": name}})
}

pub fn volume_name(test: &Test, name: &str) -> String {
    format!("{}-{name}", test.namespace)
}

/// The spec of a local PersistentVolume.
pub fn local_volume_spec(node: &str, path: &str) -> Value {
    let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    json!({"local": {"path": path}, "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}})
}

/// The node's mounts whose line holds this text.
pub fn mounts_containing(node: &Node, text: &str) -> Vec<String> {
    node.sh("cat /proc/self/mounts")
        .lines()
        .filter(|line| line.contains(text))
        .map(Into::into)
        .collect()
}
