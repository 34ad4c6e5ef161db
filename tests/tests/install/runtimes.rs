//! The versions of containerd before and after the lab's own.

use blackbox::*;

fn until_reported(node: &Node, version: &str) {
    node.until(&format!("containerd {version}"), |node| {
        let reported = node["status"]["nodeInfo"]["containerRuntimeVersion"].text();
        node.is("Ready") && reported.starts_with(&format!("containerd://{version}."))
    });
}

fn relist_count(node: &Node) -> f64 {
    metric_sum(
        &node.metrics(),
        "kubelet_pleg_relist_duration_seconds_count",
    )
}

#[test]
fn pods_run_on_1_6_with_no_events_and_outlive_an_upgrade_to_2() {
    let test = Test::new();
    let node = Throwaway::boot();
    node.switch_containerd("1.6");
    node.join("");
    until_reported(&node, "1.6");
    let spec = "{initContainers: [{name: first, sh: true}], containers: [{idle: echo hello}, {name: other}]}";
    let pod = test.pod("steady", node.spec(spec));
    pod.until_ready();
    let before = relist_count(&node);

    pod.try_sh("other", "kill 1");
    let restarted = pod.until("another run", |pod| {
        pod.restarts("other") == 1 && pod.is("Ready")
    });

    // At the ten-second relist period that is used with runtime events, this many relists would outlast the timeout.
    eventually("a listing every second", || {
        relist_count(&node) > before + 14.0
    });

    node.restore_devices_cgroups();
    node.switch_containerd("2");
    until_reported(&node, "2");
    assert_eq!(
        test.kubectl(&["logs", "steady", "-c", "main"]).ok(),
        "hello"
    );
    assert_eq!(
        test.kubectl(&["exec", "steady", "-c", "main", "--", "hostname"])
            .ok(),
        "steady"
    );
    let uid = test
        .pod("later", node.spec(spec))
        .until_ready()
        .uid()
        .to_owned();
    assert_eq!(
        pod.get().container_id("main"),
        restarted.container_id("main")
    );
    for pod in [pod, test.pod_named("later")] {
        pod.delete();
    }
    node.until_pods_cleaned_up(&[&uid, restarted.uid()]);
}
