//! Pods that take what they can, on a node where that is little. Nodes of both kinds face them.

use crate::{Node, Pod, Test, Throwaway, Value, View, json};

const GUARANTEED: &str = "containers: [{image: server, resources: {limits: {cpu: 200m, memory: 48Mi}}}]";

/// Upstream may call an evicted pod that exits with zero Succeeded, so these fail when they are asked to stop.
pub const LINGER: &str = "trap 'exit 1' TERM; sleep 600 & wait";

pub fn filling(empty_dir: &str, mebibytes: u32) -> String {
    let fill = format!("dd if=/dev/zero of=/data/fill bs=1M count={mebibytes}");
    format!(
        "{{volumes: [{{name: data, emptyDir: {empty_dir}}}],
          containers: [{{sh: \"{fill}; {LINGER}\", volumeMounts: [{{name: data, mountPath: /data}}]}}]}}"
    )
}

#[track_caller]
pub fn assert_evicted(pod: &Pod, reason: &str, message: &str) -> Value {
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
    node.until("its pressure to end", |node| !node.is(condition));
}

/// Joins a node whose pods have 400 MiB of memory and 100 MiB of disk between them, and 64 processes each.
pub fn join_capped(node: &Throwaway) {
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=100m disk /var/lib/kubelet");
    let kibibytes: u64 = node.sh("awk '/MemTotal/ {print $2}' /proc/meminfo").parse().expect("a number");
    node.join(&format!(
        "{{systemReserved: {{memory: {}Ki}}, evictionHard: {{memory.available: 150Mi, nodefs.available: 50Mi}},
          podPidsLimit: 64, volumeStatsAggPeriod: 1s, evictionPressureTransitionPeriod: 20s}}",
        kibibytes - (400 << 10)
    ));
    node.until_ready();
}

pub fn eat_memory(node: &Node) {
    assert_protects(
        node,
        "containers: [{sh: 'dd if=/dev/zero bs=280M count=1 | sleep 600'}]",
        "memory",
        "MemoryPressure",
    );
}

pub fn fill_the_disk(node: &Node) {
    assert_protects(node, &filling("{}", 70), "ephemeral-storage", "DiskPressure");
    assert_eq!(node.sh("find /var/lib/kubelet -name fill"), "");
}

pub fn keep_forking(node: &Node) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED));
    neighbour.until_ready();
    let forker = "containers: [{sh: 'for _ in $(seq 500); do sleep 600 & done; echo unbounded; wait'}]";
    let forker = test.pod("forker", node.spec(format!("{{restartPolicy: Never, {forker}}}")));
    forker.until_phase("Failed");
    assert!(forker.logs("main").contains("can't fork"), "{}", forker.logs("main"));
    neighbour.http("/");
    assert!(node.get().is("Ready") && neighbour.get().restarts("main") == 0);
}
