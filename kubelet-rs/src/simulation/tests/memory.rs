//! How MemoryQoS and `qosReserved` follow the pods.

use serde_json::json;

use crate::config::Config;
use crate::simulation::node::TestNode;

const MIB: i64 = 1 << 20;
const KUBEPODS: &str = "/kubepods";
const BURSTABLE: &str = "/kubepods/burstable";
const BEST_EFFORT: &str = "/kubepods/besteffort";
const WEB: &str = "/kubepods/burstable/podweb";

fn configure(node: &mut TestNode, fields: &str) {
    let given = Config::for_test_in("1.37", fields);
    node.reconfigure(|config, machine| {
        config.features = given.features;
        config.memory_throttling_factor = given.memory_throttling_factor;
        config.memory_reservation_policy = given.memory_reservation_policy;
        config.qos_reserved = given.qos_reserved;
        machine.cgroup_v2 = true;
    });
}

/// The Guaranteed pod `db` requests 400 MiB. The Burstable pod `web` requests 100 MiB, and has a pod-level limit of 300.
fn running(fields: &str) -> TestNode {
    let mut node = TestNode::new();
    configure(&mut node, fields);
    let amounts = json!({"cpu": "1", "memory": "400Mi"});
    let db = json!({"name": "db", "resources": {"requests": amounts, "limits": amounts}});
    node.create_pod("db", &json!({"containers": [db]}).to_string());
    node.create_pod(
        "web",
        "{resources: {limits: {memory: 300Mi}},
          containers: [{name: main, resources: {requests: {memory: 100Mi}, limits: {memory: 200Mi}}}]}",
    );
    node.wait(5);
    node
}

/// `memory.min`, `memory.low` and `memory.high` in MiB.
fn controls(node: &TestNode, cgroup: &str) -> [i64; 3] {
    let controls = node.world().memory_controls[cgroup];
    [controls.min, controls.low, controls.high].map(|bytes| bytes.unwrap() / MIB)
}

const MAX: i64 = i64::MAX / MIB;
const MEMORY_QOS: &str = "memoryReservationPolicy: TieredReservation\nmemoryThrottlingFactor: 0.5";

#[test]
fn memory_qos_follows_a_resize_and_a_deletion() {
    let node = running(MEMORY_QOS);
    let container = node.running("main").config.linux.unwrap();
    let unified = container.resources.unwrap().unified;
    assert_eq!(unified["memory.low"], (100 * MIB).to_string());
    assert_eq!(unified["memory.high"], (150 * MIB).to_string());
    assert_eq!(controls(&node, "/kubepods/poddb"), [400, 0, MAX]);
    assert_eq!(controls(&node, WEB), [0, 100, 200]);
    assert_eq!(controls(&node, BURSTABLE), [0, 100, MAX]);
    assert_eq!(controls(&node, KUBEPODS), [500, 100, MAX]);

    node.edit_pod("web", |pod| {
        pod["spec"]["containers"][0]["resources"]["requests"]["memory"] = "180Mi".into();
    });
    node.delete_pod("db", 1);
    node.wait(5);
    assert_eq!(controls(&node, WEB), [0, 180, 240]);
    assert_eq!(controls(&node, KUBEPODS), [180, 180, MAX]);
}

#[test]
fn memory_qos_is_kept_through_a_restart_and_cleared_when_turned_off() {
    let mut node = running(MEMORY_QOS);
    node.restart_daemon();
    node.wait(5);
    assert_eq!(controls(&node, WEB), [0, 100, 200]);
    configure(&mut node, "featureGates: {MemoryQoS: false}");
    node.wait(5);
    for cgroup in [KUBEPODS, "/kubepods/poddb", BURSTABLE, WEB] {
        assert_eq!(controls(&node, cgroup), [0, 0, MAX], "{cgroup}");
    }
}

#[test]
fn where_the_gate_is_off_by_default_other_softwares_values_stay() {
    let mut node = running(MEMORY_QOS);
    node.reconfigure(|config, _| config.features = Default::default());
    node.create_pod("new", "containers: [{name: new}]");
    node.wait(5);
    assert_eq!(controls(&node, WEB), [0, 100, 200]);
    let container = node.running("new").config.linux.unwrap();
    assert!(
        !container
            .resources
            .unwrap()
            .unified
            .contains_key("memory.high")
    );
}

const QOS_RESERVED: &str = "qosReserved: {memory: 50%}\nfeatureGates: {QOSReserved: true}";

/// In MiB, for Burstable and for BestEffort.
fn class_limits(node: &TestNode) -> [Option<i64>; 2] {
    [BURSTABLE, BEST_EFFORT].map(|cgroup| Some(node.world().cgroups[cgroup].last()? / MIB))
}

#[test]
fn qos_reserved_needs_its_gate() {
    let node = running("qosReserved: {memory: 50%}");
    assert_eq!(class_limits(&node), [None, None]);
}

#[test]
fn a_class_that_uses_more_than_its_new_limit_is_held_at_its_usage_until_that_falls() {
    let node = running(QOS_RESERVED);
    assert_eq!(class_limits(&node), [Some(4096 - 200), Some(4096 - 250)]);
    let usage = (BEST_EFFORT.to_owned(), 3800 * MIB);
    node.world().memory_usage.extend([usage]);
    node.create_pod(
        "big",
        "containers: [{name: big, resources: {requests: {memory: 1000Mi}}}]",
    );
    node.wait(5);
    assert_eq!(class_limits(&node), [Some(4096 - 200), Some(3800)]);
    node.world().memory_usage.clear();
    node.wait(10);
    assert_eq!(class_limits(&node), [Some(4096 - 200), Some(4096 - 750)]);
}

#[test]
fn a_kubelet_that_starts_with_no_pods_clears_the_old_totals() {
    let mut node = TestNode::new();
    configure(&mut node, MEMORY_QOS);
    node.wait(1);
    node.kill_daemon();
    node.world()
        .memory_controls
        .entry(BURSTABLE.to_owned())
        .or_default()
        .low = Some(100 * MIB);
    node.start_daemon();
    node.wait(1);
    assert_eq!(controls(&node, BURSTABLE), [0, 0, MAX]);
}
