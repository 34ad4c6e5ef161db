//! Node-pressure eviction, pods' own limits, and preemption. Each test's pod can use only a bounded amount.

use blackbox::*;

fn small_node() -> Throwaway {
    let node = Throwaway::boot();
    eviction::join_with_small_limits(&node);
    node
}

#[test]
fn a_pod_that_exhausts_memory_is_evicted() {
    eviction::check_memory_eviction(&small_node());
}

#[test]
fn a_pod_that_fills_the_disk_is_evicted() {
    eviction::check_disk_eviction(&small_node());
}

#[test]
fn a_pod_that_keeps_forking_stops_at_its_limit() {
    eviction::check_pod_pids_limit(&small_node());
}

#[test]
fn a_pod_that_uses_up_inodes_is_evicted() {
    eviction::check_inode_eviction(&small_node());
}

#[test]
fn a_pod_that_breaks_its_own_storage_limit_is_evicted() {
    eviction::check_ephemeral_storage_limits(&Throwaway::ready("volumeStatsAggPeriod: 1s"));
}

#[test]
fn a_critical_pod_preempts_only_as_many_as_it_must() {
    eviction::check_critical_pod_preemption(&Throwaway::ready(""));
}

#[test]
fn a_soft_threshold_waits_then_evicts_gracefully_until_enough_is_reclaimed() {
    eviction::check_soft_threshold(&small_node());
}
