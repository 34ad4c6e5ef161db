//! In-place resize of a running pod.

use serde_json::{Value, json};

use super::has_condition;
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_service::WORKING_SET_BYTES;
use crate::spec::PodExt;

pub(super) const MIB: i64 = 1 << 20;

pub(super) fn memory(mebibytes: i64) -> Value {
    let amounts = json!({"memory": format!("{mebibytes}Mi")});
    json!({"requests": amounts, "limits": amounts})
}

/// The pod `web` has run for ten seconds with 100 MiB.
fn running(resize_policy: &str) -> TestNode {
    let node = TestNode::new();
    let policy = json!([{"resourceName": "memory", "restartPolicy": resize_policy}]);
    let container = json!({"name": "main", "resources": memory(100), "resizePolicy": policy});
    node.create_pod("web", &json!({"containers": [container]}).to_string());
    node.wait(10);
    node
}

fn resize(node: &TestNode, mebibytes: i64) {
    node.edit_pod("web", |pod| {
        pod["spec"]["containers"][0]["resources"] = memory(mebibytes)
    });
}

/// The limits of the pod's cgroup and of its container, in MiB.
pub(super) fn limits(node: &TestNode) -> [i64; 2] {
    [pod_limit(node), node.running("main").memory_limit / MIB]
}

#[test]
fn the_pods_cgroup_grows_before_its_container_and_shrinks_after_it() {
    for (wanted, meanwhile) in [(200, [200, 100]), (50, [100, 100])] {
        let node = running("NotRequired");
        node.inject(Resize, Fault::IsSlow(2));
        resize(&node, wanted);
        node.wait(1);
        assert_eq!(limits(&node), meanwhile);
        assert!(has_condition(&node.pod("web"), "PodResizeInProgress"));
        node.wait(1.1);
        assert_eq!(limits(&node), [wanted; 2]);
        assert!(!has_condition(&node.pod("web"), "PodResizeInProgress"));
        assert_eq!(
            json!(node.container_status("web", "main").resources),
            memory(wanted)
        );
        assert_eq!(node.call_times(Start, "main"), [0.0]);
    }
}

#[test]
fn a_container_restarts_to_resize_if_its_policy_says_so() {
    let node = running("RestartContainer");
    resize(&node, 200);
    node.wait(1);
    assert_eq!(node.call_times(Start, "main"), [0.0, 10.0]);
    assert_eq!(limits(&node), [200; 2]);
    assert!(node.has_event("ResizeCompleted"));
}

#[test]
fn a_resize_completes_while_the_pod_waits_for_a_volume() {
    let node = TestNode::new();
    let spec = json!({
        "containers": [{"name": "main", "resources": memory(100), "volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        "volumes": [{"name": "v", "configMap": {"name": "absent"}}],
    });
    node.create_pod("web", &spec.to_string());
    node.wait(10);
    resize(&node, 200);
    node.wait(1);
    assert_eq!(node.phase("web"), "Pending");
    assert!(!has_condition(&node.pod("web"), "PodResizeInProgress"));
    assert!(node.has_event("ResizeCompleted"));
}

#[test]
fn a_restart_for_a_resize_is_never_shown_as_a_back_off() {
    let node = running("RestartContainer");
    node.exit("main", 1);
    node.wait(1);
    node.inject(Resize, Fault::IsSlow(2));
    resize(&node, 200);
    node.wait(5);
    assert_eq!(limits(&node), [200; 2]);
    assert!(!node.has_event("BackOff"));
}

#[test]
fn a_failed_resize_is_tried_again_also_by_the_next_daemon() {
    let mut node = running("NotRequired");
    (0..3).for_each(|_| node.inject(Resize, Fault::Fails));
    resize(&node, 200);
    node.wait(5);
    node.restart_daemon();
    node.wait(5);
    assert_eq!(node.call_times(Resize, "main"), [10.0, 11.0, 13.0, 15.0]);
    assert_eq!(limits(&node), [200; 2]);
}

#[test]
fn a_limit_below_what_is_in_use_is_not_set() {
    let node = running("NotRequired");
    resize(&node, WORKING_SET_BYTES.cast_signed() / MIB - 1);
    node.wait(60);
    assert_eq!(limits(&node), [100; 2]);
    assert!(node.has_event("ResizeError"));
}

#[test]
fn a_deferred_resize_is_applied_as_soon_as_there_is_room() {
    let node = running("NotRequired");
    node.create_pod(
        "large",
        &json!({"containers": [{"name": "large", "resources": memory(3000)}]}).to_string(),
    );
    node.wait(1);
    resize(&node, 2000);
    node.wait(100);
    assert!(has_condition(&node.pod("web"), "PodResizePending"));
    node.delete_pod("large", 30);
    node.wait(1);
    assert_eq!(node.call_times(Resize, "main"), [111.0]);
    assert!(!has_condition(&node.pod("web"), "PodResizePending"));
}

#[test]
fn a_resize_in_progress_keeps_its_generation_while_a_later_one_is_pending() {
    let node = running("NotRequired");
    node.inject(Resize, Fault::IsSlow(20));
    for mebibytes in [200, 1 << 20] {
        resize(&node, mebibytes);
        node.wait(1);
    }
    let conditions = node.pod("web").pod_status().conditions.clone().unwrap();
    let generation = |kind: &str| {
        conditions
            .iter()
            .find(|each| each.type_ == kind)
            .unwrap()
            .observed_generation
    };
    assert_eq!(
        ["PodResizeInProgress", "PodResizePending"].map(generation),
        [Some(2), Some(3)]
    );
}

#[test]
fn an_infeasible_resize_of_a_container_that_has_never_run_is_not_granted_by_a_restart() {
    let mut node = TestNode::new();
    let env = json!([{"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}]);
    let container = json!({"name": "main", "resources": memory(100), "env": env});
    node.create_pod("web", &json!({"containers": [container]}).to_string());
    node.wait(1);
    resize(&node, 1 << 20);
    node.wait(1);
    node.restart_daemon();
    node.wait(5);
    assert!(has_condition(&node.pod("web"), "PodResizePending"));
}

#[test]
fn a_pod_that_finished_before_its_resize_keeps_showing_its_old_resources() {
    let mut node = running("NotRequired");
    node.evict("web", 0);
    node.wait(1);
    resize(&node, 200);
    node.wait(1);
    node.restart_daemon();
    node.wait(1);
    assert_eq!(
        json!(node.container_status("web", "main").resources),
        memory(100)
    );
}

#[test]
fn an_infeasible_resize_is_not_shown_as_granted_once_the_pod_has_ended() {
    let mut node = running("NotRequired");
    let granted = |node: &TestNode| json!(node.container_status("web", "main").allocated_resources);
    resize(&node, 1 << 20);
    node.wait(1);
    node.evict("web", 0);
    node.wait(5);
    assert_eq!(granted(&node), memory(100)["requests"]);
    node.restart_daemon();
    node.wait(5);
    assert_eq!(granted(&node), memory(100)["requests"]);
}

/// `a` is resized in place and `b` by a restart, which takes it 5 s. Both have run for ten seconds with 100 MiB.
fn resized_together(a: i64, b: i64) -> TestNode {
    let node = TestNode::new();
    node.shuts_down_in("b", 5);
    let restarts = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let containers = json!([{"name": "a", "resources": memory(100)}, {"name": "b", "resources": memory(100), "resizePolicy": restarts}]);
    node.create_pod("web", &json!({"containers": containers}).to_string());
    node.wait(10);
    node.edit_pod("web", |pod| {
        pod["spec"]["containers"][0]["resources"] = memory(a);
        pod["spec"]["containers"][1]["resources"] = memory(b);
    });
    node
}

fn pod_limit(node: &TestNode) -> i64 {
    node.world().cgroups["/kubepods/burstable/podweb"]
        .last()
        .unwrap()
        / MIB
}

#[test]
fn the_pods_cgroup_keeps_room_for_a_container_that_is_still_stopping_to_shrink() {
    let node = resized_together(90, 30);
    node.wait(4);
    assert_eq!(node.running("a").memory_limit, 90 * MIB);
    assert_eq!(pod_limit(&node), 190);
    node.wait(2);
    assert_eq!(pod_limit(&node), 120);
}

#[test]
fn a_container_that_cannot_be_resized_does_not_block_another() {
    let node = resized_together(WORKING_SET_BYTES.cast_signed() / MIB - 1, 200);
    node.wait(20);
    assert_eq!(node.running("b").memory_limit, 200 * MIB);
    assert_eq!(pod_limit(&node), 300);
    assert!(has_condition(&node.pod("web"), "PodResizeInProgress"));
}

#[test]
fn new_resources_end_a_crash_back_off() {
    let node = running("NotRequired");
    node.exits_after("main", 1, 1);
    node.exit("main", 1);
    node.wait(190);
    resize(&node, 200);
    node.wait(0.5);
    assert_eq!(node.call_times(Start, "main").last(), Some(&200.0));
}
