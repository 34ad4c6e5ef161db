//! What goes from a node once it is not needed. `JOB_PODS` is how many pods pass through it.

use blackbox::*;

#[test]
fn short_job_pods_pass_through_a_full_node_and_leave_nothing() {
    let count = knob("JOB_PODS", 24);
    clean_up::check_turnover(&Throwaway::ready(""), count);
}

#[test]
fn a_full_disk_loses_its_unused_images_only() {
    clean_up::check_images_on_a_full_disk(&Throwaway::ready(""));
}

#[test]
fn a_stray_process_in_a_pods_cgroup_is_killed() {
    let node = Throwaway::boot();
    cgroup_tree::join_with_cgroupfs(&node);
    clean_up::check_stray_process(&node);
}
