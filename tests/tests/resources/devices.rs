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
