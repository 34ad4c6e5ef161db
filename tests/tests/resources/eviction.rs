//! Pods that have to go for the node's sake or by their own limits. Each can take only a bounded amount.

use blackbox::hogs::{self, LINGER, assert_evicted, filling};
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
fn a_pod_that_breaks_its_own_storage_limit_is_evicted() {
    let node = Throwaway::ready("volumeStatsAggPeriod: 1s");
    let test = Test::new();
    let modest = test.pod("modest", node.spec(filling("{sizeLimit: 8Mi}", 2)));
    let volume = test.pod("volume", node.spec(filling("{sizeLimit: 1Mi}", 4)));
    let script = format!("dd if=/dev/zero of=/fill bs=1M count=4; {LINGER}");
    let layer = json!({"containers": [{"sh": script, "resources": {"limits": {"ephemeral-storage": "1Mi"}}}]});
    let layer = test.pod("layer", node.spec(layer));
    assert_evicted(&volume, "Evicted", "Usage of EmptyDir volume \"data\" exceeds the limit \"1Mi\"");
    assert_evicted(&layer, "Evicted", "exceeds the total limit of containers 1Mi");
    assert!(modest.get().is("Ready"));
}

#[test]
fn a_critical_pod_preempts_only_as_many_as_it_must() {
    let node = Throwaway::ready("");
    let test = Test::new();
    let cores = node.get()["status"]["allocatable"]["cpu"].clone();
    let bystander = test.pod("bystander", node.spec(""));
    let victim = json!({"containers": [{"sh": LINGER, "resources": {"requests": {"cpu": cores}}}]});
    let victim = test.pod("victim", node.spec(victim));
    bystander.until_ready();
    victim.until_ready();
    let spec = "{priorityClassName: system-node-critical, containers: [{resources: {requests: {cpu: 100m}}}]}";
    test.pod("critical", node.spec(spec)).until_ready();
    assert_evicted(&victim, "Preempting", "Preempted in order to admit critical pod");
    assert!(bystander.get().is("Ready"));
}
