//! The real machines of `machines.yaml`, and what is chosen on them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use super::*;
use crate::allocation::recovery;
use crate::allocation::topology::parse_cpu_list;

#[derive(Deserialize)]
struct Recording {
    socket: Vec<i64>,
    core_id: Vec<i64>,
    nodes: Vec<RecordedNode>,
    l3: Vec<RecordedCache>,
}

#[derive(Deserialize)]
struct RecordedNode {
    cpus: String,
    memory_kib: Option<u64>,
    distance: Option<String>,
}

#[derive(Deserialize)]
struct RecordedCache {
    cpus: String,
    id: Option<i64>,
}

static RECORDINGS: LazyLock<BTreeMap<String, Recording>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("machines.yaml")).unwrap());

/// By name, as the kubelet reads them.
pub(super) static MACHINES: LazyLock<BTreeMap<&str, Topology>> = LazyLock::new(|| {
    let names = RECORDINGS.keys().map(String::as_str);
    names.map(|name| (name, read(name, None))).collect()
});

/// Writes the machine's part of sysfs. Each NUMA node gets four huge pages of 1Gi, and 16Gi if its memory is unknown.
pub(crate) fn write_sysfs(name: &str, sysfs: &Path) {
    let machine = &RECORDINGS[name];
    let write = |path: String, content: &dyn ToString| {
        let path = sysfs.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string() + "\n").unwrap();
    };
    let all = |count: usize| format!("0-{}", count - 1);
    write("cpu/online".into(), &all(machine.socket.len()));
    write("node/online".into(), &all(machine.nodes.len()));
    for (id, node) in machine.nodes.iter().enumerate() {
        let file = |name| format!("node/node{id}/{name}");
        let kib = node.memory_kib.unwrap_or(16 << 20);
        write(file("cpulist"), &node.cpus);
        write(file("meminfo"), &format!("Node {id} MemTotal: {kib} kB"));
        write(file("distance"), &node.distance.clone().unwrap_or_default());
        write(file("hugepages/hugepages-1048576kB/nr_hugepages"), &4);
    }
    for cache in &machine.l3 {
        for id in parse_cpu_list(&cache.cpus)
            .unwrap()
            .into_iter()
            .map(usize::from)
        {
            let file = |name| format!("cpu/cpu{id}/{name}");
            write(file("topology/physical_package_id"), &machine.socket[id]);
            write(file("topology/core_id"), &machine.core_id[id]);
            write(file("cache/index0/level"), &3);
            write(file("cache/index0/shared_cpu_list"), &cache.cpus);
            if let Some(cache_id) = cache.id {
                write(file("cache/index0/id"), &cache_id);
            }
        }
    }
}

fn read(name: &str, online: Option<&str>) -> Topology {
    let sysfs = tempfile::tempdir().unwrap();
    write_sysfs(name, sysfs.path());
    if let Some(online) = online {
        fs::write(sysfs.path().join("cpu/online"), online).unwrap();
    }
    Topology::read(sysfs.path()).unwrap()
}

#[test]
fn cores_caches_and_nodes_are_kept_whole_on_each_machine() {
    let one_node = "--topology-manager-policy=single-numa-node";
    let one_cache = "--cpu-manager-policy-options=prefer-align-cpus-by-uncorecache=true";
    let spread = "--cpu-manager-policy-options=distribute-cpus-across-numa=true";
    for (machine, flags, cpus, expected) in [
        ("xeon-4108", one_node, 4, "1-2,17-18 on 0"),
        ("xeon-4108", one_node, 16, "8-15,24-31 on 1"),
        ("xeon-4108", spread, 20, "1-5,8-12,17-21,24-28 on 0"),
        ("xeon-6230", one_node, 4, "4,8,44,48 on 0"),
        ("opteron-6276", one_node, 8, "8-15 on 1"),
        ("epyc-7451", "", 6, "1-3,49-51 on 0"),
        ("epyc-7451", one_cache, 6, "3-5,51-53 on 0"),
        ("kunpeng-920", one_node, 32, "32-63 on 1"),
    ] {
        let node = allocator_on(MACHINES[machine].clone(), flags);
        let held = admit(&node, "a", &format!("main cpu={cpus}"));
        assert_eq!(held, format!("main {expected}"), "{machine} {flags}");
    }
}

#[test]
fn cpus_that_go_offline_or_come_back_move_only_the_containers_that_had_them() {
    let flags = "--topology-manager-policy=single-numa-node";
    let mut node = allocator_on(read("xeon-4108", None), flags);
    assert_eq!(admit(&node, "a", "main cpu=2"), "main 1,17 on 0");
    assert_eq!(admit(&node, "b", "main cpu=2"), "main 2,18 on 0");
    for (online, expected) in [
        ("0-30", ["1,17", "2,18"]),
        ("0,2-16,18-31", ["3,19", "2,18"]),
        ("0-31", ["3,19", "2,18"]),
    ] {
        let before = node.allocations.borrow().clone();
        node = allocator_on(read("xeon-4108", Some(online)), flags);
        let restored = recovery::restore(&node.policy, before, Vec::new());
        node.allocations.send_replace(restored);
        for (uid, cpus) in ["a", "b"].into_iter().zip(expected) {
            node.readmit(&pod(uid, "main cpu=2"), |_| None).unwrap();
            assert_eq!(held(&node, uid), format!("main {cpus} on 0"), "{online}");
        }
        let allocations = node.allocations.borrow();
        let in_use = &node.policy.shared_pool(&allocations) | &allocations.exclusive_cpus();
        assert_eq!(cpu_list(&in_use), online);
    }
}
