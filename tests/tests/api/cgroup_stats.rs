//! Reads a pod's usage directly from its cgroups, under the names of the kubelet's metrics.

use std::collections::BTreeMap;

use blackbox::{Node, ObjectExt, Value};

/// The cgroups of a pod with one container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cgroup {
    Pod,
    Sandbox,
    Container,
}

/// By cgroup, and by the metric's name without `container_` or `pod_`.
pub type CgroupStats = BTreeMap<(Cgroup, &'static str), f64>;

pub fn read(node: &Node, pod: &Value) -> CgroupStats {
    let pod_directory = format!("*pod{}.slice", pod.uid().replace('-', "_"));
    let id = pod.container_id("main");
    let searches = [
        (Cgroup::Pod, format!("-path '{pod_directory}'")),
        (
            Cgroup::Sandbox,
            format!("-path '{pod_directory}/*.scope' ! -name '*{id}*'"),
        ),
        (Cgroup::Container, format!("-name '*{id}*'")),
    ];
    let mut stats = CgroupStats::new();
    for (cgroup, search) in searches {
        for (name, value) in metrics(&files(node, &search)) {
            stats.insert((cgroup, name), value);
        }
    }
    stats
}

/// The numbers in a cgroup's files, as `FILE` or `FILE:KEY`. The kubelet's tree is in several hierarchies on cgroup v1.
fn files(node: &Node, search: &str) -> BTreeMap<String, f64> {
    let listing = node.sh(&format!(
        "for folder in $(find /sys/fs/cgroup -type d {search}); do
            cd $folder
            grep -sH . memory.{{stat,usage_in_bytes,max_usage_in_bytes,current,peak,swap.current}} cpuacct.usage cpu.stat || true
        done"
    ));
    let parse = |line: &str| {
        let (name, value) = line.rsplit_once([' ', ':']).expect("a name and a value");
        (name.to_owned(), value.parse().expect("a number"))
    };
    listing.lines().map(parse).collect()
}

fn metrics(files: &BTreeMap<String, f64>) -> [(&'static str, f64); 8] {
    let either = |v1: &str, v2: &str| match files.get(v1).or(files.get(v2)) {
        Some(value) => *value,
        None => panic!("neither {v1} nor {v2} is in {files:?}"),
    };
    let stat =
        |v1: &str, v2: &str| either(&format!("memory.stat:{v1}"), &format!("memory.stat:{v2}"));
    let cpu_seconds = match files.get("cpuacct.usage") {
        Some(nanoseconds) => nanoseconds / 1e9,
        None => files["cpu.stat:usage_usec"] / 1e6,
    };
    let usage = either("memory.usage_in_bytes", "memory.current");
    // A kernel without swap accounting has neither.
    let swap = files
        .get("memory.stat:total_swap")
        .or(files.get("memory.swap.current"));
    [
        ("cpu_usage_seconds_total", cpu_seconds),
        ("memory_cache", stat("total_cache", "file")),
        (
            "memory_mapped_file",
            stat("total_mapped_file", "file_mapped"),
        ),
        (
            "memory_max_usage_bytes",
            either("memory.max_usage_in_bytes", "memory.peak"),
        ),
        ("memory_rss", stat("total_rss", "anon")),
        ("memory_swap", swap.copied().unwrap_or(0.0)),
        ("memory_usage_bytes", usage),
        (
            "memory_working_set_bytes",
            usage - stat("total_inactive_file", "inactive_file"),
        ),
    ]
}
