//! A CSI driver that is slow, fails or restarts.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::*;

use crate::support::{delete_and_await_cleanup, first_node, volume_name, with_volume};

#[test]
fn a_volume_has_one_call_in_flight_at_a_time() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let volume = driver.create_claim("data", "", "");
    driver.inject_fault("hold-NodePublishVolume");
    let pods = ["a", "b", "c"].map(|name| test.pod(name, with_volume(&volume, "")));
    driver.wait_for_call("NodePublishVolume", 0);
    holds_for(seconds(3), "one call", || {
        driver.calls("NodePublishVolume").len() == 1
    });
    driver.clear_fault("hold-NodePublishVolume");
    for pod in &pods {
        pod.until_ready();
    }
}

#[test]
fn a_refused_stage_or_publish_is_not_undone() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    for (handle, call, undoing) in [
        ("unstaged", "NodeStageVolume", "NodeUnstageVolume"),
        ("unpublished", "NodePublishVolume", "NodeUnpublishVolume"),
    ] {
        driver.inject_fault(&format!("fail-{call}-{handle}"));
        let pod = test.pod(handle, with_volume(driver.create_claim(handle, "", ""), ""));
        pod.until_event("FailedMount", "told to fail");
        delete_and_await_cleanup(&pod);
        assert_eq!(driver.calls(undoing), [Value::Null; 0]);
    }
}

#[test]
fn a_failed_unpublish_blocks_no_other_volume_and_a_failed_unstage_blocks_no_pod() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let mut other = driver.create_claim("other", "", "");
    other["name"] = "other".into();
    let mounts =
        json!([{"name": "v", "mountPath": "/v"}, {"name": "other", "mountPath": "/other"}]);
    let spec = json!({"volumes": [other], "containers": [{"volumeMounts": mounts}]});
    let pod = test.pod("a", with_volume(driver.create_claim("stuck", "", ""), spec));
    pod.until_ready();
    driver.inject_fault("fail-NodeUnpublishVolume-stuck");
    driver.inject_fault("fail-NodeUnstageVolume-stuck");
    pod.delete();
    assert_eq!(
        driver.wait_for_call("NodeUnstageVolume", 0)["volumeId"],
        "other"
    );
    driver.clear_fault("fail-NodeUnpublishVolume-stuck");
    pod.until_gone();
    assert!(driver.is_staged());
    driver.clear_fault("fail-NodeUnstageVolume-stuck");
}

#[test]
fn a_volume_stays_staged_while_it_is_mounted_elsewhere() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let pod = test.pod("a", with_volume(driver.create_claim("data", "", ""), ""));
    pod.until_ready();
    let staging = driver.wait_for_call("NodeStageVolume", 0)["stagingTargetPath"].clone();
    let backup = format!("/var/tmp/{}", test.namespace);
    node.sh(&format!("mkdir {backup}; mount --bind {staging} {backup}"));
    delete_and_await_cleanup(&pod);
    holds_for(seconds(2), "no unstaging", || {
        driver.calls("NodeUnstageVolume").is_empty()
    });
    node.sh(&format!("umount {backup}"));
    driver.wait_for_call("NodeUnstageVolume", 0);
}

#[test]
fn a_drivers_restart_causes_no_failed_mount_event() {
    let test = Test::new();
    let node = first_node();
    let capabilities = [STAGE_UNSTAGE_VOLUME, "EXPAND_VOLUME"];
    let driver = CsiDriver::deploy(&test, &node, "", &capabilities);
    let pod = test.pod("a", with_volume(driver.create_claim("data", "", ""), ""));
    pod.until_ready();
    let failures = || {
        pod.events()
            .iter()
            .filter(|event| event["reason"] == "FailedMount")
            .count()
    };
    let before = failures();
    driver.stop();
    holds_for(seconds(4), "no event", || failures() == before);
    driver.start(&capabilities);
}

#[test]
fn a_driver_that_is_slow_to_measure_still_gives_stats() {
    let test = Test::new();
    let node = Throwaway::ready("");
    assert!(node.exists("/var/lib/kubelet/plugins"));
    let driver = CsiDriver::deploy(&test, &node, "", &["GET_VOLUME_STATS"]);
    driver.inject_fault("hold-NodeGetVolumeStats");
    test.pod(
        "a",
        node.spec(with_volume(driver.create_claim("data", "", ""), "")),
    )
    .until_ready();
    let has_figures = || {
        api::get_raw(&format!("/api/v1/nodes/{}/proxy/stats/summary/", node.name))
            .replace(' ', "")
            .contains(r#""usedBytes":300,"#)
    };
    // Upstream may begin to measure a pod before its volume is mounted, and tries again within two periods.
    within(seconds(200), "a call that waits", || {
        assert!(!has_figures());
        node.exists(&format!("{}/held-NodeGetVolumeStats", driver.directory))
    });
    holds_for(seconds(5), "no figures yet", || !has_figures());
    driver.clear_fault("hold-NodeGetVolumeStats");
    // This is well within `volumeStatsAggPeriod`, so the stats must come from the slow call and not from a new one.
    within(seconds(40), "its figures", has_figures);
}

#[test]
fn a_claim_that_is_used_twice_is_mounted_read_only_and_writable() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[]);
    let mut writable = driver.create_claim("data", "", "");
    let mut read_only = writable.clone();
    read_only["persistentVolumeClaim"]["readOnly"] = true.into();
    writable["name"] = "w".into();
    let mounts = json!([{"name": "v", "mountPath": "/v"}, {"name": "w", "mountPath": "/w"}]);
    let pod = test.pod(
        "a",
        with_volume(
            read_only,
            json!({"volumes": [writable], "containers": [{"volumeMounts": mounts}]}),
        ),
    );
    upstream_kubelet_fails(
        "it keeps one of the two, and never mounts the other",
        || {
            pod.until_ready();
            assert_eq!(
                pod.sh("echo both >/w/file; touch /v/file 2>/dev/null || cat /v/file"),
                "both"
            );
            assert!(
                driver
                    .calls("NodePublishVolume")
                    .iter()
                    .all(|call| call["readonly"].is_null())
            );
        },
    );
}

#[test]
fn a_claim_of_the_wrong_mode_is_not_staged_and_an_edited_volume_is_read_again() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let volume = driver.create_claim("data", "", "mountOptions: [wrong]");
    let as_device = "containers: [{volumeDevices: [{name: v, devicePath: /dev/data}]}]";
    test.pod("raw", with_volume(&volume, as_device))
        .until_event("FailedMount", "has volumeMode Filesystem");
    assert_eq!(driver.calls("NodeStageVolume").len(), 0);

    driver.inject_fault("fail-NodeStageVolume");
    let pod = test.pod("files", with_volume(&volume, ""));
    driver.wait_for_call("NodeStageVolume", 0);
    // The finalizer holds the claim for this pod.
    test.delete("PersistentVolumeClaim", &volume_name(&test, "data"));
    test.patch(
        "PersistentVolume",
        &volume_name(&test, "data"),
        "spec: {mountOptions: [noatime]}",
    );
    upstream_kubelet_fails(
        "it does not read the volume again while the pod waits for it",
        || {
            eventually("the new options", || {
                driver.wait_for_call("NodeStageVolume", 0)["volumeCapability"]["mount"]["mountFlags"]
                    == json!(["noatime"])
            });
        },
    );
    driver.clear_fault("fail-NodeStageVolume");
    pod.until_ready();
}
