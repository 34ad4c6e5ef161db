//! CPU and memory changed in place.

use blackbox::*;

#[test]
fn memory_grows_and_shrinks_with_a_restart_only_by_policy() {
    resize::check_policies(&Node::named("node1"));
}

#[test]
fn a_resize_waits_for_capacity_even_through_a_kubelet_restart() {
    resize::check_deferred_resize(&Throwaway::ready(""));
}

#[test]
fn a_resized_pod_is_left_as_it_is_by_a_switch_of_kubelet_both_ways() {
    resize::check_kubelet_switch(&Throwaway::ready(""));
}
