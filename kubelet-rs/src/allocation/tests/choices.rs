//! What is chosen, and what a pod is told when nothing can be.

use std::fs;
use std::time::Instant;

use super::*;

#[test]
fn whole_cores_go_first_and_odd_cpus_fill_up_broken_cores() {
    let node = allocator(TWO_SOCKETS, "");
    assert_eq!(admit(&node, "a", "main cpu=2"), "main 1,9 on 0");
    assert_eq!(admit(&node, "b", "main cpu=1"), "main 8 on 0");
    assert_eq!(admit(&node, "c", "main cpu=8"), "main 4-7,12-15 on 0");
    assert_eq!(admit(&node, "d", "main cpu=1500m"), "main  on 0");
    let shared = node.pinning(&"d".into(), "main");
    assert_eq!(
        (&*shared.cpus, shared.lifts_cpu_quota),
        ("0,2-3,10-11", false)
    );
    assert!(node.pinning(&"a".into(), "main").lifts_cpu_quota);
    node.release(&"c".into());
    assert_eq!(node.pinning(&"d".into(), "main").cpus, "0,2-7,10-15");
}

#[test]
fn only_guaranteed_pods_without_pod_level_resources_are_pinned() {
    let node = allocator(TWO_SOCKETS, "");
    assert_eq!(admit(&node, "burstable", "main cpu=2; other"), "");
    let mut pod_level = pod("pod-level", "main cpu=2");
    let spec = pod_level.spec.as_mut().unwrap();
    spec.resources = spec.containers[0].resources.clone();
    node.admit(&pod_level, DevicePools::new()).unwrap();
    assert_eq!(held(&node, "pod-level"), "");
}

#[test]
fn later_containers_reuse_what_an_init_container_had_but_not_a_sidecar() {
    let node = allocator(TWO_SOCKETS, "--topology-manager-policy=single-numa-node");
    let containers = "init cpu=4 memory=9Gi; sidecar cpu=2; main cpu=2 memory=6Gi";
    assert_eq!(
        admit(&node, "a", containers),
        "init 1-2,9-10 on 0; main 2,10 on 0; sidecar 1,9 on 0"
    );
    let free = || node.usage()[0].free_memory[1].size / GIB;
    assert_eq!(free(), 2);
    node.release_init_memory(&pod("a", containers), "sidecar");
    assert_eq!(free(), 4);
}

#[test]
fn each_option_of_the_cpu_manager_changes_the_choice() {
    let with = |shape, option| {
        let flags = format!("--cpu-manager-policy-options={option}=true");
        allocator(shape, &flags)
    };
    let node = with(TWO_SOCKETS, "full-pcpus-only");
    let refusal =
        "SMTAlignmentError: SMT Alignment Error: requested 3 cpus not multiple cpus per core = 2.";
    assert!(admit(&node, "a", "main cpu=3").starts_with(refusal));
    assert!(admit(&node, "a", "main cpu=16").contains("available physical CPUs = 14"));

    let node = with(TWO_SOCKETS, "distribute-cpus-across-numa");
    assert_eq!(admit(&node, "a", "main cpu=12"), "main 1-6,9-14 on 0");

    let node = with(SPLIT_CACHES, "prefer-align-cpus-by-uncorecache");
    assert_eq!(admit(&node, "a", "main cpu=8"), "main 4-7,20-23 on 0");
    let node = allocator(SPLIT_CACHES, "");
    assert_eq!(admit(&node, "a", "main cpu=8"), "main 1-4,17-20 on 0");

    let node = with(TWO_SOCKETS, "strict-cpu-reservation");
    assert_eq!(node.pinning(&"any".into(), "main").cpus, "1-15");
}

#[test]
fn the_policies_differ_in_what_they_accept() {
    let outcomes = |policy, containers| {
        let node = allocator(TWO_SOCKETS, &format!("--topology-manager-policy={policy}"));
        admit(&node, "first", "one cpu=4; two cpu=4");
        admit(&node, "second", containers)
    };
    assert_eq!(
        outcomes("best-effort", "main cpu=6"),
        "main 3,6-8,11,14 on 0"
    );
    assert_eq!(
        outcomes("restricted", "main cpu=6"),
        "TopologyAffinityError: Resources cannot be allocated with Topology locality. The container main needs \
         cpu=6, memory=1Gi. Free by NUMA node: 0 has cpu=3, memory=10Gi; 1 has cpu=4, memory=11Gi"
    );
    let wide = |policy| {
        let node = allocator(TWO_SOCKETS, &format!("--topology-manager-policy={policy}"));
        admit(&node, "wide", "main cpu=10 memory=20Gi")
    };
    assert_eq!(wide("restricted"), "main 1,4-7,9,12-15 on 0,1");
    assert!(wide("single-numa-node").starts_with("TopologyAffinityError"));
}

#[test]
fn the_pod_scope_keeps_all_containers_together() {
    let outcome = |scope| {
        let flags =
            format!("--topology-manager-policy=restricted --topology-manager-scope={scope}");
        admit(&allocator(TWO_SOCKETS, &flags), "a", "one cpu=4; two cpu=4")
    };
    assert_eq!(
        outcome("container"),
        "one 1-2,9-10 on 0; two 4-5,12-13 on 1"
    );
    assert_eq!(outcome("pod"), "one 4-5,12-13 on 1; two 6-7,14-15 on 1");
}

#[test]
fn the_closest_nodes_are_preferred_on_request() {
    let nodes = |closest| {
        let flags = format!(
            "--topology-manager-policy=restricted --topology-manager-policy-options=prefer-closest-numa-nodes={closest}"
        );
        let node = allocator(EIGHT_NODES, &flags);
        admit(&node, "a", "main cpu=40 memory=20Gi");
        node.nodes_of(&"a".into(), "main").unwrap().to_string()
    };
    assert_eq!([nodes(false), nodes(true)], ["0,1", "3,4"]);
}

#[test]
fn a_device_draws_cpus_and_memory_to_its_node() {
    let node = allocator(TWO_SOCKETS, "--topology-manager-policy=single-numa-node");
    let wants = |count| pod("a", &format!("main cpu=2 {GPU}={count}"));
    let refusal = node.admit(&wants(3), gpus(&[0, 1, 1])).unwrap_err();
    let free = format!("0 has cpu=7, memory=11Gi, {GPU}=1; 1 has cpu=8, memory=12Gi, {GPU}=2");
    assert!(refusal.to_string().ends_with(&free), "{refusal}");
    let reserved = node.admit(&wants(2), gpus(&[0, 1, 1])).unwrap();
    assert_eq!(Vec::from_iter(&reserved[0].ids), ["1", "2"]);
    assert_eq!(held(&node, "a"), "main 4,12 on 1");
}

#[test]
fn memory_that_spans_nodes_shares_them_only_as_a_group() {
    let node = allocator(TWO_SOCKETS, "--topology-manager-policy=best-effort");
    assert_eq!(
        admit(&node, "a", "main cpu=100m memory=13Gi"),
        "main  on 0,1"
    );
    assert_eq!(admit(&node, "b", "main cpu=8"), "main 4-7,12-15 on 0,1");
    let refusal = "UnexpectedAdmissionError: Allocate failed due to [memorymanager] failed to find NUMA nodes";
    assert!(admit(&node, "c", "main cpu=100m hugepages-1Gi=9Gi").starts_with(refusal));
}

#[test]
fn settings_that_do_not_suit_the_machine_are_named() {
    let cases = [
        (
            "--reserved-memory=0:memory=2Gi",
            "adds up to 2Gi, and must equal the 1Gi",
        ),
        (
            "--reserved-memory=0:memory=512Mi;9:memory=512Mi",
            "no NUMA node 9",
        ),
        ("--reserved-memory=", "needs some memory in reservedMemory"),
        ("--kube-reserved=cpu=0", "static needs reservedSystemCPUs"),
        (
            "--kube-reserved=cpu=10",
            "10 CPUs are reserved, and only 9 are online",
        ),
        (
            "--topology-manager-policy=restricted",
            "9 NUMA nodes, and max-allowable-numa-nodes is 8",
        ),
        (
            "--topology-manager-policy=restricted --topology-manager-policy-options=max-allowable-numa-nodes=4",
            "must be 8 or more",
        ),
    ];
    let load = |flags| Policy::new(&config(flags), machine([1, 9, 1, 1, 1]), 0);
    for (flags, expected) in cases {
        let error = load(flags).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    load("--topology-manager-policy=restricted --topology-manager-policy-options=max-allowable-numa-nodes=9").unwrap();
    load("--topology-manager-policy-options=unknown=true").unwrap();
    load("--reserved-memory=0:memory=512Mi --reserved-memory=1:memory=512Mi").unwrap();
}

#[test]
fn sysfs_gives_cores_caches_and_memory_without_offline_cpus() {
    let sysfs = tempfile::tempdir().unwrap();
    let write = |path: &str, content: &str| {
        let path = sysfs.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    };
    write("cpu/online", "0-5");
    write("node/online", "0,2");
    for (node, cpus, distances) in [(0, "0-3", "10 21"), (2, "4-7", "21 10")] {
        write(&format!("node/node{node}/cpulist"), cpus);
        write(&format!("node/node{node}/distance"), distances);
        write(
            &format!("node/node{node}/meminfo"),
            "Node 0 MemTotal:  8192 kB",
        );
        write(
            &format!("node/node{node}/hugepages/hugepages-2048kB/nr_hugepages"),
            "1",
        );
    }
    let caches = ["0,2", "1,3", "0,2", "1,3", "4-5", "4-5"];
    for (id, sharers) in caches.into_iter().enumerate() {
        let write = |file: &str, content: &str| write(&format!("cpu/cpu{id}/{file}"), content);
        write("topology/physical_package_id", &(id / 4).to_string());
        write("topology/core_id", &(id % 2).to_string());
        write("cache/index0/level", "3");
        write("cache/index0/id", &(10 + id % 2).to_string());
        write("cache/index0/shared_cpu_list", sharers);
    }
    let topology = Topology::read(sysfs.path()).unwrap();
    let cpus = topology.cpus.values();
    let places: Vec<_> = cpus
        .map(|cpu| (cpu.node, cpu.core, cpu.uncore_cache))
        .collect();
    assert_eq!(
        places,
        [
            (0, 0, 10),
            (0, 1, 11),
            (0, 0, 10),
            (0, 1, 11),
            (2, 4, 1),
            (2, 5, 1)
        ]
    );
    assert_eq!(topology.nodes[&2].total["hugepages-2Mi"], 2 << 20);
    assert_eq!(topology.nodes[&2].total["memory"], 8 << 20);
    assert_eq!(topology.total_distance(topology.all_nodes()), 62);
}

/// Fills a machine with 256 CPUs and eight NUMA nodes under each policy, and prints the time of one admission.
/// Each is the best of five, since other programs may be running.
#[test]
#[ignore = "a benchmark, which docs/topology.md says how to run"]
fn benchmark() {
    let devices: Vec<_> = (0..16).map(|index| index % 8).collect();
    for policy in ["none", "best-effort", "restricted", "single-numa-node"] {
        for option in [
            "full-pcpus-only",
            "distribute-cpus-across-numa",
            "prefer-align-cpus-by-uncorecache",
        ] {
            let flags = format!(
                "--topology-manager-policy={policy} --cpu-manager-policy-options={option}=true"
            );
            let node = allocator(EIGHT_NODES, &flags);
            let mut times = Vec::new();
            for (index, cpus) in [70, 2, 8, 16, 4, 40].repeat(4).into_iter().enumerate() {
                let containers = format!("main cpu={cpus} hugepages-1Gi=1Gi {GPU}=1");
                let pod = pod(&index.to_string(), &containers);
                let attempts = (0..5).map(|_| {
                    node.release(&index.to_string().into());
                    let pools = gpus(&devices);
                    let start = Instant::now();
                    let is_admitted = node.admit(&pod, pools).is_ok();
                    assert!(is_admitted || index != 1);
                    start.elapsed()
                });
                times.extend(attempts.min());
            }
            times.sort();
            let [median, slowest] = [times[times.len() / 2], times[times.len() - 1]];
            println!("{policy} {option}: median {median:.2?}, slowest {slowest:.2?}");
        }
    }
}

#[test]
fn a_pod_is_checked_against_the_node_without_the_pods_that_it_would_preempt() {
    let node = allocator(TWO_SOCKETS, "");
    admit(&node, "large", "main cpu=14");
    let check = |leaving: &str| {
        node.check_without(
            &pod("new", "main cpu=2"),
            DevicePools::new(),
            &[leaving.into()],
        )
    };
    assert!(check("large").is_ok() && check("other").is_err());
    assert_eq!(held(&node, "new"), "");
}
