//! Registration, deregistration and restarts of CSI drivers.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{
    ObjectExt, Test, Throwaway, Value, default_timeout, eventually, json, seconds, wait_for,
};

use crate::support::{delete_and_await_cleanup, first_node, kill_kubelet, with_volume};

#[test]
fn a_driver_is_added_to_and_removed_from_the_csi_node() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let driver = CsiDriver::create_object(&test, &node, "");
    node.write(&format!("{}/topology", driver.directory), "r7");
    driver.start(&[]);
    let id = format!("id-of-{}", driver.name);
    let label = format!("{}/rack", driver.name);
    let entry = json!({"name": driver.name, "nodeID": id, "topologyKeys": [label], "allocatable": {"count": 7}});
    assert_eq!(driver.csi_node_entry(), entry);
    assert_eq!(
        driver.wait_for_call("NotifyRegistrationStatus", 0),
        json!({"pluginRegistered": true})
    );
    let ids =
        |node: &Value| node["metadata"]["annotations"]["csi.volume.kubernetes.io/nodeid"].clone();
    assert_eq!(node.get()["metadata"]["labels"][&label], "r7");
    assert_eq!(ids(&node.get()), json!({&driver.name: id}).to_string());
    assert_eq!(
        test.get("CSINode", &node.name)["metadata"]["ownerReferences"][0]["uid"],
        node.get().uid()
    );

    kill_kubelet(&node);
    driver.wait_for_call("NotifyRegistrationStatus", 1);
    assert_eq!(driver.csi_node_entry(), entry);

    driver.stop();
    eventually("the driver to leave the CSINode", || {
        driver.csi_node_entry().is_null()
    });
    node.until("no driver in the annotation", |node| ids(node).is_null());
}

#[test]
fn a_driver_may_come_late_and_restart() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::create_object(&test, &node, "");
    let pod = test.pod("a", with_volume(driver.create_claim("data", "", ""), ""));
    pod.until_event("FailedMount", &driver.name);
    driver.start(&[STAGE_UNSTAGE_VOLUME]);
    pod.sh("echo kept >/v/file");

    driver.stop();
    assert_eq!(pod.sh("cat /v/file"), "kept");
    driver.start(&[STAGE_UNSTAGE_VOLUME]);
    delete_and_await_cleanup(&pod);
    assert_eq!(driver.calls("NodeUnpublishVolume").len(), 1);
}

#[test]
fn a_drivers_stats_reach_the_summary() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &["GET_VOLUME_STATS"]);
    test.pod("a", with_volume(driver.create_claim("data", "", ""), ""))
        .until_ready();
    let figures = wait_for("the volume in the summary", || {
        let summary = test
            .kubectl(&["get", "--raw", "/api/v1/nodes/node1/proxy/stats/summary"])
            .stdout;
        let summary: Value = serde_json::from_str(&summary).ok()?;
        let mut volumes = summary["pods"]
            .items()
            .iter()
            .flat_map(|pod| pod["volume"].items());
        volumes
            .find(|volume| volume["pvcRef"]["namespace"] == *test.namespace)
            .cloned()
    });
    assert_eq!(
        ["capacityBytes", "usedBytes", "availableBytes", "inodes"].map(|key| &figures[key]),
        [1000, 300, 700, 9]
    );
}

#[test]
fn a_changing_volume_limit_is_followed_and_a_pod_beyond_it_fails() {
    let test = Test::new();
    let node = Throwaway::ready("featureGates: {MutableCSINodeAllocatableCount: true}");
    let settings = "{attachRequired: true, nodeAllocatableUpdatePeriodSeconds: 10}";
    let driver = CsiDriver::deploy(&test, &node, settings, &[]);
    let volume = driver.create_claim("data", "", "");
    let pod = test.pod("late", node.spec(with_volume(volume, "")));
    let resource_exhausted = 8;
    driver.set_attachment_status(
        json!({"attached": false, "attachError": {"errorCode": resource_exhausted}}),
    );

    let limit = || driver.csi_node_entry()["allocatable"]["count"].clone();
    assert_eq!(limit(), 7);
    driver.inject_fault("full");
    eventually("the lower limit", || limit() == 2);
    assert_eq!(pod.get().phase(), "Pending");

    let two_minutes_more = seconds(123) + default_timeout();
    let failed = pod.within(two_minutes_more, "its rejection", |pod| {
        pod.phase() == "Failed"
    });
    assert_eq!(failed["status"]["reason"], "VolumeAttachmentLimitExceeded");
}
