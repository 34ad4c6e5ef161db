//! Pods that have to go for the node's sake or by their own limits. Each can take only a bounded amount.

use blackbox::hogs::{self, assert_evicted, filling};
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
    let (test, node) = (Test::new(), Throwaway::boot());
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=100m disk /var/lib/kubelet");
    node.join(
        "{evictionSoft: {nodefs.available: 50Mi}, evictionSoftGracePeriod: {nodefs.available: 25s},
          evictionMinimumReclaim: {nodefs.available: 30Mi}, evictionMaxPodGracePeriod: 20, volumeStatsAggPeriod: 1s}",
    );
    // Without the largest, the node is back above the threshold, but not by the minimum reclaim.
    let [small, medium, large] =
        [2, 25, 35].map(|size| test.pod(&format!("of-{size}"), node.spec(filling("{}", size))));
    let pressed = node.until("its pressure to show", |node| node.is("DiskPressure"));
    let [first, second] = [large, medium].map(|pod| {
        assert_evicted(&pod, "Evicted", "low on resource: ephemeral-storage");
        let end = pod.seen("its end", |pod| pod.terminated("main").is_object()).terminated("main").clone();
        assert_eq!(end["exitCode"], 1, "it was killed without a grace period");
        end["finishedAt"].time()
    });
    let waited = first.duration_since(pressed.condition("DiskPressure")["lastTransitionTime"].time());
    assert!(waited.as_secs() >= 14 && first <= second, "after {waited:#}, at {first} and {second}");
    holds_for(seconds(12), "the smallest to stay", || small.get().is("Ready"));
}
