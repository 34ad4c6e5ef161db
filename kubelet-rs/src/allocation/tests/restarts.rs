//! Checkpoints, and what a start makes of them and of the runtime.

use std::fs;
use std::path::Path;

use super::*;
use crate::allocation::checkpoint::{self, CPU_FILE, MEMORY_FILE};
use crate::allocation::recovery::{self, Observed};
use crate::allocation::state::Allocations;
use crate::runtime::cri;

/// Upstream 1.36 wrote the two checkpoints for this machine, these flags and this pod.
const SHAPE: Shape = [4, 2, 2, 3, 1];
const FLAGS: &str = "--topology-manager-policy=single-numa-node --topology-manager-scope=container";
const CONTAINERS: &str = "c1 cpu=4 memory=5Gi";
const UPSTREAM_CPU_STATE: &str = r#"{"policyName":"static","defaultCpuSet":"0,2,6-11","entries":{"p0":{"c1":"1,3-5"}},"checksum":172889651}"#;
const UPSTREAM_MEMORY_STATE: &str = r#"{"policyName":"Static","machineState":{"0":{"numberOfAssignments":1,"memoryMap":{"hugepages-1Gi":{"total":4294967296,"systemReserved":0,"allocatable":4294967296,"reserved":0,"free":4294967296},"memory":{"total":17179869184,"systemReserved":1073741824,"allocatable":11811160064,"reserved":5368709120,"free":6442450944}},"cells":[0]},"1":{"numberOfAssignments":0,"memoryMap":{"hugepages-1Gi":{"total":4294967296,"systemReserved":0,"allocatable":4294967296,"reserved":0,"free":4294967296},"memory":{"total":17179869184,"systemReserved":0,"allocatable":12884901888,"reserved":0,"free":12884901888}},"cells":[1]}},"entries":{"p0":{"c1":[{"numaAffinity":[0],"type":"memory","size":5368709120}]}},"checksum":1712981677}"#;

fn save(node: &Allocator, dir: &Path) {
    checkpoint::write(dir, &node.policy, &node.allocations.borrow()).unwrap();
}

fn restart(flags: &str, dir: &Path, observed: Vec<Observed>) -> Allocator {
    let node = allocator(TWO_SOCKETS, flags);
    checkpoint::remove_outdated(dir, &node.policy);
    let restored = recovery::restore(&node.policy, checkpoint::read(dir), observed);
    node.allocations.send_replace(restored);
    node
}

fn running(uid: &str, cpus: &str, millicores: i64, memory_nodes: &str) -> Observed {
    Observed {
        uid: uid.into(),
        name: "main".into(),
        is_running: true,
        resources: cri::LinuxContainerResources {
            cpuset_cpus: cpus.into(),
            cpuset_mems: memory_nodes.into(),
            cpu_shares: millicores * 1024 / 1000,
            memory_limit_in_bytes: 10 << 30,
            ..Default::default()
        },
    }
}

#[test]
fn the_checkpoints_are_upstreams_byte_for_byte() {
    let dir = tempfile::tempdir().unwrap();
    let node = allocator(SHAPE, FLAGS);
    admit(&node, "p0", CONTAINERS);
    save(&node, dir.path());
    let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    assert_eq!(read(CPU_FILE), UPSTREAM_CPU_STATE);
    assert_eq!(read(MEMORY_FILE), UPSTREAM_MEMORY_STATE);

    let with_fields_of_1_37 =
        UPSTREAM_CPU_STATE.replacen('{', r#"{"data":"{}","dataChecksum":1,"#, 1);
    fs::write(dir.path().join(CPU_FILE), with_fields_of_1_37).unwrap();
    assert_eq!(checkpoint::read(dir.path()), *node.allocations.borrow());
}

#[test]
fn the_runtime_makes_up_for_damaged_checkpoints() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(
        dir.path().join(CPU_FILE),
        UPSTREAM_CPU_STATE.replace("p0", "p1"),
    )
    .unwrap();
    fs::write(dir.path().join(MEMORY_FILE), &UPSTREAM_MEMORY_STATE[..99]).unwrap();
    assert_eq!(checkpoint::read(dir.path()), Allocations::default());
    let observed = vec![
        running("pinned", "1,9", 2000, "0"),
        running("shared", "0,2-8,10-15", 14_000, ""),
    ];
    let node = restart("", dir.path(), observed);
    assert_eq!(held(&node, "shared"), "");
    assert_eq!(
        admit(&node, "new", "main cpu=2 memory=2Gi"),
        "main 2,10 on 1"
    );
    node.readmit(&pod("pinned", "main cpu=2 memory=10Gi"), |_| None)
        .unwrap();
    assert_eq!(held(&node, "pinned"), "main 1,9 on 0");
}

#[test]
fn a_container_that_only_seemed_exclusive_gives_its_cpus_back() {
    let dir = tempfile::tempdir().unwrap();
    let flags = "--cpu-manager-policy-options=strict-cpu-reservation=true";
    let node = restart(flags, dir.path(), vec![running("a", "1-15", 15_000, "")]);
    assert_eq!(held(&node, "a"), "main 1-15 on ");
    node.readmit(&pod("a", "main cpu=15; other"), |_| None)
        .unwrap();
    assert_eq!(held(&node, "a"), "");
}

#[test]
fn changed_settings_move_only_the_containers_that_they_affect() {
    let dir = tempfile::tempdir().unwrap();
    let policy = "--topology-manager-policy=single-numa-node";
    let node = allocator(TWO_SOCKETS, policy);
    assert_eq!(admit(&node, "a", "main cpu=2"), "main 1,9 on 0");
    assert_eq!(admit(&node, "b", "main cpu=2"), "main 2,10 on 0");
    save(&node, dir.path());

    let node = restart(
        &format!("{policy} --reserved-cpus=1"),
        dir.path(),
        Vec::new(),
    );
    for uid in ["a", "b"] {
        node.readmit(&pod(uid, "main cpu=2"), |_| None).unwrap();
    }
    assert_eq!(
        [held(&node, "a"), held(&node, "b")],
        ["main 0,8 on 0", "main 2,10 on 0"]
    );

    let node = restart("--cpu-manager-policy=none", dir.path(), Vec::new());
    assert_eq!(held(&node, "b"), "main  on 0");
    assert!(!dir.path().join(CPU_FILE).exists());
}

#[test]
fn after_a_crash_between_the_two_files_memory_joins_the_cpus() {
    let dir = tempfile::tempdir().unwrap();
    let policy = "--topology-manager-policy=restricted";
    let node = allocator(TWO_SOCKETS, policy);
    node.admit(&pod("a", &format!("main cpu=2 {GPU}=1")), gpus(&[1]))
        .unwrap();
    save(&node, dir.path());
    fs::remove_file(dir.path().join(MEMORY_FILE)).unwrap();
    let node = restart(policy, dir.path(), Vec::new());
    node.readmit(&pod("a", "main cpu=2"), |_| None).unwrap();
    assert_eq!(held(&node, "a"), "main 4,12 on 1");
}

#[test]
fn cpus_that_a_later_container_kept_are_not_reused_from_an_init_container() {
    let dir = tempfile::tempdir().unwrap();
    let observed = ["init", "second"].map(|name| Observed {
        name: name.into(),
        ..running("a", "1,9", 2000, "")
    });
    let node = restart("--memory-manager-policy=None", dir.path(), observed.into());
    node.readmit(&pod("a", "init cpu=2; first cpu=2; second cpu=2"), |_| None)
        .unwrap();
    assert_eq!(
        held(&node, "a"),
        "first 2,10 on ; init 1,9 on ; second 1,9 on "
    );
}

#[test]
fn a_container_that_is_placed_anew_joins_its_devices() {
    let node = allocator(TWO_SOCKETS, "--topology-manager-policy=single-numa-node");
    node.readmit(&pod("a", "main cpu=2"), |_| Some(NumaSet::of(1)))
        .unwrap();
    assert_eq!(held(&node, "a"), "main 4,12 on 1");
}
