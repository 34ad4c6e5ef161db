//! Checks of eviction, preemption and limits, with pods that exhaust a small node. They run on container nodes and on
//! virtual machines.

use crate::storage::with_volume;
use crate::{Daemon, Node, ObjectExt, Pod, Test, Throwaway, Value, holds_for, json, lab, seconds};

/// A container that exceeds its memory limit. It sleeps before and after, because containerd misses an OOM kill that
/// comes before it watches the cgroup, or just before the cgroup is removed.
pub const OOM_POD_SPEC: &str = "
    containers:
    - sh: sleep 3; dd if=/dev/zero of=/dev/null bs=200M; code=$?; sleep 3; exit $code
      resources: {limits: {memory: 32Mi}}";

const GUARANTEED_POD_SPEC: &str =
    "containers: [{image: server, resources: {limits: {cpu: 200m, memory: 48Mi}}}]";

/// Sleeps, and exits with 1 on SIGTERM. Upstream may report an evicted pod that exits with 0 as Succeeded.
pub const IDLE_THEN_FAIL_SCRIPT: &str = "trap 'exit 1' TERM; sleep 600 & wait";

pub fn filling_empty_dir(empty_dir: &str, mebibytes: u32) -> String {
    let fill = format!("dd if=/dev/zero of=/data/fill bs=1M count={mebibytes}");
    format!(
        "{{volumes: [{{name: data, emptyDir: {empty_dir}}}],
          containers: [{{sh: \"{fill}; {IDLE_THEN_FAIL_SCRIPT}\", volumeMounts: [{{name: data, mountPath: /data}}]}}]}}"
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

/// Checks that the `hog` pod is evicted, that the node reports `condition` and rejects a BestEffort pod, and that a
/// Guaranteed pod is not disturbed.
fn assert_evicted_under_pressure(node: &Node, hog: &str, resource: &str, condition: &str) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED_POD_SPEC));
    neighbour.until_ready();
    let hog = test.pod("hog", node.spec(hog));
    // The condition lasts only for the transition period, so create the late pod before waiting for the eviction.
    let under_pressure = node.until("its pressure to show", |node| node.is(condition));
    let late = node.tolerant_spec("");
    assert_evicted(&test.pod("late", late), "Evicted", condition);
    assert!(under_pressure.is("Ready"));

    let evicted = assert_evicted(&hog, "Evicted", &format!("low on resource: {resource}"));
    assert_eq!(
        evicted.condition("DisruptionTarget")["reason"],
        "TerminationByKubelet"
    );
    let annotations = &hog.until_event("Evicted", "low on resource")["metadata"]["annotations"];
    assert_eq!(annotations["starved_resource"], resource);
    if resource == "memory" {
        assert_eq!(annotations["offending_containers"], "main");
        let usage = format!(
            "main was using {},",
            annotations["offending_containers_usage"].text()
        );
        assert!(
            evicted["status"]["message"].text().contains(&usage),
            "{annotations}"
        );
    }
    let message = evicted["status"]["message"].text();
    assert!(
        resource != "memory" || message.contains("Container main was using"),
        "{message}"
    );
    neighbour.http("/");
    assert!(neighbour.get().is("Ready") && neighbour.get().restarts("main") == 0);
    node.until_pressure_ends(condition);
}

/// Joins a node whose pods have 400 MiB of memory, 100 MiB of disk and 3000 files between them, and 256 processes each.
pub fn join_with_small_limits(node: &Throwaway) {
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

pub fn check_memory_eviction(node: &Node) {
    assert_evicted_under_pressure(
        node,
        "containers: [{sh: 'dd if=/dev/zero bs=280M count=1 | sleep 600'}]",
        "memory",
        "MemoryPressure",
    );
}

pub fn check_disk_eviction(node: &Node) {
    assert_evicted_under_pressure(
        node,
        &filling_empty_dir("{}", 70),
        "ephemeral-storage",
        "DiskPressure",
    );
    assert_eq!(node.sh("find /var/lib/kubelet -name fill"), "");
}

/// The kubelet waits for the soft threshold's grace period, and then evicts gracefully until the minimum reclaim is
/// met.
pub fn check_soft_threshold(node: &Node) {
    let test = Test::new();
    node.reconfigure_kubelet(
        "{evictionSoft: {nodefs.available: 50Mi}, evictionSoftGracePeriod: {nodefs.available: 25s},
          evictionHard: {nodefs.available: 0%}, evictionMinimumReclaim: {nodefs.available: 30Mi}, evictionMaxPodGracePeriod: 20}",
    );
    // Evicting the largest pod brings the node back above the threshold, but not by the minimum reclaim.
    let [small, medium, large] = [2, 25, 35].map(|size| {
        test.pod(
            &format!("of-{size}"),
            node.spec(filling_empty_dir("{}", size)),
        )
    });
    node.until("its pressure to show", |node| node.is("DiskPressure"));
    // The threshold cannot be crossed before this pod's start time. The condition's transition time is no good as a
    // bound, since it is late on a busy node.
    let admitted = large.until("a start time", |pod| pod["status"]["startTime"].is_string());
    let [first, second] = [large, medium].map(|pod| {
        let evicted = assert_evicted(&pod, "Evicted", "low on resource: ephemeral-storage");
        let end = pod
            .until_seen("its end", |pod| pod.terminated("main").is_object())
            .terminated("main")
            .clone();
        // Upstream may remove an evicted container before it has read its end.
        if lab::kubelet() == Daemon::Upstream && end["reason"] == "ContainerStatusUnknown" {
            return evicted.condition("DisruptionTarget")["lastTransitionTime"].time();
        }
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
    // Until then the node would reject the pods of the next check.
    node.until_pressure_ends("DiskPressure");
}

pub fn check_inode_eviction(node: &Node) {
    let hog = json!({"containers": [{"sh": format!("cd /v; touch $(seq 2000); {IDLE_THEN_FAIL_SCRIPT}")}]});
    assert_evicted_under_pressure(
        node,
        &with_volume("emptyDir: {}", hog).to_string(),
        "inodes",
        "DiskPressure",
    );
}

/// Only for a virtual machine, since the limit that it lowers is the kernel's.
pub fn check_pid_eviction(node: &Node) {
    assert!(node.sh("systemd-detect-virt").contains("qemu"));
    let before = node.sh("sysctl -n kernel.threads-max");
    // systemd gives a container 15% of this, which must be enough for the hog.
    node.sh(
        "sysctl kernel.threads-max=$(($(awk -F'[/ ]' '{print $5}' /proc/loadavg) + 2000 + 130))",
    );
    let hog = json!({"containers": [{"sh": format!("for _ in $(seq 220); do sleep 600 & done; {IDLE_THEN_FAIL_SCRIPT}")}]});
    assert_evicted_under_pressure(node, &hog.to_string(), "pids", "PIDPressure");
    node.sh(&format!("sysctl kernel.threads-max={before}"));
}

pub fn check_pod_pids_limit(node: &Node) {
    let test = Test::new();
    let neighbour = test.pod("neighbour", node.spec(GUARANTEED_POD_SPEC));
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

pub fn check_ephemeral_storage_limits(node: &Node) {
    let test = Test::new();
    let modest = test.pod(
        "modest",
        node.spec(filling_empty_dir("{sizeLimit: 8Mi}", 2)),
    );
    let limit = json!({"limits": {"ephemeral-storage": "5Mi"}});
    let talker =
        json!({"name": "init", "sh": "head -c 7m /dev/zero | tr '\\0' x", "resources": limit});
    let talked = test.pod(
        "talked",
        node.spec(json!({"initContainers": [talker], "containers": [{"resources": limit}]})),
    );
    talked.until_ready();
    let volume = test.pod(
        "volume",
        node.spec(filling_empty_dir("{sizeLimit: 1Mi}", 4)),
    );
    let limited = |name, file| {
        let script = format!("dd if=/dev/zero of={file} bs=1M count=4; {IDLE_THEN_FAIL_SCRIPT}");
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

pub fn check_critical_pod_preemption(node: &Node) {
    let test = Test::new();
    let cores = node.get()["status"]["allocatable"]["cpu"].clone();
    let bystander = test.pod("bystander", node.spec(""));
    let victim = json!({"containers": [{"sh": IDLE_THEN_FAIL_SCRIPT, "resources": {"requests": {"cpu": cores}}}]});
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
