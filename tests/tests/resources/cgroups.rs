//! The cgroups that pods get, and the images that stay.

use blackbox::*;

const LIMITS: &str = "podPidsLimit: 64, kubeReserved: {cpu: 100m, memory: 100Mi}";

#[test]
fn both_kubelets_build_the_same_tree_through_systemd() {
    cgroup_tree::compare_with_upstream(&Throwaway::ready(&format!("{{{LIMITS}}}")), 64);
}

#[test]
fn both_kubelets_build_the_same_tree_through_cgroupfs() {
    let node = Throwaway::boot();
    node.sh("sed -i /SystemdCgroup/d /etc/containerd/config.toml; systemctl restart containerd");
    node.join(&format!("{{{LIMITS}, cgroupDriver: cgroupfs, cgroupRoot: /kubelet.slice}}"));
    cgroup_tree::compare_with_upstream(&node, 64);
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

#[test]
fn enforced_reservations_limit_the_daemons_and_leave_the_rest_to_pods() {
    let node = Throwaway::boot();
    node.sh("for slice in kube reserved; do
          systemctl start $slice.slice
          sed s/kubelet.slice/$slice.slice/g /usr/local/bin/prepare-cgroups | sh
        done");
    node.join(
        "{enforceNodeAllocatable: [pods, kube-reserved, system-reserved-compressible],
          kubeReserved: {cpu: 250m, memory: 100Mi}, kubeReservedCgroup: /kube.slice,
          systemReserved: {cpu: 500m, memory: 200Mi}, systemReservedCgroup: /reserved.slice}",
    );
    let capacity = node.until_ready()["status"]["capacity"]["memory"].text().trim_end_matches("Ki").parse::<u64>();
    let read = |slice: &str, [v1, v2]: [&str; 2]| {
        node.sh(&format!("cd /sys/fs/cgroup; cat */{slice}/{v1} 2>/dev/null || cat {slice}/{v2}"))
    };
    let memory = |slice| read(slice, ["memory.limit_in_bytes", "memory.max"]).parse().unwrap_or(u64::MAX);
    let cpu = |slice| read(slice, ["cpu.shares", "cpu.weight"]);
    assert_eq!(memory("kube.slice"), 100 << 20);
    assert!(memory("reserved.slice") > 1 << 60);
    assert!(matches!([&*cpu("kube.slice"), &*cpu("reserved.slice")], ["256", "512"] | ["10", "20"]));
    assert_eq!(memory("kubelet.slice/kubelet-kubepods.slice") >> 20, (capacity.unwrap() >> 10) - 300);
}
