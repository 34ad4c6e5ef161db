//! The cgroups that pods get.

use blackbox::*;

#[test]
fn both_kubelets_build_the_same_tree_through_systemd() {
    let node = Throwaway::ready("{podPidsLimit: 64, kubeReserved: {cpu: 100m, memory: 100Mi}}");
    cgroup_tree::compare_with_upstream(&node, 64);
}

#[test]
fn both_kubelets_build_the_same_tree_through_cgroupfs() {
    let node = Throwaway::boot();
    cgroup_tree::join_with_cgroupfs(&node);
    cgroup_tree::compare_with_upstream(&node, 64);
}

#[test]
fn enforced_reservations_limit_the_daemons_and_leave_the_rest_to_pods() {
    cgroup_tree::check_enforced_reservations(&Throwaway::ready(""));
}

#[test]
fn qos_reserved_limits_the_lower_classes_as_pods_come_and_go() {
    memory::check_qos_reserved(&Throwaway::ready(""));
}
