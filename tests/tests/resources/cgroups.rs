//! The cgroups that pods get, and the images that stay.

use blackbox::*;

const LIMITS: &str = "podPidsLimit: 64, kubeReserved: {cpu: 100m, memory: 100Mi}";

#[test]
fn both_kubelets_build_the_same_tree_through_systemd() {
    cgroup_tree::compare_with_upstream(&Throwaway::ready(&format!("{{{LIMITS}}}")));
}

#[test]
fn both_kubelets_build_the_same_tree_through_cgroupfs() {
    let node = Throwaway::boot();
    node.sh("sed -i /SystemdCgroup/d /etc/containerd/config.toml; systemctl restart containerd");
    node.join(&format!("{{{LIMITS}, cgroupDriver: cgroupfs, cgroupRoot: /kubelet.slice}}"));
    cgroup_tree::compare_with_upstream(&node);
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
