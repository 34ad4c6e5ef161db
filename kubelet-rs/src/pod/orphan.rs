//! Pod objects for orphans: pods that have left something on the node, but that no source lists.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Lifecycle, Pod, PodSpec};
use kube::api::ObjectMeta;

use crate::ids::PodUid;
use crate::runtime::{ContainerInstance, RuntimePodStatus, labels};

/// A pod with only metadata, which is all that is known of an orphan before the runtime is read.
pub(super) fn stub(uid: &PodUid, namespace: &str, name: &str) -> Pod {
    Pod {
        metadata: ObjectMeta {
            uid: Some(uid.to_string()),
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            ..Default::default()
        },
        spec: None,
        status: None,
    }
}

/// Rebuilds, from the containers' annotations, as much of the spec as a graceful stop needs.
pub(super) fn reconstruct(stub: &Pod, runtime_status: &RuntimePodStatus) -> Pod {
    // The newest instance of each container is collected last, and so wins.
    let oldest_first = runtime_status.containers.iter().rev();
    let containers: BTreeMap<_, _> = oldest_first
        .map(|instance| (&instance.name, container_spec(instance)))
        .collect();
    let grace_periods = runtime_status.containers.iter().filter_map(|instance| {
        let seconds = instance.annotations.get(labels::TERMINATION_GRACE_PERIOD)?;
        seconds.parse().ok()
    });
    let has_no_ip = runtime_status
        .sandboxes
        .iter()
        .all(|sandbox| sandbox.ips.is_empty());
    let spec = PodSpec {
        containers: containers.into_values().collect(),
        termination_grace_period_seconds: grace_periods.max(),
        host_network: Some(has_no_ip),
        ..Default::default()
    };
    Pod {
        spec: Some(spec),
        ..stub.clone()
    }
}

fn container_spec(instance: &ContainerInstance) -> Container {
    let annotation = |key| instance.annotations.get(key).map_or("", String::as_str);
    let lifecycle = Lifecycle {
        pre_stop: serde_json::from_str(annotation(labels::PRE_STOP_HANDLER)).ok(),
        ..Default::default()
    };
    Container {
        name: instance.name.clone(),
        lifecycle: Some(lifecycle),
        ports: serde_json::from_str(annotation(labels::CONTAINER_PORTS)).ok(),
        ..Default::default()
    }
}
