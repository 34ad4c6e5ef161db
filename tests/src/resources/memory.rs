//! How memory is shared out between the QoS classes.

use super::resize::resize;
use crate::{
    Node, ObjectExt, Pod, Test, Value, api, eventually, json, lab, upstream_kubelet_fails, yaml,
};

const KUBEPODS: &str = "kubelet.slice/kubelet-kubepods.slice";
const BURSTABLE: &str = "kubelet.slice/kubelet-kubepods.slice/*-burstable.slice";
const BEST_EFFORT: &str = "kubelet.slice/kubelet-kubepods.slice/*-besteffort.slice";

fn guaranteed_pod(test: &Test, node: &Node) -> Pod {
    let spec = "containers: [{resources: {limits: {cpu: 500m, memory: 60Mi}}}]";
    test.pod("guaranteed", node.spec(spec))
}

fn burstable_pod(test: &Test, node: &Node) -> Pod {
    let spec = "containers: [{resources: {requests: {memory: 20Mi}, limits: {memory: 40Mi}}}]";
    test.pod("burstable", node.spec(spec))
}

/// `qosReserved` keeps half of each class's requests from the classes below it.
pub fn check_qos_reserved(node: &Node) {
    node.reconfigure_kubelet("{featureGates: {QOSReserved: true}, qosReserved: {memory: 50%}}");
    let limit = |cgroup| -> u64 {
        let script = format!(
            "cd /sys/fs/cgroup; cat memory/{cgroup}/memory.limit_in_bytes 2>/dev/null || cat {cgroup}/memory.max"
        );
        node.sh(&script).parse().unwrap_or(u64::MAX)
    };
    let until_kept_back = |mebibytes: [u64; 2]| {
        eventually(&format!("{mebibytes:?} MiB to be kept back"), || {
            let all = limit(KUBEPODS);
            [BURSTABLE, BEST_EFFORT].map(|class| all.saturating_sub(limit(class)) >> 20)
                == mebibytes
        });
    };
    let test = Test::new();
    let guaranteed = guaranteed_pod(&test, node);
    burstable_pod(&test, node).until_ready();
    until_kept_back([30, 40]);
    guaranteed.delete();
    until_kept_back([0, 10]);
}

/// Waits until `memory.min`, `memory.low` and `memory.high` are as `expected` says, in MiB.
#[track_caller]
fn until_controls(node: &Node, cgroup: &str, expected: &str) {
    let script = format!(
        "cd /sys/fs/cgroup/{cgroup}
         awk '{{print $1 == \"max\" ? $1 : $1 / 2^20}}' memory.min memory.low memory.high | xargs"
    );
    eventually(&format!("{expected} in {cgroup}"), || {
        let actual = node.sh(&script);
        println!("{cgroup} has {actual}");
        actual == expected
    });
}

/// The cgroups of a ready pod and of its container.
fn cgroups_of(pod: &Pod, parent: &str) -> (String, String) {
    let pod = pod.until_ready();
    let own = format!("{parent}/*pod{}.slice", pod.uid().replace('-', "_"));
    let status = pod.container("main");
    let id = status["containerID"]
        .text()
        .trim_start_matches("containerd://");
    let container = format!("{own}/*{id}.scope");
    (own, container)
}

/// Needs cgroup v2. The values reach every level, outlast a reload of systemd, follow a resize, and are cleared.
pub fn check_tiered_memory_qos(node: &Node) {
    node.reconfigure_kubelet(
        "{featureGates: {MemoryQoS: true}, memoryThrottlingFactor: 0.5, memoryReservationPolicy: TieredReservation}",
    );
    let test = Test::new();
    let guaranteed = guaranteed_pod(&test, node);
    let burstable = burstable_pod(&test, node);
    let (guaranteed_pod, guaranteed_container) = cgroups_of(&guaranteed, KUBEPODS);
    let (pod, container) = cgroups_of(&burstable, BURSTABLE);
    until_controls(node, &guaranteed_container, "60 0 max");
    until_controls(node, &guaranteed_pod, "60 0 max");
    let check_tiers = || {
        until_controls(node, BURSTABLE, "0 20 max");
        node.sh("systemctl daemon-reload");
        until_controls(node, BURSTABLE, "0 20 max");
        until_controls(node, &pod, "0 20 max");
        until_controls(node, &container, "0 20 30");
        resize(
            &test,
            "burstable",
            "{requests: {memory: 30Mi}, limits: {memory: 70Mi}}",
        );
        until_controls(node, &container, "0 30 50");
    };
    if ["1.34", "1.35"].contains(&lab::env_value("MINOR_VERSION")) {
        upstream_kubelet_fails("it has no memoryReservationPolicy yet", check_tiers);
    } else {
        check_tiers();
    }
    upstream_kubelet_fails(
        "it leaves the values of a pod's cgroup as they were",
        || {
            until_controls(node, &pod, "0 30 max");
            node.reconfigure_kubelet("{featureGates: {MemoryQoS: false}}");
            for cgroup in [KUBEPODS, BURSTABLE, &guaranteed_pod, &pod] {
                until_controls(node, cgroup, "0 0 max");
            }
            resize(&test, "burstable", "{limits: {memory: 80Mi}}");
            until_controls(node, &container, "0 0 max");
        },
    );
}

/// Needs a kernel of the node's own. The threshold is met only if huge pages do not count as available.
pub fn check_huge_pages_in_eviction(node: &Node) {
    node.sh("sync; echo 3 >/proc/sys/vm/drop_caches; echo 400 >/proc/sys/vm/nr_hugepages");
    let ordinary_kibibytes: u64 = node
        .sh("awk '/^MemTotal/ {all = $2} /^Hugetlb/ {print all - $2}' /proc/meminfo")
        .parse()
        .expect("a number");
    let check = || {
        node.reconfigure_kubelet(&format!(
            "{{featureGates: {{HugepageAwareEviction: true}}, enforceNodeAllocatable: [none],
              evictionHard: {{memory.available: {}Ki}}}}",
            ordinary_kibibytes - 1024
        ));
        node.until("memory pressure", |node| node.is("MemoryPressure"));
        let path = format!("/api/v1/nodes/{}/proxy/stats/summary", node.name);
        let memory = &yaml(&api::get_raw(&path))["node"]["memory"];
        let bytes = |field: &str| memory[field].as_u64().expect("a number");
        assert_eq!(
            bytes("availableBytes") + bytes("workingSetBytes"),
            ordinary_kibibytes << 10
        );
    };
    if lab::env_value("MINOR_VERSION") < "1.37" {
        upstream_kubelet_fails("it has no such gate yet", check);
    } else {
        check();
    }
}

/// Needs cgroup v2. The container's page cache does not fit its limit, so it waits for reclaim.
pub fn check_pressure_stall_information(node: &Node) {
    let test = Test::new();
    let fill = "while :; do dd if=/dev/zero of=/file bs=1M count=64; cat /file >/dev/null; done";
    let container = json!({"sh": fill, "resources": {"limits": {"memory": "32Mi", "cpu": "200m"}}});
    let pod = test.pod("stalled", node.spec(json!({"containers": [container]})));
    let uid = pod.until_ready().uid().to_owned();
    eventually("its stalls to be counted", || {
        let path = format!("/api/v1/nodes/{}/proxy/stats/summary", node.name);
        let summary: Value =
            serde_json::from_str(&test.kubectl(&["get", "--raw", &path]).ok()).expect("JSON");
        let mut pods = summary["pods"].items().iter();
        pods.find(|stats| stats["podRef"]["uid"] == *uid)
            .is_some_and(|stats| {
                ["cpu", "memory"]
                    .iter()
                    .all(|resource| stats[resource]["psi"]["full"]["total"].as_u64() > Some(0))
            })
    });
}
