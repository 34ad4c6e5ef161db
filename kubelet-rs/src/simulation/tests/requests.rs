//! The contents of the requests to the runtime.

use serde_json::json;

use super::{MINIMAL_SPEC, running};
use crate::runtime::cri;
use crate::simulation::node::TestNode;

fn started(spec: &str) -> TestNode {
    let node = TestNode::new();
    node.create_pod("web", spec);
    node.wait(1);
    node
}

fn sandbox(node: &TestNode) -> cri::PodSandboxConfig {
    node.world().runtime.sandboxes[0].config.clone()
}

fn security(node: &TestNode, container: &str) -> cri::LinuxContainerSecurityContext {
    node.running(container)
        .config
        .linux
        .unwrap()
        .security_context
        .unwrap()
}

#[test]
fn thermal_counters_are_masked() {
    let masked = security(&running(), "main").masked_paths;
    assert!(
        masked
            .iter()
            .any(|path| path.ends_with("cpu0/thermal_throttle"))
    );
}

#[test]
fn sandbox_resources_are_the_sum_of_the_limits_that_are_set() {
    let node =
        started("containers: [{name: main, resources: {limits: {memory: 1Gi}}}, {name: other}]");
    let resources = sandbox(&node).linux.unwrap().resources.unwrap();
    assert_eq!(resources.memory_limit_in_bytes, 1 << 30);
}

#[test]
fn a_pull_carries_the_pods_annotations() {
    let node = TestNode::new();
    node.create_pod("web", "containers: [{name: main, image: 'app:1'}]");
    node.edit_pod("web", |pod| {
        pod["metadata"]["annotations"] = json!({"lazy": "yes"})
    });
    node.wait(1);
    let pull = node.world().runtime.last_pull.clone().unwrap();
    assert_eq!(pull.annotations["lazy"], "yes");
}

#[test]
fn the_qos_class_in_the_status_overrides_the_computed_one() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "containers: [{name: main, resources: {requests: {cpu: 100m}}}]",
    );
    node.edit_pod("web", |pod| pod["status"]["qosClass"] = "BestEffort".into());
    node.wait(1);
    assert_eq!(
        sandbox(&node).linux.unwrap().cgroup_parent,
        "/kubepods/besteffort/podweb"
    );
}

#[test]
fn an_ephemeral_container_can_read_its_resources_and_stays_in_a_shared_process_namespace() {
    let node = started(&format!("{{shareProcessNamespace: true, {MINIMAL_SPEC}}}"));
    let env = json!([
        {"name": "CORES", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.host"}}},
    ]);
    let debug =
        json!({"name": "debug", "image": "app:0", "targetContainerName": "main", "env": env});
    node.edit_pod("web", |pod| {
        pod["spec"]["ephemeralContainers"] = json!([debug])
    });
    node.wait(1);
    let values: Vec<_> = node
        .running("debug")
        .config
        .envs
        .into_iter()
        .map(|pair| String::from_utf8(pair.value).unwrap())
        .collect();
    assert_eq!(values, ["2", "node"]);
    assert_eq!(
        security(&node, "debug").namespace_options.unwrap().pid(),
        cri::NamespaceMode::Pod
    );
}

#[test]
fn a_relative_termination_message_path_starts_at_the_root() {
    let node = started("containers: [{name: main, terminationMessagePath: last-words}]");
    let mounts = node.running("main").config.mounts;
    assert!(
        mounts
            .iter()
            .any(|mount| mount.container_path == "/last-words")
    );
}

#[test]
fn a_finished_pod_releases_its_user_namespace() {
    let node = started(&format!("{{restartPolicy: Never, {MINIMAL_SPEC}}}"));
    let record = node.pod_dir("web").user_namespace_file();
    std::fs::write(&record, "").unwrap();
    node.exit("main", 0);
    node.wait(1);
    assert!(!record.exists());
}
