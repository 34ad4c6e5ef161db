//! Device plugins, played by the Go program in `tests/plugin`.

use blackbox::*;

#[test]
fn containers_get_the_healthy_devices_that_the_plugin_prefers() {
    widgets::check_allocation(&Throwaway::ready(""));
}

#[test]
fn a_pod_keeps_its_devices_through_a_new_plugin_and_a_switch_of_kubelet_both_ways() {
    widgets::check_kept_through_restarts(&Throwaway::ready(""));
}
