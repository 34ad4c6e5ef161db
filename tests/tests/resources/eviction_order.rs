//! Which pods are evicted under disk pressure, and which stay.
//!
//! Only our kubelet is tested. Upstream ranks by figures that are up to a minute old, so its choice here is chance.

use blackbox::eviction::{IDLE_THEN_FAIL_SCRIPT, assert_evicted};
use blackbox::storage::with_volume;
use blackbox::*;

fn bystanders(test: &Test, node: &Node, script: &str) -> Vec<Pod> {
    let spec = node.spec(with_volume(
        "emptyDir: {}",
        json!({"containers": [{"idle": script}]}),
    ));
    let pods: Vec<_> = (0..4)
        .map(|number| test.pod(&format!("idle-{number}"), &spec))
        .collect();
    for pod in &pods {
        pod.until_ready();
    }
    pods
}

fn assert_only_the_hog_goes(node: &Node, hog: &Pod, bystanders: &[Pod]) {
    assert_evicted(hog, "Evicted", "low on resource");
    node.until_pressure_ends("DiskPressure");
    for pod in bystanders {
        assert!(pod.get().is("Ready"), "{}", pod.name);
    }
}

/// The bystanders use more than the hog, but of the other disk.
#[test]
fn only_the_pod_that_fills_the_image_fs_is_evicted() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_kubelet(Daemon::Ours);
    node.sh("systemctl stop containerd; mount -t tmpfs -o size=60m images /var/lib/containerd; systemctl start containerd");
    node.join("{evictionHard: {imagefs.available: 35Mi}, evictionPressureTransitionPeriod: 1s}");
    let bystanders = bystanders(&test, &node, "head -c 40m /dev/zero >/v/file");
    let hog = json!({"containers": [{"sh": format!("head -c 30m /dev/zero >/fill; {IDLE_THEN_FAIL_SCRIPT}")}]});
    let hog = test.pod("hog", node.spec(hog));
    assert_only_the_hog_goes(&node, &hog, &bystanders);
}

#[test]
fn a_pod_whose_files_are_slow_to_count_is_evicted_and_node_fs_pressure_removes_no_image() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_kubelet(Daemon::Ours);
    node.sh(
        "mkdir -p /var/lib/kubelet && mount -t tmpfs -o nr_inodes=400000 disk /var/lib/kubelet",
    );
    node.join("{evictionHard: {nodefs.inodesFree: '150000'}, evictionPressureTransitionPeriod: 1s, imageMinimumGCAge: 1s}");
    let unused = test.pod("unused", node.spec("containers: [{image: server}]"));
    unused.until_ready();
    unused.delete();
    let bystanders = bystanders(&test, &node, "touch /v/file");
    // Restart the kubelet so that it records the images now, since `imageMinimumGCAge` counts from then.
    node.sh("systemctl restart kubelet");
    let script = format!("cd /v; seq 300000 | xargs touch; {IDLE_THEN_FAIL_SCRIPT}");
    let hog = test.pod(
        "hog",
        node.spec(with_volume(
            "emptyDir: {}",
            json!({"containers": [{"sh": script}]}),
        )),
    );
    assert_only_the_hog_goes(&node, &hog, &bystanders);
    assert!(
        node.sh("ctr -n k8s.io images list -q")
            .contains(TEST_SERVER_IMAGE)
    );
}
