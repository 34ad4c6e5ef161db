//! The cgroups that pods get, and the images that stay.

use blackbox::*;

const LIMIT_FILES: &str =
    "cpu.shares cpu.cfs_quota_us cpu.cfs_period_us cpu.weight cpu.max memory.limit_in_bytes memory.max pids.max";

/// `PATH=VALUE` for every limit from `kubepods` down to the containers, with UIDs and IDs left out.
fn limits(node: &Node) -> Vec<String> {
    let names = LIMIT_FILES.replace(' ', " -o -name ");
    let listing = node.sh(&format!(
        "find /sys/fs/cgroup -path '*kubepods*' \\( -name {names} \\) -exec grep -H . {{}} + |
         sed -E 's/pod[0-9a-f_]{{36}}/pod/; s/[0-9a-f]{{64}}/ID/' | sort"
    ));
    listing.lines().map(str::to_owned).collect()
}

#[test]
fn both_kubelets_build_the_same_tree() {
    let node = Throwaway::ready("{podPidsLimit: 100, kubeReserved: {cpu: 100m, memory: 100Mi}}");
    let test = Test::new();
    let specs = [
        "containers: [{}]",
        "containers: [{resources: {requests: {cpu: 150m, memory: 20Mi}, limits: {cpu: 250m}}}]",
        "containers: [{resources: {limits: {cpu: 120m, memory: 64Mi}}}]",
        "{resources: {limits: {cpu: 200m, memory: 80Mi}, requests: {cpu: 50m}}, containers: [{}]}",
    ];
    let run = |round: &str| {
        let pods =
            specs.iter().enumerate().map(|(number, spec)| test.pod(&format!("{round}{number}"), node.spec(spec)));
        let pods: Vec<_> = pods.collect();
        pods.iter().for_each(|pod| drop(pod.until_ready()));
        pods
    };
    let pods = run("first");
    let first = limits(&node);
    assert!(first.iter().any(|line| line.ends_with("pod.slice/pids.max:100")), "{first:#?}");
    pods.iter().for_each(Pod::delete);
    pods.iter().for_each(Pod::until_gone);
    eventually("the pods' cgroups to go", || !limits(&node).iter().any(|line| line.contains("pod.slice")));

    node.switch_kubelet(Daemon::Upstream);
    run("second");
    assert_eq!(limits(&node), first);
}

#[test]
fn a_full_disk_loses_its_unused_images_only() {
    let node = Throwaway::ready("{imageGCHighThresholdPercent: 1, imageGCLowThresholdPercent: 0}");
    let test = Test::new();
    let (kept, gone) = (test.pod("kept", node.spec("")), test.pod("gone", node.spec("containers: [{image: server}]")));
    kept.until_ready();
    gone.until_ready();
    gone.delete();
    gone.until_gone();
    eventually("its containers to go", || !node.sh("ctr -n k8s.io containers list").contains(SERVER));

    node.sh("systemctl restart kubelet");
    let images = || node.sh("ctr -n k8s.io images list -q");
    upstream_kubelet_fails("after a restart it waits five minutes before it first collects images", || {
        within(seconds(30), "the unused image to go", || !images().contains(SERVER));
    });
    assert!(images().contains(BUSYBOX) && images().contains("pause"), "{}", images());
}
