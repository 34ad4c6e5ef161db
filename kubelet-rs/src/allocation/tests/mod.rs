//! Machines and pods, for the tests of the managers.

mod choices;
mod properties;
pub(crate) mod recorded;
mod restarts;

use std::path::PathBuf;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, from_value, json};

use super::topology::{Cpu, NumaNode, Topology, cpu_list};
use super::{Allocator, DevicePools, NumaSet, Policy, PoolDevice};
use crate::config::Config;

const GIB: u64 = 1 << 30;
const GPU: &str = "example.com/gpu";

/// Sockets, NUMA nodes, L3 caches in a node, cores in a cache, and threads in a core.
type Shape = [u16; 5];
const TWO_SOCKETS: Shape = [2, 2, 1, 4, 2];
const SPLIT_CACHES: Shape = [1, 1, 4, 4, 2];
const EIGHT_NODES: Shape = [2, 8, 2, 8, 2];
const NO_SMT: Shape = [4, 2, 2, 3, 1];

/// As Linux numbers them, the second threads of all cores come after the first. Each node has 16Gi, 4 of them huge.
fn machine([sockets, nodes, caches, cache_cores, threads]: Shape) -> Topology {
    let cores = nodes * caches * cache_cores;
    let cpu = |id: u16| {
        let core = id % cores;
        let cpu = Cpu {
            node: core / (caches * cache_cores),
            socket: (core * sockets / cores).into(),
            core,
            uncore_cache: (core / cache_cores).into(),
        };
        (id, cpu)
    };
    let node = |id: u16| {
        let distance = |to: u16| if to == id { 10 } else { 12 + (id ^ to) * 5 % 7 };
        let total = [("memory", 16 * GIB), ("hugepages-1Gi", 4 * GIB)];
        let node = NumaNode {
            total: total.map(|(name, bytes)| (name.to_owned(), bytes)).into(),
            distances: (0..nodes).map(|to| (to, distance(to).into())).collect(),
        };
        (id, node)
    };
    Topology {
        cpus: (0..cores * threads).map(cpu).collect(),
        nodes: (0..nodes).map(node).collect(),
    }
}

/// Both static policies, with one CPU and 1Gi on node 0 reserved, and then `flags`.
pub(crate) fn config(flags: &str) -> Config {
    let base = "--cpu-manager-policy=static --memory-manager-policy=Static --kube-reserved=cpu=1,memory=924Mi
        --eviction-hard=memory.available<100Mi";
    let memory = (!flags.contains("--reserved-memory")).then_some("--reserved-memory=0:memory=1Gi");
    let flags = (base.split_whitespace().chain(memory)).chain(flags.split_whitespace());
    Config::for_test(&flags.collect::<Vec<_>>())
}

fn allocator(shape: Shape, flags: &str) -> Allocator {
    allocator_on(machine(shape), flags)
}

fn allocator_on(topology: Topology, flags: &str) -> Allocator {
    let policy = Policy::new(&config(flags), topology, 0).unwrap();
    Allocator::new(policy, PathBuf::new())
}

/// Containers are separated by `;`, as in `init cpu=2; main cpu=4 memory=2Gi`. The memory is 1Gi unless given.
/// Names that start with `init` or `sidecar` are those of init containers.
fn pod(uid: &str, containers: &str) -> Pod {
    let mut init_containers = Vec::new();
    let mut regular = Vec::new();
    for container in containers.split(';') {
        let mut words = container.split_whitespace();
        let name = words.next().unwrap();
        let mut amounts = json!({"memory": "1Gi"});
        for (resource, amount) in words.map(|word| word.split_once('=').unwrap()) {
            amounts[resource] = amount.into();
        }
        let mut container: Value =
            json!({"name": name, "resources": {"requests": amounts, "limits": amounts}});
        if name.starts_with("sidecar") {
            container["restartPolicy"] = "Always".into();
        }
        if name.starts_with("sidecar") || name.starts_with("init") {
            init_containers.push(container);
        } else {
            regular.push(container);
        }
    }
    let spec = json!({"initContainers": init_containers, "containers": regular});
    from_value(json!({"metadata": {"uid": uid}, "spec": spec})).unwrap()
}

/// One free GPU on each of these nodes, named by its index.
fn gpus(nodes: &[u16]) -> DevicePools {
    let devices = nodes.iter().enumerate().map(|(index, node)| PoolDevice {
        id: index.to_string(),
        nodes: NumaSet::of(*node),
        is_free: true,
    });
    [(GPU.to_owned(), devices.collect())].into()
}

/// What the pod's containers hold, as in `main 1,9 on 0`, with the nodes of its memory last.
fn held(allocator: &Allocator, uid: &str) -> String {
    let allocations = allocator.allocations.borrow();
    let containers = allocations.0.get(uid).into_iter().flatten();
    let texts = containers
        .map(|(name, held)| format!("{name} {} on {}", cpu_list(&held.cpus), held.memory_nodes()));
    texts.collect::<Vec<_>>().join("; ")
}

/// What the pod holds, or else the reason and the message of its rejection.
fn admit(allocator: &Allocator, uid: &str, containers: &str) -> String {
    match allocator.admit(&pod(uid, containers), DevicePools::new()) {
        Ok(_) => held(allocator, uid),
        Err(refusal) => format!("{}: {refusal}", refusal.reason()),
    }
}
