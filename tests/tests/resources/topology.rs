//! The CPU, memory and topology managers, on the host's own CPUs.

use blackbox::*;

/// Leaves only CPU 1 to be given out, however many the host has.
pub fn settings() -> String {
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").expect("the CPUs");
    let last = online.trim().strip_prefix("0-").expect("two CPUs or more");
    topology::settings(&match last {
        "1" => "0".to_owned(),
        _ => format!("0,2-{last}"),
    })
}

#[test]
fn an_exclusive_cpu_leaves_the_shared_pool_survives_a_switch_both_ways_and_is_freed() {
    topology::check_exclusive_cpu(&Throwaway::ready(&settings()));
}

#[test]
fn damaged_checkpoints_and_changes_of_policy_need_no_file_deleted_and_move_no_cpu() {
    topology::check_damage_and_changes_of_policy(&Throwaway::ready(&settings()), &settings());
}

#[test]
fn a_pod_whose_devices_are_on_no_common_node_is_rejected_with_what_was_free() {
    let node = Throwaway::ready("{topologyManagerPolicy: single-numa-node}");
    topology::check_device_hints(&node);
}
