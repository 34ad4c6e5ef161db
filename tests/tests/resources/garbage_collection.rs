//! Clean-up of pods and garbage collection of images. `JOB_PODS` is the number of pods that the Job runs.

use blackbox::*;

#[test]
fn short_job_pods_pass_through_a_full_node_and_leave_nothing() {
    let count = env_number("JOB_PODS", 24);
    garbage_collection::check_job_pod_cleanup(&Throwaway::ready(""), count);
}

#[test]
fn image_gc_on_a_full_disk_removes_only_unused_images() {
    garbage_collection::check_images_on_a_full_disk(&Throwaway::ready(""));
}

#[test]
fn a_stray_process_in_a_pods_cgroup_is_killed() {
    let node = Throwaway::boot();
    cgroup_tree::join_with_cgroupfs(&node);
    garbage_collection::check_stray_process(&node);
}
