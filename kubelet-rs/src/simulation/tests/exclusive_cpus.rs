//! The CPU and memory managers in the pod loop, on a machine with two sockets.

use std::fs;
use std::time::Duration;

use super::MINIMAL_SPEC;
use crate::allocation::tests::{config, recorded};
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::spec::PodExt;

const ALL_CPUS: &str = "0-31";

fn node() -> TestNode {
    TestNode::with(config(""), |config, machine| {
        machine.system_devices_dir = config.root_dir.join("sys");
        recorded::write_sysfs("xeon-4108", &machine.system_devices_dir);
        machine.allocatable.insert("cpu".to_owned(), 31_000);
    })
}

/// Its container has its name, and two exclusive CPUs.
fn create_pinned(node: &TestNode, name: &str) {
    let amounts = "{cpu: '2', memory: 1Gi}";
    let resources = format!("resources: {{requests: {amounts}, limits: {amounts}}}");
    let init = format!("{{name: init-{name}, {resources}}}");
    node.exits_after(&format!("init-{name}"), 1, 0);
    let spec = format!("{{initContainers: [{init}], containers: [{{name: {name}, {resources}}}]}}");
    node.create_pod(name, &spec);
}

fn checkpoints(node: &TestNode) -> String {
    let read = |name| fs::read_to_string(node.root_dir().join(name)).unwrap();
    ["cpu_manager_state", "memory_manager_state"]
        .map(read)
        .concat()
}

#[test]
fn a_pod_larger_than_the_node_is_refused_by_its_manager() {
    let node = node();
    for (name, cpu, reason) in [
        ("pinned", "99", "UnexpectedAdmissionError"),
        ("shared", "99500m", "OutOfcpu"),
    ] {
        let amounts = format!("{{cpu: '{cpu}', memory: 1Gi}}");
        node.create_pod(name, &format!("containers: [{{name: main, resources: {{requests: {amounts}, limits: {amounts}}}}}]"));
        node.wait(10);
        assert_eq!(node.pod(name).pod_status().reason.as_deref(), Some(reason));
    }
}

#[test]
fn a_kill_at_any_step_of_a_pods_life_moves_no_cpu_and_leaks_none() {
    // Each call takes effect after 0.2 s and returns after 0.4 s, so a kill falls before, inside and after each.
    for fifths in 0..36 {
        let mut node = node();
        node.create_pod("shared", MINIMAL_SPEC);
        node.wait(1);
        node.world().faults.latency = Duration::from_millis(200);
        create_pinned(&node, "first");
        for step in 0..36 {
            node.wait(0.2);
            if step == fifths {
                node.restart_daemon();
                create_pinned(&node, "second");
            }
            if step == 24 {
                node.delete_pod("first", 5);
            }
            let world = node.world();
            let pinned = world.runtime.running().filter(|one| one.name != "main");
            let mut cpusets: Vec<_> = pinned.map(|one| one.cpuset.as_str()).collect();
            let count = cpusets.len();
            cpusets.dedup();
            assert_eq!(cpusets.len(), count, "killed at {fifths}");
        }
        node.wait(30);
        for container in &node.world().runtime.containers {
            let moved = container.pod_uid == "first" && container.cpuset != "1,17";
            assert!(!moved, "killed at {fifths}: {container:?}");
        }
        node.running("second");
        node.delete_pod("second", 5);
        node.wait(30);
        assert_eq!(node.running("main").cpuset, ALL_CPUS, "killed at {fifths}");
        let state = checkpoints(&node);
        assert!(
            !state.contains("first") && !state.contains("second"),
            "{state}"
        );
    }
}

#[test]
fn an_update_that_hangs_holds_up_only_its_own_container() {
    let node = node();
    node.create_pod("shared", "containers: [{name: one}, {name: two}]");
    node.wait(1);
    node.inject(Resize, Fault::Hangs);
    for name in ["first", "second"] {
        create_pinned(&node, name);
        node.wait(2);
    }
    let mut cpusets = ["one", "two"].map(|name| node.running(name).cpuset);
    cpusets.sort();
    assert_eq!(cpusets, ["0,3-16,19-31", ALL_CPUS]);
    assert!(checkpoints(&node).contains("second"));
}

#[test]
fn a_container_that_cannot_be_read_keeps_its_cpus_and_does_not_stop_the_start() {
    let mut node = node();
    create_pinned(&node, "damaged");
    node.wait(3);
    let id = node.running("damaged").id;
    node.world().runtime.container(&id).unwrap().is_unreadable = true;
    node.restart_daemon();
    create_pinned(&node, "new");
    node.wait(3);
    assert_eq!(node.running("damaged").cpuset, "1,17");
    assert_eq!(node.running("new").cpuset, "2,18");
}
