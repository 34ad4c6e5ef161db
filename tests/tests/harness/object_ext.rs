//! What is absent or misspelt does not read as zero, empty or false.

use std::time::Duration;

use blackbox::{ObjectExt, Value, json, metric_sum, pod_manifest, wait_for, within};

/// A pod that no kubelet has reported on.
fn pending() -> Value {
    pod_manifest("web", "initContainers: [{name: init}]")
}

fn running() -> Value {
    let mut pod = pending();
    pod["status"] = json!({
        "conditions": [{"type": "Ready", "status": "True"}],
        "initContainerStatuses": [{"name": "init", "restartCount": 2}],
        "containerStatuses": [{"name": "main", "restartCount": 0, "containerID": "containerd://abc"}],
    });
    pod
}

#[test]
fn status_fields_are_read() {
    let pod = running();
    assert_eq!(pod.restarts("main"), 0);
    assert_eq!(pod.restarts("init"), 2);
    assert_eq!(pod.container_id("main"), "abc");
    assert!(pod.was_created("main"));
    assert!(pod.is("Ready"));
}

#[test]
fn a_pod_with_no_status_is_neither_running_nor_ready() {
    let pod = pending();
    assert!(!pod.is_running("main"));
    assert!(!pod.was_created("main"));
    assert!(!pod.is("Ready"));
}

#[test]
#[should_panic(expected = "has no container \"mian\"")]
fn a_misspelt_container_panics() {
    running().restarts("mian");
}

#[test]
#[should_panic(expected = "has no container \"mian\"")]
fn a_misspelt_container_panics_in_a_wait_too() {
    within(Duration::ZERO, "a stop", || !pending().is_running("mian"));
}

#[test]
#[should_panic(expected = "no condition is called \"Raedy\"")]
fn a_misspelt_condition_panics() {
    running().is("Raedy");
}

#[test]
#[should_panic(expected = "the restart count of main is absent")]
fn no_status_is_not_zero_restarts() {
    pending().restarts("main");
}

#[test]
#[should_panic(expected = "the ID of init is absent")]
fn no_id_is_not_an_empty_id() {
    running().container_id("init");
}

#[test]
#[should_panic(expected = "UID is absent")]
fn a_missing_object_has_no_uid() {
    Value::Null.uid();
}

#[test]
#[should_panic(expected = "the object is absent")]
fn a_missing_object_has_no_false_condition() {
    Value::Null.is("Ready");
}

#[test]
#[should_panic(expected = "7 is not a string")]
fn a_number_is_not_empty_text() {
    json!(7).text();
}

#[test]
#[should_panic(expected = "{} is not a list")]
fn a_map_is_not_an_empty_list() {
    json!({}).items();
}

#[test]
fn a_wait_goes_on_until_the_status_is_there() {
    let mut versions = [Value::Null, pending(), running()].into_iter();
    let found = wait_for("no restart", || {
        versions.next().filter(|pod| pod.restarts("main") == 0)
    });
    assert_eq!(found, running());
}

#[test]
#[should_panic(expected = "is absent")]
fn a_missing_value_panics_again_after_a_wait() {
    within(Duration::ZERO, "nothing", || true);
    pending().restarts("main");
}

const METRICS: &str = "calls{code=\"200\"} 2\ncalls{code=\"500\"} 3\ncalls_failed 0\n";

#[test]
fn a_metric_is_the_sum_of_its_own_series() {
    assert_eq!(metric_sum(METRICS, "calls"), 5.0);
    assert_eq!(metric_sum(METRICS, "calls_failed"), 0.0);
}

#[test]
#[should_panic(expected = "the metric call is absent")]
fn a_missing_metric_is_not_zero() {
    metric_sum(METRICS, "call");
}
