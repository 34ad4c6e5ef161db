//! Checks that deleted pods are cleaned up and that unused images are garbage-collected.

use crate::wait::default_timeout;
use crate::{
    BUSYBOX_IMAGE, Node, ObjectExt, TEST_SERVER_IMAGE, Test, api, eventually, holds_for, json,
    metric_sum, pod_manifest, seconds, upstream_kubelet_fails, within,
};

/// Runs a Job whose pods the scheduler binds as fast as earlier ones end. No pod is rejected or leaves anything behind.
pub fn check_job_pod_cleanup(node: &Node, count: u64) {
    let test = Test::new();
    let tasks = || metric_sum(&node.metrics(), "go_goroutines");
    let idle = tasks();
    assert!(idle > 0.0);
    let cores: u64 = node.get()["status"]["allocatable"]["cpu"]
        .text()
        .parse()
        .expect("whole cores");
    let spec = json!({
        "restartPolicy": "Never", "nodeName": null, "nodeSelector": {"kubernetes.io/hostname": node.name},
        "tolerations": [{"key": "lab/throwaway"}],
        "containers": [{"sh": "true", "resources": {"requests": {"cpu": format!("{}m", cores * 250)}}}],
    });
    let template = json!({"spec": pod_manifest("", &spec.to_string())["spec"]});
    test.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "many"},
        "spec": {"completions": count, "parallelism": 12, "backoffLimit": 0, "template": template}}));
    within(
        default_timeout() + seconds(count * 2),
        "the Job to end",
        || Some(test.get("Job", "many")).is_some_and(|job| job.is("Complete") || job.is("Failed")),
    );

    let pods = api::list("Pod", &test.namespace, "");
    assert_eq!(
        pods.iter()
            .find(|pod| pod.phase() != "Succeeded")
            .map(|pod| &pod["status"]),
        None
    );
    assert_eq!(pods.len() as u64, count);
    test.delete("Job", "many");
    let uids: Vec<_> = pods.iter().map(|pod| pod.uid().to_owned()).collect();
    within(
        default_timeout() + seconds(count),
        "all that they had to go",
        || node.pod_leftovers(&uids).is_empty(),
    );
    // Each connection that is kept for reuse is a task too.
    eventually("their tasks to end", || tasks() <= idle + 10.0);
}

/// A process in the pod's cgroup that the runtime does not know is killed, and does not block the pod's deletion. Use
/// the cgroupfs driver, since with the systemd driver systemd would kill it.
pub fn check_stray_process(node: &Node) {
    let test = Test::new();
    let pod = test.pod("haunted", node.spec(""));
    let uid = pod.until_ready().uid().to_owned();
    let cgroup = node.sh(&format!(
        "find /sys/fs/cgroup -name pod{uid} | grep -v cpuset | head -n 1"
    ));
    node.sh(&format!(
        "setsid sleep 777 </dev/null &>/dev/null &
        cd {cgroup}; mkdir lost; echo $! >lost/cgroup.procs"
    ));
    let is_running = || node.try_sh("pgrep -fx 'sleep 777'").says_yes();
    eventually("the process to start", is_running);
    pod.delete();
    let is_cleaned_up = || {
        pod.until_gone();
        eventually("the process to end", || !is_running());
        node.until_pods_cleaned_up(&[uid]);
    };
    if cgroup.starts_with("/sys/fs/cgroup/unified/") {
        upstream_kubelet_fails("on cgroup v1 it searches only the v1 trees", is_cleaned_up);
    } else {
        is_cleaned_up();
    }
}

pub fn check_images_on_a_full_disk(node: &Node) {
    let test = Test::new();
    use_both_images_and_free_one(&test, node);
    eventually("its containers to go", || {
        !node
            .sh("ctr -n k8s.io containers list")
            .contains(TEST_SERVER_IMAGE)
    });

    node.reconfigure_kubelet(
        "{imageGCHighThresholdPercent: 1, imageGCLowThresholdPercent: 0, imageMinimumGCAge: 1s}",
    );
    upstream_kubelet_fails(
        "after a restart it waits five minutes before it first collects images",
        || {
            eventually("the unused image to go", || {
                !images(node).contains(TEST_SERVER_IMAGE)
            });
        },
    );
    assert_used_images_stay(node);
}

/// This takes up to ten minutes, which is two periods of image garbage collection.
pub fn check_maximum_image_age(node: &Node) {
    node.reconfigure_kubelet("{imageMinimumGCAge: 1s, imageMaximumGCAge: 1m}");
    let test = Test::new();
    use_both_images_and_free_one(&test, node);
    holds_for(seconds(55), "the image to stay", || {
        images(node).contains(TEST_SERVER_IMAGE)
    });
    within(seconds(900), "the unused image to go", || {
        !images(node).contains(TEST_SERVER_IMAGE)
    });
    assert_used_images_stay(node);
}

fn images(node: &Node) -> String {
    node.sh("ctr -n k8s.io images list -q")
}

fn use_both_images_and_free_one(test: &Test, node: &Node) {
    let kept = test.pod("kept", node.spec(""));
    let gone = test.pod("gone", node.spec("containers: [{image: server}]"));
    kept.until_ready();
    gone.until_ready();
    gone.delete();
    gone.until_gone();
}

fn assert_used_images_stay(node: &Node) {
    let images = images(node);
    assert!(
        images.contains(BUSYBOX_IMAGE) && images.contains("pause"),
        "{images}"
    );
}
