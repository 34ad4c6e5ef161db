//! Pods that have to go for the node's sake or by their own limits. Each can take only a bounded amount.

use blackbox::*;

const GUARANTEED: &str = "containers: [{image: server, resources: {limits: {cpu: 200m, memory: 48Mi}}}]";

fn filling(empty_dir: &str, mebibytes: u32) -> String {
    let fill = format!("dd if=/dev/zero of=/data/fill bs=1M count={mebibytes}");
    format!(
        "{{volumes: [{{name: data, emptyDir: {empty_dir}}}],
          containers: [{{idle: {fill}, volumeMounts: [{{name: data, mountPath: /data}}]}}]}}"
    )
}

#[track_caller]
fn assert_evicted(pod: &Pod, reason: &str, message: &str) -> Value {
    let ended = pod.until("it to end", |pod| ["Failed", "Succeeded"].contains(&pod.phase()));
    assert_eq!(ended["status"]["reason"], reason);
    assert!(ended["status"]["message"].text().contains(message), "{}", ended["status"]);
    ended
}

/// The hog goes, the node says why and takes no best-effort pod, and its neighbour is not disturbed.
fn assert_protects(node: &Node, hog: &str, resource: &str, condition: &str) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED));
    neighbour.until_ready();
    let evicted = assert_evicted(&test.pod("hog", node.spec(hog)), "Evicted", &format!("low on resource: {resource}"));
    assert_eq!(evicted.condition("DisruptionTarget")["reason"], "TerminationByKubelet");
    assert!(node.until("its pressure to show", |node| node.is(condition)).is("Ready"));

    let mut late = node.spec("");
    late["tolerations"] = json!([{"effect": "NoExecute", "operator": "Exists"}]);
    assert_evicted(&test.pod("late", late), "Evicted", condition);
    neighbour.http("/");
    assert!(neighbour.get().is("Ready") && neighbour.get().restarts("main") == 0);
}

#[test]
fn a_pod_that_eats_memory_is_evicted() {
    let node = Throwaway::boot();
    let kibibytes: u64 = node.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").parse().unwrap();
    // All pods together get 400 MiB.
    let reserved = kibibytes - (400 << 10);
    node.join(&format!("{{systemReserved: {{memory: {reserved}Ki}}, evictionHard: {{memory.available: 150Mi}}}}"));
    node.until_ready();
    let hog = "containers: [{sh: '(head -c 280m /dev/zero; sleep 600) | tail'}]";
    assert_protects(&node, hog, "memory", "MemoryPressure");
}

#[test]
fn a_pod_that_fills_the_disk_is_evicted() {
    let node = Throwaway::boot();
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=100m disk /var/lib/kubelet");
    node.join("{volumeStatsAggPeriod: 1s, evictionHard: {nodefs.available: 50Mi}}");
    node.until_ready();
    assert_protects(&node, &filling("{}", 70), "ephemeral-storage", "DiskPressure");
    assert_eq!(node.sh("find /var/lib/kubelet -name fill"), "");
}

#[test]
fn a_pod_that_breaks_its_own_storage_limit_is_evicted() {
    let node = Throwaway::ready("volumeStatsAggPeriod: 1s");
    let test = Test::new();
    let modest = test.pod("modest", node.spec(filling("{sizeLimit: 8Mi}", 2)));
    let volume = test.pod("volume", node.spec(filling("{sizeLimit: 1Mi}", 4)));
    let layer =
        "containers: [{idle: dd if=/dev/zero of=/fill bs=1M count=4, resources: {limits: {ephemeral-storage: 1Mi}}}]";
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
    let victim = test.pod("victim", node.spec(format!("containers: [{{resources: {{requests: {{cpu: {cores}}}}}}}]")));
    bystander.until_ready();
    victim.until_ready();
    let spec = "{priorityClassName: system-node-critical, containers: [{resources: {requests: {cpu: 100m}}}]}";
    test.pod("critical", node.spec(spec)).until_ready();
    assert_evicted(&victim, "Preempting", "Preempted in order to admit critical pod");
    assert!(bystander.get().is("Ready"));
}
