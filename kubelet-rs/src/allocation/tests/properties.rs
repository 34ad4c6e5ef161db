//! What holds for any history of pods, on each machine and under each policy.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::allocation::recovery;
use crate::allocation::topology::Cpus;

const POLICIES: &[&str] = &["none", "best-effort", "restricted", "single-numa-node"];
const OPTIONS: &[&str] = &[
    "strict-cpu-reservation",
    "distribute-cpus-across-numa",
    "prefer-align-cpus-by-uncorecache",
];

fn shapes() -> impl Strategy<Value = Shape> {
    select(vec![TWO_SOCKETS, SPLIT_CACHES, NO_SMT, [2, 8, 1, 2, 2]])
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn nothing_is_given_twice_and_a_restart_moves_nothing(
        shape in shapes(),
        policy in select(POLICIES),
        option in select(OPTIONS),
        scope in select(vec!["container", "pod"]),
        steps in prop::collection::vec((0..6_u8, [1..7_usize, 1..4, 1..9], [1..14_u64, 1..14]), 1..16),
    ) {
        let flags = format!(
            "--topology-manager-policy={policy} --topology-manager-scope={scope} --cpu-manager-policy-options={option}=true"
        );
        let node = allocator(shape, &flags);
        for (uid, [init, sidecar, main], [init_memory, memory]) in steps {
            let uid = uid.to_string();
            node.release(&uid.as_str().into());
            let containers = format!(
                "init cpu={init} memory={init_memory}Gi; sidecar cpu={sidecar}; main cpu={main} memory={memory}Gi"
            );
            if node.admit(&pod(&uid, &containers), DevicePools::new()).is_ok() {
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
                let allocatable = node.policy.memory.as_ref().unwrap().free(group, "memory");
                prop_assert!(overlapping.map(|block| block.size).sum::<u64>() <= allocatable);
            }
            prop_assert_eq!(recovery::restore(&node.policy, allocations.clone(), Vec::new()), allocations);
        }
    }

    #[test]
    fn a_pod_is_refused_only_if_it_does_not_fit(
        shape in shapes(),
        policy in select(vec!["none", "best-effort", "single-numa-node"]),
        option in select(OPTIONS),
        steps in prop::collection::vec((0..6_u8, 1..20_usize), 1..16),
    ) {
        let flags = format!(
            "--memory-manager-policy=None --topology-manager-policy={policy} --cpu-manager-policy-options={option}=true"
        );
        let node = allocator(shape, &flags);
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
}
