//! Pods from an API server that is newer than this build, and status that is newer than the oldest release.

use component::features::Release;
use serde_json::json;

use super::MINIMAL_SPEC;
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::spec::PodExt;
use crate::spec::api_values::ConditionType;

#[test]
fn an_unknown_field_is_named_in_one_event_and_the_pod_runs() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "{gravity: low, containers: [{name: main, securityContext: {armour: true}}]}",
    );
    node.wait(5);
    node.edit_pod("web", |pod| pod["status"]["mood"] = "calm".into());
    node.wait(5);
    assert_eq!(node.phase("web"), "Running");
    assert_eq!(
        node.event_messages("UnknownField"),
        [
            "The pod runs without what this build of kubelet-rs does not know: \
          spec.containers.0.securityContext.armour, spec.gravity"
        ]
    );
}

#[test]
fn an_unknown_value_keeps_the_pod_from_starting() {
    let node = TestNode::new();
    node.create_pod(
        "web",
        "containers: [{name: main, securityContext: {procMount: Hardened}}]",
    );
    node.wait(5);
    assert_eq!(
        node.event_messages("UnsupportedField"),
        [
            r#"spec.containers[0].securityContext.procMount: "Hardened" is not supported by kubelet-rs"#
        ]
    );
    assert_eq!(node.call_times(RunSandbox, "web"), [0.0; 0]);
}

#[test]
fn status_that_another_kubelet_wrote_and_this_release_lacks_is_removed() {
    let mut node = TestNode::new();
    node.create_pod("web", MINIMAL_SPEC);
    node.wait(5);
    node.kill_daemon();
    node.edit_pod("web", |pod| {
        pod["status"]["allocatedResources"] = json!({"cpu": "2"});
        pod["status"]["resources"] = json!({"requests": {"cpu": "2"}});
    });
    node.start_daemon();
    node.wait(1);
    let pod = node.pod("web");
    let status = pod.pod_status();
    assert_eq!(
        (&status.allocated_resources, &status.resources),
        (&None, &None)
    );
}

#[test]
fn from_1_37_a_pod_says_why_it_cannot_start_containers() {
    for (release, message) in [
        (Release::V1_36, None),
        (Release::V1_37, Some("no pod sandbox exists")),
    ] {
        let node = TestNode::emulating(release);
        node.inject(RunSandbox, Fault::IsSlow(5));
        node.create_pod("web", MINIMAL_SPEC);
        node.wait(1);
        let pod = node.pod("web");
        let condition = ConditionType::PodReadyToStartContainers.find_in(pod.pod_status());
        assert_eq!(condition.unwrap().message.as_deref(), message);
    }
}

/// From 1.36 upstream never lowers a count, although a new sandbox has the runtime count from 0 again.
#[test]
fn a_published_restart_count_above_the_runtimes_kills_nothing() {
    let mut node = super::running();
    node.kill_daemon();
    node.edit_pod("web", |pod| {
        let status = &mut pod["status"]["containerStatuses"][0];
        status["restartCount"] = 2.into();
        status["lastState"] =
            json!({"terminated": {"containerID": "fake://removed", "exitCode": 255}});
    });
    node.start_daemon();
    node.wait(60);
    assert_eq!(node.call_times(Start, "main"), [0.0]);
    assert_eq!(node.container_status("web", "main").restart_count, 2);
    assert!(super::is_ready(&node.pod("web")));
}

#[test]
fn from_1_37_the_nodes_events_have_its_uid() {
    for (release, uid) in [(Release::V1_36, "node"), (Release::V1_37, "node-uid")] {
        let node = TestNode::emulating(release);
        // The node has no cluster DNS, which is an event of its own too.
        node.create_pod("web", MINIMAL_SPEC);
        node.wait(1);
        let world = node.world();
        let mut objects = world
            .api
            .all("events")
            .map(|event| &event["involvedObject"]);
        assert_eq!(
            objects.find(|object| object["kind"] == "Node").unwrap()["uid"],
            uid
        );
    }
}
