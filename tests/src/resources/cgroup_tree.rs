//! The cgroups that a kubelet builds, file by file.

use crate::{Daemon, Node, ObjectExt, Pod, Test, Throwaway, eventually};

const LIMIT_FILES: &str = "cpu.shares cpu.cfs_quota_us cpu.cfs_period_us cpu.weight cpu.max memory.limit_in_bytes memory.max memory.min memory.low memory.high memory.swap.max pids.max";

/// `PATH=VALUE` for every limit from `kubepods` down to the containers, with UIDs and IDs left out.
fn limits(node: &Node) -> Vec<String> {
    let names = LIMIT_FILES.replace(' ', " -o -name ");
    let listing = node.sh(&format!(
        "find /sys/fs/cgroup -path '*kubepods*' \\( -name {names} \\) -exec grep -H . {{}} + |
         sed -E 's/pod[0-9a-f_-]{{36}}/podUID/; s/[0-9a-f]{{64}}/ID/' | sort"
    ));
    listing.lines().map(str::to_owned).collect()
}

/// Runs the same pods on the node's kubelet and then on upstream's, and compares the cgroup limits. The node stays on
/// upstream's kubelet.
pub fn compare_with_upstream(node: &Node, pod_pids_limit: u32) {
    let test = Test::new();
    let specs = [
        "containers: [{}]",
        "containers: [{resources: {requests: {cpu: 150m, memory: 20Mi}, limits: {cpu: 250m}}}]",
        "containers: [{resources: {limits: {cpu: 120m, memory: 64Mi}}}]",
        "{resources: {limits: {cpu: 200m, memory: 80Mi}, requests: {cpu: 50m}}, containers: [{}]}",
    ];
    let run = |round: &str| {
        let pods = specs
            .iter()
            .enumerate()
            .map(|(number, spec)| test.pod(&format!("{round}{number}"), node.spec(spec)));
        let pods: Vec<_> = pods.collect();
        for pod in &pods {
            pod.until_ready();
        }
        pods
    };
    let pods = run("first");
    let first = limits(node);
    let pids = format!("pids.max:{pod_pids_limit}");
    assert!(
        first
            .iter()
            .any(|line| line.contains("podUID") && line.ends_with(&pids)),
        "{first:#?}"
    );
    pods.iter().for_each(Pod::delete);
    pods.iter().for_each(Pod::until_gone);
    eventually("the pods' cgroups to go", || {
        !limits(node).iter().any(|line| line.contains("podUID"))
    });

    node.switch_kubelet(Daemon::Upstream);
    run("second");
    assert_eq!(limits(node), first);
}

/// Joins the node with the cgroupfs driver and a `podPidsLimit` of 64.
pub fn join_with_cgroupfs(node: &Throwaway) {
    node.sh("sed -i /SystemdCgroup/d /etc/containerd/config.toml; systemctl restart containerd");
    node.join(
        "{cgroupDriver: cgroupfs, cgroupRoot: /kubelet.slice, podPidsLimit: 64, kubeReserved: {cpu: 100m, memory: 100Mi}}",
    );
}

/// Enforced `kubeReserved` and `systemReserved` limit their cgroups, and pods get the rest.
pub fn check_enforced_reservations(node: &Node) {
    node.sh("for slice in kube reserved; do
          systemctl start $slice.slice
          sed s/kubelet.slice/$slice.slice/g /usr/local/bin/prepare-cgroups | sh
        done");
    node.reconfigure_kubelet(
        "{enforceNodeAllocatable: [pods, kube-reserved, system-reserved-compressible],
          kubeReserved: {cpu: 250m, memory: 100Mi}, kubeReservedCgroup: /kube.slice,
          systemReserved: {cpu: 500m, memory: 200Mi}, systemReservedCgroup: /reserved.slice}",
    );
    let test = Test::new();
    test.pod("witness", node.spec("")).until_ready();
    let capacity = node.until_ready()["status"]["capacity"]["memory"]
        .text()
        .trim_end_matches("Ki")
        .parse::<u64>();
    let read = |slice: &str, [v1, v2]: [&str; 2]| {
        node.sh(&format!(
            "cd /sys/fs/cgroup; cat */{slice}/{v1} 2>/dev/null || cat {slice}/{v2}"
        ))
    };
    let memory = |slice| {
        read(slice, ["memory.limit_in_bytes", "memory.max"])
            .parse()
            .unwrap_or(u64::MAX)
    };
    let cpu = |slice| read(slice, ["cpu.shares", "cpu.weight"]);
    assert_eq!(memory("kube.slice"), 100 << 20);
    assert!(memory("reserved.slice") > 1 << 60);
    assert!(matches!(
        [&*cpu("kube.slice"), &*cpu("reserved.slice")],
        ["256", "512"] | ["10", "20"]
    ));
    assert_eq!(
        memory("kubelet.slice/kubelet-kubepods.slice") >> 20,
        (capacity.expect("a capacity in KiB") >> 10) - 300
    );
}
