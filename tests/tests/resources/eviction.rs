//! Pods that have to go for the node's sake or by their own limits. Each can take only a bounded amount.

use blackbox::*;

fn capped_node() -> Throwaway {
    let node = Throwaway::boot();
    hogs::join_capped(&node);
    node
}

#[test]
fn a_pod_that_eats_memory_is_evicted() {
    hogs::eat_memory(&capped_node());
}

#[test]
fn a_pod_that_fills_the_disk_is_evicted() {
    hogs::fill_the_disk(&capped_node());
}

#[test]
fn a_pod_that_keeps_forking_stops_at_its_limit() {
    hogs::keep_forking(&capped_node());
}

#[test]
fn a_pod_that_uses_up_inodes_is_evicted() {
    hogs::use_up_inodes(&capped_node());
}

#[test]
fn a_pod_that_breaks_its_own_storage_limit_is_evicted() {
    hogs::break_storage_limits(&Throwaway::ready("volumeStatsAggPeriod: 1s"));
}

#[test]
fn a_critical_pod_preempts_only_as_many_as_it_must() {
    hogs::hold_all_cores(&Throwaway::ready(""));
}

#[test]
fn a_soft_threshold_waits_then_evicts_gracefully_until_enough_is_reclaimed() {
    hogs::cross_a_soft_threshold(&capped_node());
}
