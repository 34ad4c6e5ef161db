//! Who may use an image after an interrupted pull, image volumes, and the events that differ by release.

use component::features::Release;

use super::{MINIMAL_SPEC, waiting_reason};
use crate::simulation::faults::Fault;
use crate::simulation::faults::Operation::Pull;
use crate::simulation::node::TestNode;

const PULLS: &str = "containers: [{name: puller, image: 'private:1'}]";
const NEVER_PULLS: &str = "containers: [{name: main, image: 'private:1', imagePullPolicy: Never}]";

/// A start may join its early pull or follow it at the same instant, as threads are scheduled.
fn pull_times(node: &TestNode, image: &str) -> Vec<f64> {
    let mut times = node.call_times(Pull, image);
    times.dedup();
    times
}

#[test]
fn an_image_whose_pull_was_not_seen_to_succeed_is_open_to_nobody() {
    for (fault, restarts) in [
        (Fault::AnswersLate(600), true),
        (Fault::AnswersLate(600), false),
        (Fault::FailsAfterEffect, false),
    ] {
        let mut node = TestNode::emulating(Release::V1_35);
        node.world().faults.persistent.push((Pull, fault));
        node.create_pod("first", PULLS);
        node.wait(2);
        node.world().faults.persistent.clear();
        assert!(node.world().runtime.images.contains("private:1"));
        node.delete_pod("first", 0);
        if restarts {
            node.restart_daemon();
        }
        node.create_pod("second", NEVER_PULLS);
        node.wait(60);
        let reason = Some("ErrImageNeverPull");
        assert_eq!(waiting_reason(&node.pod("second")), reason, "{fault:?}");

        node.create_pod("third", PULLS);
        node.wait(20);
        assert_eq!(node.phase("second"), "Running", "the pull was anonymous");
    }
}

#[test]
fn an_image_that_is_imported_after_a_failed_or_cancelled_pull_is_preloaded() {
    for fault in [Fault::Fails, Fault::Hangs] {
        let node = TestNode::emulating(Release::V1_35);
        node.world().faults.persistent.push((Pull, fault));
        node.create_pod("first", PULLS);
        node.wait(2);
        node.delete_pod("first", 0);
        node.wait(15);
        node.world().runtime.images.insert("private:1".to_owned());
        node.create_pod("second", NEVER_PULLS);
        node.wait(2);
        assert_eq!(node.phase("second"), "Running", "{fault:?}");
    }
}

#[test]
fn a_pod_that_may_not_use_a_present_image_backs_off_like_any_other() {
    let node = TestNode::emulating(Release::V1_35);
    node.world()
        .faults
        .persistent
        .push((Pull, Fault::FailsAfterEffect));
    node.create_pod("first", PULLS);
    node.wait(1);
    node.delete_pod("first", 0);
    node.world().faults.persistent = vec![(Pull, Fault::Fails)];
    node.create_pod("second", PULLS);
    node.wait(100);
    let times = pull_times(&node, "private:1");
    assert_eq!(times, [0.0, 1.0, 11.0, 31.0, 71.0]);
}

#[test]
fn from_1_37_a_missing_pull_secret_is_reported_only_if_the_pull_fails() {
    for (release, image, is_reported) in [
        (Release::V1_36, "public:1", true),
        (Release::V1_37, "public:1", false),
        (Release::V1_37, "absent:1", true),
    ] {
        let node = TestNode::emulating(release);
        let spec = format!(
            "{{imagePullSecrets: [{{name: gone}}], containers: [{{name: main, image: '{image}'}}]}}"
        );
        node.create_pod("web", &spec);
        node.wait(5);
        assert_eq!(pull_times(&node, image).len(), 1);
        let has_event = node.has_event("FailedToRetrieveImagePullSecret");
        assert_eq!(has_event, is_reported, "{release} {image}");
    }
}

#[test]
fn an_image_volume_reaches_the_runtime_with_its_sub_path_unless_that_leads_out() {
    let node = TestNode::new();
    for (pod, container, directory) in [("web", "main", "etc"), ("escaping", "other", "..")] {
        let spec = format!(
            "{{volumes: [{{name: data, image: {{reference: 'data:1', pullPolicy: Always}}}}],
              containers: [{{name: {container}, env: [{{name: DIR, value: '{directory}'}}],
                volumeMounts: [{{name: data, mountPath: /a}}, {{name: data, mountPath: /b, subPathExpr: $(DIR)/x}}]}}]}}"
        );
        node.create_pod(pod, &spec);
        node.wait(0.5);
    }
    assert_eq!(pull_times(&node, "data:1"), [0.0, 0.5]);
    let mounts = node.running("main").config.mounts;
    for (mount, sub_path) in mounts.iter().zip(["", "etc/x"]) {
        assert_eq!(mount.image.as_ref().unwrap().image, "data:1");
        assert_eq!(mount.image_sub_path, sub_path);
        assert!(mount.readonly && mount.host_path.is_empty());
    }
    let state = node.container_status("escaping", "other").state.unwrap();
    let message = state.waiting.unwrap().message.unwrap();
    assert!(message.contains("must not contain"), "{message}");
}

#[test]
fn from_1_35_the_events_of_a_start_leave_out_the_containers_name() {
    for (release, expected) in [
        (
            Release::V1_34,
            ["Created container: main", "Started container main"],
        ),
        (Release::V1_35, ["Container created", "Container started"]),
    ] {
        let node = TestNode::emulating(release);
        node.create_pod("web", MINIMAL_SPEC);
        node.wait(5);
        let messages = ["Created", "Started"].map(|reason| node.event_messages(reason));
        assert_eq!(messages.concat(), expected);
    }
}
