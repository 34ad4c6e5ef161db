//! Pods that the node holds something of, but that no source names.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Lifecycle, Pod, PodSpec};
use kube::api::ObjectMeta;

use crate::runtime::{Observed, labels};

/// All that is known of such a pod before the runtime is read.
pub(super) fn stub(uid: &str, namespace: &str, name: &str) -> Pod {
    let [uid, namespace, name] = [uid, namespace, name].map(|text| Some(text.to_owned()));
    Pod {
        metadata: ObjectMeta {
            uid,
            namespace,
            name,
            ..Default::default()
        },
        spec: None,
        status: None,
    }
}

/// Enough of its spec to stop it properly, from its containers' annotations.
pub(super) fn reconstruct(stub: &Pod, observed: &Observed) -> Pod {
    let oldest_first = observed.instances.iter().rev();
    let containers = oldest_first.map(|run| {
        let json = |key| run.annotations.get(key).map_or("", String::as_str);
        let lifecycle = Lifecycle {
            pre_stop: serde_json::from_str(json(labels::PRE_STOP_HANDLER)).ok(),
            ..Default::default()
        };
        let ports = serde_json::from_str(json(labels::PORTS)).ok();
        (
            &run.name,
            Container {
                name: run.name.clone(),
                lifecycle: Some(lifecycle),
                ports,
                ..Default::default()
            },
        )
    });
    let graces = observed.instances.iter().filter_map(|run| {
        run.annotations
            .get(labels::TERMINATION_GRACE_PERIOD)?
            .parse()
            .ok()
    });
    let spec = PodSpec {
        containers: containers
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect(),
        termination_grace_period_seconds: graces.max(),
        host_network: Some(
            observed
                .sandboxes
                .iter()
                .all(|sandbox| sandbox.ips.is_empty()),
        ),
        ..Default::default()
    };
    Pod {
        spec: Some(spec),
        ..stub.clone()
    }
}
