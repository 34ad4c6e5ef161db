//! What an upgrade must leave as it was: the pods' containers, addresses and readiness, the mounts, and the Node's Ready.

use blackbox::{Node, ObjectExt, Pod, Test, Value, api, json};

pub struct Snapshot<'a> {
    node: &'a Node,
    pods: Vec<(Pod, Value)>,
    mounts: String,
    ready_since: Value,
}

impl<'a> Snapshot<'a> {
    /// Waits until all of the test's pods are ready.
    pub fn take(test: &Test, node: &'a Node) -> Self {
        let when_ready = |listed: &Value| {
            let pod = test.pod_named(listed.name());
            let version = pod.until_ready();
            (pod, version)
        };
        let listed = api::list("Pod", &test.namespace, "");
        Self {
            node,
            pods: listed.iter().map(when_ready).collect(),
            mounts: mounts(node),
            ready_since: ready_since(node),
        }
    }

    /// Looks at every version of each pod since the snapshot, so that a brief change counts too.
    pub fn assert_unchanged(&self) {
        for (pod, before) in &self.pods {
            pod.until("the watch to catch up", |_| true);
            let history = pod.history();
            let start = history.iter().position(|version| version == before);
            for version in &history[start.expect("the snapshot's version")..] {
                assert_eq!(
                    stable_fields(version),
                    stable_fields(before),
                    "pod {}",
                    pod.name
                );
            }
        }
        assert_eq!(mounts(self.node), self.mounts);
        assert_eq!(ready_since(self.node), self.ready_since);
    }
}

/// The fields that an upgrade must not change. It is not the whole status, since a later release may add fields.
fn stable_fields(pod: &Value) -> Value {
    const FIELDS: [&str; 8] = [
        "name",
        "containerID",
        "restartCount",
        "ready",
        "started",
        "state",
        "lastState",
        "resources",
    ];
    let status = &pod["status"];
    let containers: Vec<_> = ["initContainerStatuses", "containerStatuses"]
        .iter()
        .flat_map(|list| status[list].items())
        .map(|container| FIELDS.map(|field| &container[field]))
        .collect();
    json!({
        "uid": pod.uid(),
        "phase": pod.phase(),
        "ready": pod.condition("Ready"),
        "podIPs": status["podIPs"],
        "startTime": status["startTime"],
        "containers": containers,
    })
}

/// Each mount's ID and place.
fn mounts(node: &Node) -> String {
    node.sh("grep /var/lib/kubelet/ /proc/self/mountinfo | cut -d' ' -f1,5")
}

fn ready_since(node: &Node) -> Value {
    node.until_ready().condition("Ready")["lastTransitionTime"].clone()
}
