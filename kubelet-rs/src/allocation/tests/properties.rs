//! What holds for any history of pods, on each machine and under each policy.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::select;

use super::recorded::MACHINES;
use super::*;
use crate::allocation::recovery;
use crate::allocation::topology::Cpus;

const POLICIES: &[&str] = &["none", "best-effort", "restricted", "single-numa-node"];
const OPTIONS: &[&str] = &[
    "strict-cpu-reservation",
    "distribute-cpus-across-numa",
    "prefer-align-cpus-by-uncorecache",
];

/// The recorded machines, and small made-up ones, which fill up sooner.
fn machines() -> impl Strategy<Value = Topology> {
    let made_up = [TWO_SOCKETS, SPLIT_CACHES, NO_SMT, [2, 8, 1, 2, 2]].map(machine);
    select(
        MACHINES
            .values()
            .cloned()
            .chain(made_up)
            .collect::<Vec<_>>(),
    )
}

/// Two GPUs on each NUMA node, of which those in `taken` are not free.
fn gpus_of(topology: &Topology, taken: &BTreeMap<String, BTreeSet<String>>) -> DevicePools {
    let nodes: Vec<_> = topology.nodes.keys().flat_map(|id| [*id; 2]).collect();
    let mut pools = gpus(&nodes);
    for device in pools.values_mut().flatten() {
        device.is_free = !taken.values().any(|ids| ids.contains(&device.id));
    }
    pools
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn nothing_is_given_twice_and_a_restart_moves_nothing(
        topology in machines(),
        policy in select(POLICIES),
        option in select(OPTIONS),
        scope in select(vec!["container", "pod"]),
        steps in prop::collection::vec((0..6_u8, [1..7_usize, 1..4, 1..9], [1..14_u64, 1..14], [0..4_usize, 0..4]), 1..16),
    ) {
        let flags = format!(
            "--topology-manager-policy={policy} --topology-manager-scope={scope} --cpu-manager-policy-options={option}=true"
        );
        let node = allocator_on(topology, &flags);
        let mut devices = BTreeMap::new();
        for (uid, [init, sidecar, main], [init_memory, memory], [pages, gpus]) in steps {
            let uid = uid.to_string();
            node.release(&uid.as_str().into());
            devices.remove(&uid);
            let huge_pages = if pages > 0 { format!("hugepages-1Gi={pages}Gi") } else { String::new() };
            let pod = pod(&uid, &format!(
                "init cpu={init} memory={init_memory}Gi; sidecar cpu={sidecar}; \
                 main cpu={main} memory={memory}Gi {huge_pages} {GPU}={gpus}"
            ));
            if let Ok(reserved) = node.admit(&pod, gpus_of(&node.policy.topology, &devices)) {
                let ids: BTreeSet<_> = reserved.into_iter().flat_map(|one| one.ids).collect();
                prop_assert_eq!(ids.len(), gpus);
                prop_assert!(devices.values().all(|taken| ids.is_disjoint(taken)));
                devices.insert(uid.clone(), ids);
                let admitted = held(&node, &uid);
                prop_assert!(node.readmit(&pod, |_| None).is_ok());
                prop_assert_eq!(held(&node, &uid), admitted);
                let cpus = |name| node.container(&uid.as_str().into(), name).cpus;
                prop_assert_eq!(["init", "sidecar", "main"].map(|name| cpus(name).len()), [init, sidecar, main]);
                prop_assert!(cpus("sidecar").is_disjoint(&cpus("main")));
            } else {
                prop_assert_eq!(held(&node, &uid), "");
            }

            let allocations = node.allocations.borrow().clone();
            let mut free = node.allocatable_cpus();
            for pod in allocations.0.values() {
                let cpus: Cpus = pod.values().flat_map(|one| one.cpus.clone()).collect();
                prop_assert!(cpus.is_subset(&free));
                free = &free - &cpus;
            }
            let blocks: Vec<_> = allocations.containers().flat_map(|one| &one.memory).collect();
            for group in blocks.iter().map(|block| block.nodes).collect::<BTreeSet<_>>() {
                let overlapping = blocks.iter().filter(|block| block.nodes.intersects(group));
                prop_assert!(overlapping.clone().all(|block| block.nodes == group));
                for resource in ["memory", "hugepages-1Gi"] {
                    let allocatable = node.policy.memory.as_ref().unwrap().free(group, resource);
                    let given = overlapping.clone().filter(|block| block.resource == resource);
                    prop_assert!(given.map(|block| block.size).sum::<u64>() <= allocatable);
                }
            }
            prop_assert_eq!(recovery::restore(&node.policy, allocations.clone(), Vec::new()), allocations);
        }
    }

    #[test]
    fn a_pod_is_refused_only_if_it_does_not_fit(
        topology in machines(),
        policy in select(vec!["none", "best-effort", "single-numa-node"]),
        option in select(OPTIONS),
        steps in prop::collection::vec((0..6_u8, 1..20_usize), 1..16),
    ) {
        let flags = format!(
            "--memory-manager-policy=None --topology-manager-policy={policy} --cpu-manager-policy-options={option}=true"
        );
        let node = allocator_on(topology, &flags);
        let topology = &node.policy.topology;
        for (uid, cpus) in steps {
            let uid = uid.to_string();
            node.release(&uid.as_str().into());
            let free = &node.allocatable_cpus() - &node.allocations.borrow().exclusive_cpus();
            let room = match policy {
                "single-numa-node" => topology.nodes.keys().map(|id| topology.cpus_on(NumaSet::of(*id), &free).len()).max(),
                _ => Some(free.len()),
            };
            let outcome = node.admit(&pod(&uid, &format!("main cpu={cpus}")), DevicePools::new());
            prop_assert_eq!(outcome.is_ok(), Some(cpus) <= room);
            if let (Some(nodes), "single-numa-node") = (node.nodes_of(&uid.as_str().into(), "main"), policy) {
                prop_assert_eq!(nodes.len(), 1);
            }
        }
    }

    #[test]
    fn on_one_node_cpus_huge_pages_and_devices_are_refused_only_if_no_node_has_them_all(
        topology in machines(),
        steps in prop::collection::vec((0..8_u8, 1..12_usize, 1..4_u64, 1..3_usize), 1..20),
    ) {
        let node = allocator_on(topology, "--topology-manager-policy=single-numa-node");
        let topology = &node.policy.topology;
        let mut devices = BTreeMap::new();
        for (uid, cpus, pages, gpus) in steps {
            let uid = uid.to_string();
            node.release(&uid.as_str().into());
            devices.remove(&uid);
            let pools = gpus_of(topology, &devices);
            let free_cpus = &node.allocatable_cpus() - &node.allocations.borrow().exclusive_cpus();
            let accounts = node.policy.memory_accounts(&node.allocations.borrow());
            let gpus_on = |one: NumaSet| pools[GPU].iter().filter(move |gpu| gpu.nodes == one);
            let has_room = |one: NumaSet| {
                topology.cpus_on(one, &free_cpus).len() >= cpus
                    && accounts.free(one, "memory") >= GIB
                    && accounts.free(one, "hugepages-1Gi") >= pages * GIB
                    && gpus_on(one).filter(|gpu| gpu.is_free).count() >= gpus
            };
            let fits = topology.nodes.keys().any(|id| has_room(NumaSet::of(*id)));
            let pod = pod(&uid, &format!("main cpu={cpus} hugepages-1Gi={pages}Gi {GPU}={gpus}"));
            let outcome = node.admit(&pod, pools.clone());
            prop_assert_eq!(outcome.is_ok(), fits);
            for reserved in outcome.unwrap_or_default() {
                let chosen = node.nodes_of(&uid.as_str().into(), "main").unwrap();
                prop_assert_eq!(gpus_on(chosen).filter(|gpu| reserved.ids.contains(&gpu.id)).count(), gpus);
                devices.insert(uid.clone(), reserved.ids);
            }
        }
    }
}
