//! Pods that take what they can, on a node where that is little. Nodes of both kinds face them.

use crate::storage::mounting;
use crate::{Node, Pod, Test, Throwaway, Value, View, holds_for, json, seconds};

/// Goes over its memory limit. containerd misses a kill that comes before it watches the container's cgroup, or so late
/// that the cgroup has gone when it looks, so the shell waits on both sides.
pub const OVER_ITS_LIMIT: &str = "
    containers:
    - sh: sleep 3; dd if=/dev/zero of=/dev/null bs=200M; code=$?; sleep 3; exit $code
      resources: {limits: {memory: 32Mi}}";

const GUARANTEED: &str =
    "containers: [{image: server, resources: {limits: {cpu: 200m, memory: 48Mi}}}]";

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
    let ended = pod.until("it to end", |pod| {
        ["Failed", "Succeeded"].contains(&pod.phase())
    });
    assert_eq!(ended["status"]["reason"], reason);
    assert!(
        ended["status"]["message"].text().contains(message),
        "{}",
        ended["status"]
    );
    ended
}

/// The hog goes, the node says why and takes no best-effort pod, and its neighbour is not disturbed.
fn assert_protects(node: &Node, hog: &str, resource: &str, condition: &str) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED));
    neighbour.until_ready();
    let hog = test.pod("hog", node.spec(hog));
    // The pressure lasts for the transition period only, so the late pod does not wait for the hog's end.
    let pressed = node.until("its pressure to show", |node| node.is(condition));
    let mut late = node.spec("");
    late["tolerations"] = json!([{"effect": "NoExecute", "operator": "Exists"}]);
    assert_evicted(&test.pod("late", late), "Evicted", condition);
    assert!(pressed.is("Ready"));

    let evicted = assert_evicted(&hog, "Evicted", &format!("low on resource: {resource}"));
    assert_eq!(
        evicted.condition("DisruptionTarget")["reason"],
        "TerminationByKubelet"
    );
    let message = evicted["status"]["message"].text();
    assert!(
        resource != "memory" || message.contains("Container main was using"),
        "{message}"
    );
    neighbour.http("/");
    assert!(neighbour.get().is("Ready") && neighbour.get().restarts("main") == 0);
    node.until("its pressure to end", |node| !node.is(condition));
}

/// Joins a node whose pods have 400 MiB of memory, 100 MiB of disk and 3000 files between them, and 256 processes each.
pub fn join_capped(node: &Throwaway) {
    node.sh("mkdir -p /var/lib/kubelet && mount -t tmpfs -o size=100m,nr_inodes=3000 disk /var/lib/kubelet");
    let kibibytes: u64 = node
        .sh("awk '/MemTotal/ {print $2}' /proc/meminfo")
        .parse()
        .expect("a number");
    node.join(&format!(
        "{{systemReserved: {{memory: {}Ki}},
          evictionHard: {{memory.available: 150Mi, nodefs.available: 50Mi, nodefs.inodesFree: '1500', pid.available: '2000'}},
          podPidsLimit: 256, volumeStatsAggPeriod: 1s, evictionPressureTransitionPeriod: 20s}}",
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
    assert_protects(
        node,
        &filling("{}", 70),
        "ephemeral-storage",
        "DiskPressure",
    );
    assert_eq!(node.sh("find /var/lib/kubelet -name fill"), "");
}

/// It waits for the grace period, and then evicts gracefully until enough is reclaimed.
pub fn cross_a_soft_threshold(node: &Node) {
    let test = Test::new();
    node.reconfigure_kubelet(
        "{evictionSoft: {nodefs.available: 50Mi}, evictionSoftGracePeriod: {nodefs.available: 25s},
          evictionHard: {nodefs.available: 0%}, evictionMinimumReclaim: {nodefs.available: 30Mi}, evictionMaxPodGracePeriod: 20}",
    );
    // Without the largest, the node is back above the threshold, but not by the minimum reclaim.
    let [small, medium, large] =
        [2, 25, 35].map(|size| test.pod(&format!("of-{size}"), node.spec(filling("{}", size))));
    node.until("its pressure to show", |node| node.is("DiskPressure"));
    // The threshold cannot be crossed before this. The condition's own time comes later on a busy node.
    let admitted = large.until("a start time", |pod| pod["status"]["startTime"].is_string());
    let [first, second] = [large, medium].map(|pod| {
        assert_evicted(&pod, "Evicted", "low on resource: ephemeral-storage");
        let end = pod
            .seen("its end", |pod| pod.terminated("main").is_object())
            .terminated("main")
            .clone();
        assert_eq!(end["exitCode"], 1, "it was killed without a grace period");
        end["finishedAt"].time()
    });
    let waited = first.duration_since(admitted["status"]["startTime"].time());
    assert!(
        waited.as_secs() >= 25 && first <= second,
        "after {waited:#}, at {first} and {second}"
    );
    holds_for(seconds(12), "the smallest to stay", || {
        small.get().is("Ready")
    });
}

pub fn use_up_inodes(node: &Node) {
    let hog = json!({"containers": [{"sh": format!("cd /v; touch $(seq 2000); {LINGER}")}]});
    assert_protects(
        node,
        &mounting("emptyDir: {}", hog).to_string(),
        "inodes",
        "DiskPressure",
    );
}

/// Only for a virtual machine, since the limit that it lowers is the kernel's.
pub fn use_up_process_ids(node: &Node) {
    assert!(node.sh("systemd-detect-virt").contains("qemu"));
    let before = node.sh("sysctl -n kernel.threads-max");
    // systemd gives a container 15% of this, which must be enough for the hog.
    node.sh(
        "sysctl kernel.threads-max=$(($(awk -F'[/ ]' '{print $5}' /proc/loadavg) + 2000 + 130))",
    );
    let hog = json!({"containers": [{"sh": format!("for _ in $(seq 220); do sleep 600 & done; {LINGER}")}]});
    assert_protects(node, &hog.to_string(), "pids", "PIDPressure");
    node.sh(&format!("sysctl kernel.threads-max={before}"));
}

pub fn keep_forking(node: &Node) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED));
    neighbour.until_ready();
    let forker =
        "containers: [{sh: 'for _ in $(seq 500); do sleep 600 & done; echo unbounded; wait'}]";
    let forker = test.pod(
        "forker",
        node.spec(format!("{{restartPolicy: Never, {forker}}}")),
    );
    forker.until_phase("Failed");
    assert!(
        forker.logs("main").contains("can't fork"),
        "{}",
        forker.logs("main")
    );
    neighbour.http("/");
    assert!(node.get().is("Ready") && neighbour.get().restarts("main") == 0);
}

pub fn break_storage_limits(node: &Node) {
    let test = Test::new();
    let modest = test.pod("modest", node.spec(filling("{sizeLimit: 8Mi}", 2)));
    let limit = json!({"limits": {"ephemeral-storage": "5Mi"}});
    let talker =
        json!({"name": "init", "sh": "head -c 7m /dev/zero | tr '\\0' x", "resources": limit});
    let talked = test.pod(
        "talked",
        node.spec(json!({"initContainers": [talker], "containers": [{"resources": limit}]})),
    );
    talked.until_ready();
    let volume = test.pod("volume", node.spec(filling("{sizeLimit: 1Mi}", 4)));
    let limited = |name, file| {
        let script = format!("dd if=/dev/zero of={file} bs=1M count=4; {LINGER}");
        let container =
            json!({"sh": script, "resources": {"limits": {"ephemeral-storage": "1Mi"}}});
        test.pod(name, node.spec(json!({"containers": [container]})))
    };
    let others = [limited("layer", "/fill"), limited("hosts", "/etc/hosts")];
    assert_evicted(
        &volume,
        "Evicted",
        "Usage of EmptyDir volume \"data\" exceeds the limit \"1Mi\"",
    );
    for pod in &others {
        assert_evicted(pod, "Evicted", "exceeds the total limit of containers 1Mi");
    }
    assert!(modest.get().is("Ready") && talked.get().is("Ready"));
}

pub fn hold_all_cores(node: &Node) {
    let test = Test::new();
    let cores = node.get()["status"]["allocatable"]["cpu"].clone();
    let bystander = test.pod("bystander", node.spec(""));
    let victim = json!({"containers": [{"sh": LINGER, "resources": {"requests": {"cpu": cores}}}]});
    let victim = test.pod("victim", node.spec(victim));
    bystander.until_ready();
    victim.until_ready();
    let spec = "{priorityClassName: system-node-critical, containers: [{resources: {requests: {cpu: 100m}}}]}";
    test.pod("critical", node.spec(spec)).until_ready();
    assert_evicted(
        &victim,
        "Preempting",
        "Preempted in order to admit critical pod",
    );
    assert!(bystander.get().is("Ready"));
}
