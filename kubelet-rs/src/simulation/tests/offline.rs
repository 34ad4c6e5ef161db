//! `--offline-autonomy`: a node that starts while it is cut off.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use super::MINIMAL_SPEC;
use crate::config::Config;
use crate::simulation::faults::{Fault, Operation::*};
use crate::simulation::node::TestNode;
use crate::sources::offline;

const WITH_INPUTS: &str = "containers: [{name: main, imagePullPolicy: Always, env: [
    {name: WORD, valueFrom: {configMapKeyRef: {name: words, key: word}}},
    {name: NONE, valueFrom: {secretKeyRef: {name: absent, key: k, optional: true}}}]}]";

fn put_word(node: &TestNode, word: &str) {
    let words =
        json!({"metadata": {"name": "words", "namespace": "default"}, "data": {"word": word}});
    node.world().api.put("configmaps", words);
}

/// The pods `web` and `plain` run.
fn node() -> TestNode {
    let node = TestNode::with(Config::for_test(&["--offline-autonomy"]), |_, _| {});
    put_word(&node, "first");
    for (name, namespace) in [("db", "default"), ("unrelated", "elsewhere")] {
        let spec = json!({"clusterIP": "10.96.0.7", "ports": [{"port": 80}]});
        let service = json!({"metadata": {"name": name, "namespace": namespace}, "spec": spec});
        node.world().api.put("services", service);
    }
    node.create_pod("web", WITH_INPUTS);
    node.create_pod("plain", "containers: [{name: plain}]");
    node.wait(5);
    node
}

fn cut_the_power(node: &mut TestNode) {
    node.kill_daemon();
    let runtime = &mut node.world().runtime;
    for sandbox in runtime.sandboxes.clone() {
        runtime.stop_sandbox(&sandbox.id).ok();
    }
}

/// The files of the store that have this text.
fn files_with(node: &TestNode, text: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(offline::directory(node.root_dir()));
    let paths = files.into_iter().flatten().map(|file| file.unwrap().path());
    paths
        .filter(|path| fs::read_to_string(path).unwrap().contains(text))
        .collect()
}

fn variable(node: &TestNode, name: &str) -> String {
    let variables = node.running("main").config.envs;
    let found = variables.into_iter().find(|one| one.key == name);
    String::from_utf8(found.unwrap().value.to_vec()).unwrap()
}

#[test]
fn pods_come_back_with_their_inputs_and_follow_the_api_server_once_it_is_back() {
    let mut node = node();
    put_word(&node, "second");
    node.wait(5);
    node.set_api_reachable(false);
    node.world().faults.persistent.push((Pull, Fault::Fails));
    for _ in 0..2 {
        cut_the_power(&mut node);
        node.start_daemon();
        node.wait(9);
        assert_eq!(node.world().runtime.running().count(), 0);
        node.wait(30);
        assert_eq!(variable(&node, "WORD"), "second");
        assert_eq!(variable(&node, "DB_SERVICE_HOST"), "10.96.0.7");
        node.running("plain");
    }
    node.delete_pod("plain", 0);
    let id = node.running("main").id;
    node.set_api_reachable(true);
    node.wait(60);
    assert_eq!(node.remains_of("plain"), [""; 0]);
    assert_eq!(node.running("main").id, id);
    assert_eq!(node.container_status("web", "main").restart_count, 2);
}

#[test]
fn the_disk_is_not_asked_if_the_api_server_answers() {
    let mut node = node();
    cut_the_power(&mut node);
    node.delete_pod("plain", 0);
    node.start_daemon();
    node.wait(60);
    assert_eq!(node.call_times(Start, "plain").len(), 1);
}

#[test]
fn a_damaged_pod_is_left_out_and_a_pod_that_the_disk_lacks_is_not_removed() {
    let mut node = node();
    node.set_api_reachable(false);
    node.kill_daemon();
    let [file] = &files_with(&node, r#"{"pod":{"uid":"plain"}}"#)[..] else {
        panic!("one file")
    };
    fs::write(
        file,
        fs::read_to_string(file).unwrap().replace("app:0", "app:1"),
    )
    .unwrap();
    node.exit("main", 1);
    node.start_daemon();
    node.wait(300);
    assert_eq!(node.call_times(Start, "main").len(), 2);
    assert_eq!(node.running("plain").image_name(), "app:0");
    assert!(node.call_times(Stop, "plain").is_empty());
}

#[test]
fn the_store_holds_only_what_present_pods_need_and_goes_with_the_setting() {
    let mut node = node();
    assert_eq!(files_with(&node, "first").len(), 1);
    assert!(files_with(&node, "unrelated").is_empty());
    node.delete_pod("web", 30);
    node.wait(5);
    assert!(files_with(&node, "words").is_empty());
    assert_eq!(files_with(&node, "").len(), 2, "a pod and its Services");

    node.reconfigure(|config, _| config.offline_autonomy = false);
    node.create_pod("later", MINIMAL_SPEC);
    node.wait(5);
    assert!(!offline::directory(node.root_dir()).exists());
}
