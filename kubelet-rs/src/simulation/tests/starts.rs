//! From a new pod to running containers.

use serde_json::json;

use super::{MINIMAL_SPEC, is_ready, waiting_reason};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::spec::PodExt;

#[test]
fn each_container_starts_as_soon_as_the_previous_init_container_exits() {
    let node = TestNode::new();
    node.exits_after("first", 2, 0);
    node.exits_after("second", 3, 0);
    node.create_pod(
        "web",
        "{initContainers: [{name: first}, {name: second}], containers: [{name: main}]}",
    );
    node.wait(60);
    assert_eq!(
        ["first", "second", "main"].map(|name| node.call_times(Start, name)),
        [[0.0], [2.0], [5.0]]
    );
    assert_eq!(node.first_shown("web", is_ready), Some(5.0));
}

#[test]
fn the_pod_ip_is_published_as_soon_as_the_sandbox_has_it() {
    let node = TestNode::new();
    node.inject(RunSandbox, Fault::IsSlow(2));
    node.inject(Create, Fault::IsSlow(5));
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(60);
    assert_eq!(
        node.first_shown("web", |pod| pod.pod_status().start_time.is_some()),
        Some(0.0)
    );
    assert_eq!(
        node.first_shown("web", |pod| pod.pod_status().pod_ip.is_some()),
        Some(2.0)
    );
    assert_eq!(node.call_times(Start, "main"), [7.0]);
}

#[test]
fn a_post_start_hook_holds_back_the_next_container() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "containers: [{name: hooked, lifecycle: {postStart: {sleep: {seconds: 4}}}}, {name: main}]",
    );
    node.wait(60);
    assert_eq!(node.call_times(Start, "hooked"), [0.0]);
    assert_eq!(node.call_times(Start, "main"), [4.0]);
}

#[test]
fn a_failed_pull_backs_off_up_to_five_minutes() {
    let node = TestNode::new();
    node.create_pod("web", "containers: [{name: main, image: 'absent:1'}]");
    node.wait(1000);
    assert_eq!(
        node.call_times(Pull, "absent:1"),
        [0.0, 0.0, 10.0, 30.0, 70.0, 150.0, 310.0, 610.0, 910.0]
    );
    let shown = |reason| node.first_shown("web", |pod| waiting_reason(pod) == Some(reason));
    assert_eq!(
        [shown("ErrImagePull"), shown("ImagePullBackOff")],
        [Some(0.0), Some(3.0)]
    );
}

#[test]
fn another_image_ends_the_back_off_of_a_pull() {
    let node = TestNode::new();
    node.create_pod("web", "containers: [{name: main, image: 'absent:1'}]");
    node.wait(100);
    node.edit_pod("web", |pod| {
        pod["spec"]["containers"][0]["image"] = "app:1".into()
    });
    node.wait(1);
    assert_eq!(node.call_times(Start, "main"), [100.0]);
}

#[test]
fn a_start_that_lacks_a_config_map_goes_on_when_it_appears() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "containers: [{name: main, envFrom: [{configMapRef: {name: settings}}]}]",
    );
    node.wait(100.5);
    assert_eq!(
        waiting_reason(&node.pod("web")),
        Some("CreateContainerConfigError")
    );
    node.world()
        .api
        .put("configmaps", json!({"metadata": {"name": "settings"}}));
    node.wait(1);
    assert_eq!(node.call_times(Start, "main"), [100.5]);
}

#[test]
fn four_sandboxes_are_created_at_a_time_and_a_slow_one_gives_up_its_permit() {
    let node = TestNode::new();
    let names = ["a", "b", "c", "d", "e", "f"];
    for name in names {
        node.inject(RunSandbox, Fault::IsSlow(20));
        node.create_pod(name, MINIMAL_SPEC);
    }
    node.wait(60);
    let mut times = names.map(|name| node.call_times(RunSandbox, name)).concat();
    times.sort_by(f64::total_cmp);
    assert_eq!(times, [0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
}

#[test]
fn a_pod_that_is_deleted_while_it_queues_gets_no_sandbox() {
    let node = TestNode::new();
    for name in ["a", "b", "c", "d"] {
        node.inject(RunSandbox, Fault::IsSlow(20));
        node.create_pod(name, MINIMAL_SPEC);
    }
    node.wait(0.1);
    node.create_pod("last", MINIMAL_SPEC);
    node.wait(0.1);
    node.delete_pod("last", 30);
    node.wait(0.1);
    assert_eq!(node.remains_of("last"), [""; 0]);
    node.wait(60);
    assert_eq!(node.call_times(RunSandbox, "last"), [0.0; 0]);
}

#[test]
fn an_ephemeral_container_starts_at_once_and_never_again() {
    let mut node = TestNode::new();
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(5);
    node.exits_after("debug", 10, 1);
    node.edit_pod("web", |pod| {
        pod["spec"]["ephemeralContainers"] = json!([{"name": "debug", "image": "app:0"}])
    });
    node.wait(100);
    node.restart_daemon();
    node.wait(600);
    assert_eq!(node.call_times(Start, "debug"), [5.0]);
    assert_eq!(
        node.container_status("web", "debug")
            .state
            .unwrap()
            .terminated
            .unwrap()
            .exit_code,
        1
    );
    assert!(is_ready(&node.pod("web")));
}

#[test]
fn an_edit_of_a_config_map_reaches_its_file_at_once() {
    let node = TestNode::new();
    let write = |text: &str| {
        let config_map = json!({"metadata": {"name": "settings"}, "data": {"key": text}});
        node.world().api.put("configmaps", config_map);
    };
    write("old");
    let spec = "
volumes: [{name: settings, configMap: {name: settings}}]
containers: [{name: main, volumeMounts: [{name: settings, mountPath: /settings}]}]";
    node.create_pod("web", spec);
    node.wait(10);
    let mounts = node.running("main").config.mounts;
    let volume = mounts
        .iter()
        .find(|mount| mount.container_path == "/settings")
        .unwrap();
    let read = || std::fs::read_to_string(format!("{}/key", volume.host_path)).unwrap();
    assert_eq!(read(), "old");
    write("new");
    node.wait(0.001);
    assert_eq!(read(), "new");
}

#[test]
fn an_image_that_is_loaded_by_hand_ends_the_back_off_of_its_pull() {
    let node = TestNode::new();
    node.create_pod("web", "containers: [{name: main, image: 'absent:1'}]");
    node.wait(321);
    node.world().runtime.images.insert("absent:1".to_owned());
    node.wait(20);
    assert_eq!(node.call_times(Start, "main"), [330.0]);
}

#[test]
fn a_pod_with_an_unsupported_field_stays_pending_with_the_reason() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "containers: [{name: main, lifecycle: {stopSignal: SIGINT}}]",
    );
    node.wait(600);
    assert_eq!(node.phase("web"), "Pending");
    assert_eq!(
        node.pod("web").pod_status().reason.as_deref(),
        Some("UnsupportedField")
    );
    assert_eq!(node.call_times(RunSandbox, "web"), [0.0; 0]);
    node.delete_pod("web", 30);
    node.wait(1);
    assert_eq!(node.remains_of("web"), [""; 0]);
}

#[test]
fn a_critical_pod_whose_port_is_taken_preempts_nobody() {
    let node = TestNode::new();
    let port = "ports: [{containerPort: 80, hostPort: 80}]";
    let cores = "resources: {requests: {cpu: '2'}}";
    node.create_pod("porter", &format!("containers: [{{name: porter, {port}}}]"));
    node.create_pod("large", &format!("containers: [{{name: large, {cores}}}]"));
    node.wait(1);
    node.create_pod(
        "critical",
        &format!("{{priority: 2000000000, containers: [{{name: main, {port}, {cores}}}]}}"),
    );
    node.wait(60);
    assert_eq!(
        ["large", "critical"].map(|pod| node.phase(pod)),
        ["Running", "Failed"]
    );
}
