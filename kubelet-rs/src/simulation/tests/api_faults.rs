//! An API server that is unreachable, or that holds objects that cannot be decoded.

use serde_json::{Value, json};

use super::{MINIMAL_SPEC, is_ready, running, waiting_reason};
use crate::simulation::faults::Operation::*;
use crate::simulation::node::TestNode;

fn put(node: &TestNode, resource: &str, name: &str, mut fields: Value) {
    fields["metadata"] = json!({"name": name, "namespace": "default"});
    node.world().api.put(resource, fields);
}

#[test]
fn an_undecodable_pod_is_not_treated_as_deleted_and_affects_no_other_pod() {
    let mut node = running();
    node.edit_pod("web", |pod| pod["spec"]["priority"] = "high".into());
    node.wait(1);
    node.world().api.compact();
    node.wait(100);
    node.restart_daemon();
    node.create_pod("other", "containers: [{name: other}]");
    node.wait(300);
    assert!(is_ready(&node.pod("other")));
    assert_eq!(node.call_times(Stop, "main"), [0.0; 0]);

    node.edit_pod("web", |pod| pod["spec"]["priority"] = 1.into());
    node.wait(1);
    node.exit("main", 1);
    node.wait(1);
    assert_eq!(node.container_status("web", "main").restart_count, 1);
}

#[test]
fn extreme_timestamps_in_the_status_do_not_affect_a_pod() {
    for time in [
        "9999-12-31T23:59:59Z",
        "9999-12-30T21:59:59Z",
        "-0001-12-31T14:00:00Z",
    ] {
        let mut node = running();
        node.kill_daemon();
        node.edit_pod("web", |pod| {
            pod["spec"]["activeDeadlineSeconds"] = (!time.starts_with('-')).then_some(1000).into();
            let status = &mut pod["status"];
            status["startTime"] = time.into();
            status["conditions"][0]["lastTransitionTime"] = time.into();
            status["containerStatuses"][0]["state"]["running"]["startedAt"] = time.into();
        });
        node.start_daemon();
        node.wait(1);
        node.exit("main", 1);
        node.wait(1);
        assert_eq!(node.call_times(Start, "main"), [0.0, 4.5], "{time}");
        assert!(is_ready(&node.pod("web")), "{time}");
    }
}

#[test]
fn a_container_restarts_during_an_api_outage_with_cached_objects() {
    let mut node = TestNode::new();
    put(&node, "configmaps", "settings", json!({"data": {"A": "1"}}));
    put(&node, "configmaps", "fixed", json!({"immutable": true}));
    put(&node, "secrets", "keys", json!({"data": {"key": "aGk="}}));
    let docker_config = json!({"type": "kubernetes.io/dockercfg", "data": {".dockercfg": "e30="}});
    put(&node, "secrets", "pull", docker_config);
    put(&node, "runtimeclasses", "plain", json!({"handler": "runc"}));
    let spec = "{runtimeClassName: plain, imagePullSecrets: [{name: pull}], containers: [{
        name: main, imagePullPolicy: Always,
        envFrom: [{configMapRef: {name: settings}}, {configMapRef: {name: fixed}}],
        env: [{name: KEY, valueFrom: {secretKeyRef: {name: keys, key: key}}}]}]}";
    node.create_pod("web", spec);
    node.wait(10);
    // A kubelet that has only adopted the pod must have these objects too.
    node.restart_daemon();
    node.wait(10);
    node.set_api_reachable(false);
    node.wait(600);
    let sandbox = node.running("main").sandbox_id;
    node.exit("main", 1);
    node.world().runtime.stop_sandbox(&sandbox).unwrap();
    node.wait(20);
    assert_ne!(node.running("main").sandbox_id, sandbox);
    node.set_api_reachable(true);
    node.wait(60);
    assert!(node.has_event("SandboxChanged"));
    assert!(!node.has_event("FailedToRetrieveImagePullSecret"));
}

#[test]
fn an_immutable_object_that_was_replaced_is_read_again() {
    let node = TestNode::new();
    put(&node, "configmaps", "fixed", json!({"immutable": true}));
    let variable = "{name: A, valueFrom: {configMapKeyRef: {name: fixed, key: a}}}";
    node.create_pod(
        "web",
        &format!("containers: [{{name: main, env: [{variable}]}}]"),
    );
    node.wait(1);
    assert_eq!(
        waiting_reason(&node.pod("web")),
        Some("CreateContainerConfigError")
    );
    node.world().api.remove("configmaps", "fixed");
    put(
        &node,
        "configmaps",
        "fixed",
        json!({"immutable": true, "data": {"a": "1"}}),
    );
    node.wait(30);
    assert!(is_ready(&node.pod("web")));
}

#[test]
fn a_start_that_waits_for_the_service_list_reports_it() {
    let mut node = TestNode::new();
    node.world().api.forbidden_resource = Some("services");
    node.restart_daemon();
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(20);
    let state = node.container_status("web", "main").state.unwrap();
    assert!(
        state
            .waiting
            .unwrap()
            .message
            .unwrap()
            .contains("Services have not been listed")
    );
    node.world().api.forbidden_resource = None;
    node.wait(5.1);
    assert!(is_ready(&node.pod("web")));
}

#[test]
fn a_delete_that_fails_after_storing_a_zero_grace_period_is_retried() {
    let node = running();
    node.world().api.deletes_to_fail = 3;
    node.delete_pod("web", 30);
    node.wait(5);
    assert_eq!(node.world().api.deletes_to_fail, 0);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn a_service_that_cannot_be_decoded_keeps_its_variables_and_holds_up_no_pod() {
    let mut node = TestNode::new();
    let service =
        |port: Value| json!({"spec": {"clusterIP": "10.96.0.7", "ports": [{"port": port}]}});
    let has_variable = |node: &TestNode, container: &str| {
        let variables = node.running(container).config.envs;
        variables
            .iter()
            .any(|variable| variable.key == "DB_SERVICE_HOST")
    };
    put(&node, "services", "db", service(5432.into()));
    node.wait(1);
    put(&node, "services", "db", service("many".into()));
    node.world().api.compact();
    node.wait(60);
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(1);
    assert!(has_variable(&node, "main"));

    node.restart_daemon();
    node.create_pod("other", "containers: [{name: other}]");
    node.wait(1);
    assert!(!has_variable(&node, "other"));
}
