//! What resizes gained after 1.34: pod-level resources, init containers, events, and the runtime's say.

use component::features::Release;
use serde_json::{Value, json};

use super::has_condition;
use super::resize::{MIB, limits, memory};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::simulation::runtime_service::WORKING_SET_BYTES;
use crate::spec::PodExt;

/// The pod `web` has run for ten seconds with 100 MiB, which its container inherits.
fn running(release: Release) -> TestNode {
    let node = TestNode::emulating(release);
    let spec = json!({"resources": memory(100), "containers": [{"name": "main"}]});
    node.create_pod("web", &spec.to_string());
    node.wait(10);
    node
}

fn resize(node: &TestNode, resources: Value) {
    node.edit_pod("web", |pod| pod["spec"]["resources"] = resources);
}

/// The pod's `status.allocatedResources` and `status.resources`.
fn shown(node: &TestNode) -> Value {
    let pod = node.pod("web");
    json!([
        pod.pod_status().allocated_resources,
        pod.pod_status().resources
    ])
}

#[test]
fn the_pods_cgroup_and_the_container_that_inherits_follow_even_through_a_crash() {
    for (wanted, meanwhile) in [(200, [200, 100]), (50, [100, 100])] {
        let mut node = running(Release::V1_36);
        node.inject(Resize, Fault::Hangs);
        resize(&node, memory(wanted));
        node.wait(1);
        assert_eq!(limits(&node), meanwhile);
        assert_eq!(
            shown(&node),
            json!([memory(wanted)["requests"], memory(100)])
        );
        node.restart_daemon();
        node.wait(1);
        assert_eq!(limits(&node), [wanted; 2]);
        assert_eq!(
            shown(&node),
            json!([memory(wanted)["requests"], memory(wanted)])
        );
        assert!(!has_condition(&node.pod("web"), "PodResizeInProgress"));
        assert_eq!(node.call_times(Start, "main"), [0.0]);
    }
}

#[test]
fn a_request_alone_is_resized_with_no_call_for_a_container() {
    let node = running(Release::V1_36);
    let wanted = json!({"requests": {"memory": "50Mi"}, "limits": {"memory": "100Mi"}});
    resize(&node, wanted.clone());
    node.wait(1);
    assert_eq!(shown(&node), json!([wanted["requests"], wanted]));
    assert_eq!(node.call_times(Resize, "main"), [0.0; 0]);
    assert!(node.has_event("ResizeStarted") && node.has_event("ResizeCompleted"));
}

#[test]
fn one_that_does_not_fit_is_not_granted_by_a_restart_and_is_announced_once() {
    let mut node = running(Release::V1_36);
    resize(&node, memory(1 << 20));
    node.wait(1);
    node.restart_daemon();
    node.wait(10);
    assert_eq!(limits(&node), [100; 2]);
    assert_eq!(shown(&node), json!([memory(100)["requests"], memory(100)]));
    assert!(has_condition(&node.pod("web"), "PodResizePending"));
    let messages = node.event_messages("ResizeInfeasible");
    let start = r#"Pod resize Infeasible: {"containers":[{"name":"main","resources":{}}],"generation":2,"error":"Node didn't"#;
    assert!(
        messages.len() == 1 && messages[0].starts_with(start),
        "{messages:?}"
    );
}

#[test]
fn the_pods_limit_is_not_set_below_what_it_uses() {
    let node = running(Release::V1_36);
    resize(&node, memory(WORKING_SET_BYTES.cast_signed() / MIB - 1));
    node.wait(60);
    assert_eq!(limits(&node), [100; 2]);
    assert!(node.event_messages("ResizeError")[0].contains("pod memory limit"));
    let pod = node.pod("web");
    let mut conditions = pod.pod_status().conditions.iter().flatten();
    let condition = conditions
        .find(|one| one.type_ == "PodResizeInProgress")
        .unwrap();
    assert_eq!(condition.reason.as_deref(), Some("Error"));
    assert!(
        condition
            .message
            .as_ref()
            .unwrap()
            .contains(") below current usage")
    );
}

#[test]
fn an_inherited_limit_restarts_only_those_whose_policy_says_so() {
    let node = TestNode::emulating(Release::V1_36);
    let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let spec = json!({
        "resources": memory(100),
        "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}],
        "containers": [{"name": "main", "resizePolicy": policy}],
    });
    node.create_pod("web", &spec.to_string());
    node.wait(10);
    assert!(!node.has_event("ResizeCompleted"));
    let oom_score = || {
        node.running("main")
            .config
            .linux
            .unwrap()
            .resources
            .unwrap()
            .oom_score_adj
    };
    let first_score = oom_score();
    resize(&node, memory(2000));
    node.wait(10);
    for (name, restarts) in [("sidecar", 0), ("main", 1)] {
        assert_eq!(node.running(name).memory_limit, 2000 * MIB, "{name}");
        assert_eq!(node.container_status("web", name).restart_count, restarts);
    }
    assert!(oom_score() < first_score);
}

#[test]
fn a_pod_that_had_no_resources_of_its_own_gets_them() {
    let node = TestNode::emulating(Release::V1_36);
    node.create_pod(
        "web",
        "containers: [{name: main, resources: {requests: {cpu: 10m}}}]",
    );
    node.wait(10);
    let wanted = json!({"requests": {"cpu": "100m", "memory": "50Mi"}, "limits": {"cpu": "200m", "memory": "100Mi"}});
    resize(&node, wanted.clone());
    node.wait(1);
    assert_eq!(limits(&node), [100; 2]);
    assert_eq!(shown(&node), json!([wanted["requests"], wanted]));
    for condition in node.pod("web").pod_status().conditions.iter().flatten() {
        assert_eq!(
            condition.observed_generation,
            Some(2),
            "{}",
            condition.type_
        );
    }
}

#[test]
fn from_1_36_the_runtime_may_refuse() {
    for (release, resized_at) in [(Release::V1_35, 10.0), (Release::V1_36, 11.0)] {
        let node = running(release);
        node.inject(ResizeSandbox, Fault::Fails);
        resize(&node, memory(200));
        node.wait(5);
        assert_eq!(node.call_times(Resize, "main"), [resized_at]);
    }
}

#[test]
fn a_running_init_container_is_resized() {
    let node = TestNode::emulating(Release::V1_36);
    let amounts = json!({"memory": "100Mi", "cpu": "100m"});
    let spec = json!({"initContainers": [{"name": "init", "resources": {"limits": amounts, "requests": amounts}}], "containers": [{"name": "main"}]});
    node.create_pod("web", &spec.to_string());
    node.wait(10);
    for (mebibytes, cpu) in [(200, "300m"), (100, "200m")] {
        let amounts = json!({"memory": format!("{mebibytes}Mi"), "cpu": cpu});
        let resources = json!({"limits": amounts, "requests": amounts});
        node.edit_pod("web", |pod| {
            pod["spec"]["initContainers"][0]["resources"] = resources.clone()
        });
        node.wait(1);
        assert_eq!(node.running("init").memory_limit, mebibytes * MIB);
        let status = node.container_status("web", "init");
        assert_eq!(json!(status.resources), resources);
        assert_eq!(json!(status.allocated_resources), amounts);
        assert_eq!(status.restart_count, 0);
    }
}

#[test]
fn a_container_that_has_stopped_starts_although_the_runtime_refuses_the_resize() {
    let node = running(Release::V1_36);
    (0..20).for_each(|_| node.inject(ResizeSandbox, Fault::Fails));
    resize(&node, memory(200));
    node.wait(5);
    assert_eq!(limits(&node), [100; 2]);
    node.exit("main", 1);
    node.wait(20);
    assert_eq!(limits(&node), [200; 2]);
}

#[test]
fn a_limit_that_upstream_has_read_back_in_whole_pages_is_no_resize() {
    let mut node = running(Release::V1_36);
    let uneven = json!({"memory": "100M"});
    resize(&node, json!({"requests": uneven, "limits": uneven}));
    node.wait(5);
    node.kill_daemon();
    let page_size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    let pages = 100_000_000 - 100_000_000 % page_size.unwrap().unwrap();
    node.edit_pod("web", |pod| {
        pod["status"]["resources"]["limits"]["memory"] = pages.to_string().into()
    });
    node.start_daemon();
    node.wait(5);
    assert_eq!(node.call_times(Resize, "main"), [10.0]);
}

#[test]
fn fractions_of_a_byte_are_shown_as_they_were_asked_for() {
    let mut node = TestNode::emulating(Release::V1_36);
    let requesting = |cpu, memory| json!({"requests": {"cpu": cpu, "memory": memory}});
    let spec = json!({"resources": requesting("4m", "10m"), "containers": [{"name": "main"}]});
    node.create_pod("web", &spec.to_string());
    node.wait(10);
    assert_eq!(shown(&node)[0], requesting("4m", "10m")["requests"]);
    let resized = requesting("5m", "25m");
    resize(&node, resized.clone());
    for _ in 0..2 {
        node.wait(10);
        assert_eq!(shown(&node), json!([resized["requests"], resized]));
        node.restart_daemon();
    }
}
