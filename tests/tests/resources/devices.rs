//! Device plugins, played by the Go program in `tests/plugin`.

use blackbox::*;

#[test]
fn containers_get_the_healthy_devices_that_the_plugin_prefers() {
    device_plugin::check_allocation(&Throwaway::ready(""));
}

#[test]
fn a_pod_keeps_its_devices_through_a_new_plugin_and_a_switch_of_kubelet_both_ways() {
    device_plugin::check_kept_through_restarts(&Throwaway::ready(""));
}

#[test]
fn devices_are_chosen_before_the_sandbox_and_kept_when_they_turn_unhealthy() {
    device_plugin::check_chosen_before_the_sandbox(&Throwaway::ready(""));
}

#[test]
fn a_plugin_that_fails_is_refused_or_offers_nothing() {
    device_plugin::check_failing_plugin(&Throwaway::ready(""));
}

#[test]
fn a_pods_status_shows_the_health_of_its_devices() {
    let node = Throwaway::ready("{featureGates: {ResourceHealthStatus: true}}");
    device_plugin::check_health_in_pod_status(&node);
}

#[test]
fn the_first_plugin_serves_again_when_a_second_has_gone() {
    device_plugin::check_return_to_the_first_plugin(&Throwaway::ready(""));
}

#[test]
fn the_pod_resources_api_knows_no_pod_that_has_ended() {
    let test = Test::new();
    let node = Node::named("node1");
    let running = test.pod("running", node.spec("containers: [{}]"));
    let spec = "{restartPolicy: Never, containers: [{command: ['true']}]}";
    test.pod("ended", node.spec(spec)).until_phase("Succeeded");
    running.until_phase("Running");

    let namespace = &test.namespace;
    let arguments = format!("[get, {namespace}, running, absent, ended]");
    let asker = device_plugin::plugin_pod(&test, &node, "asker", &arguments, "Never");
    asker.until_phase("Succeeded");
    let not_found = |name| format!("pod {name} in namespace {namespace} not found");
    let answers = asker.logs("main");
    let answers: Vec<_> = answers.lines().collect();
    assert_eq!(answers[..2], ["running main", &not_found("absent")]);
    upstream_kubelet_fails_before("1.35", "1.34.3 answers for it", || {
        assert_eq!(answers[2..], [not_found("ended")]);
    });
}
