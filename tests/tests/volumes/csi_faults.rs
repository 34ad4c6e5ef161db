//! A CSI driver that is slow, fails or restarts.

use blackbox::driver::{Driver, STAGES};
use blackbox::*;

use crate::support::{first_node, mounting, nudge_upstream, remove, volume_name};

#[test]
fn a_volume_has_one_call_in_flight_at_a_time() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[STAGES]);
    let volume = driver.claim("data", "", "");
    driver.set("hold-NodePublishVolume");
    let pods = ["a", "b", "c"].map(|name| test.pod(name, mounting(&volume, "")));
    driver.next_call("NodePublishVolume", 0);
    holds_for(seconds(3), "one call", || {
        driver.calls("NodePublishVolume").len() == 1
    });
    driver.clear("hold-NodePublishVolume");
    for pod in &pods {
        pod.until_ready();
    }
}

#[test]
fn what_a_driver_has_refused_is_not_undone() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[STAGES]);
    for (handle, call, undoing) in [
        ("unstaged", "NodeStageVolume", "NodeUnstageVolume"),
        ("unpublished", "NodePublishVolume", "NodeUnpublishVolume"),
    ] {
        driver.set(&format!("fail-{call}-{handle}"));
        let pod = test.pod(handle, mounting(driver.claim(handle, "", ""), ""));
        pod.until_event("FailedMount", "told to fail");
        remove(&pod);
        assert_eq!(driver.calls(undoing), [Value::Null; 0]);
    }
}

#[test]
fn a_volume_that_cannot_be_unpublished_holds_up_no_other_and_a_failed_unstaging_no_pod() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[STAGES]);
    let mut other = driver.claim("other", "", "");
    other["name"] = "other".into();
    let mounts =
        json!([{"name": "v", "mountPath": "/v"}, {"name": "other", "mountPath": "/other"}]);
    let spec = json!({"volumes": [other], "containers": [{"volumeMounts": mounts}]});
    let pod = test.pod("a", mounting(driver.claim("stuck", "", ""), spec));
    pod.until_ready();
    driver.set("fail-NodeUnpublishVolume-stuck");
    driver.set("fail-NodeUnstageVolume-stuck");
    pod.delete();
    assert_eq!(
        driver.next_call("NodeUnstageVolume", 0)["volumeId"],
        "other"
    );
    driver.clear("fail-NodeUnpublishVolume-stuck");
    pod.until_gone();
    assert!(driver.is_staged());
    driver.clear("fail-NodeUnstageVolume-stuck");
}

#[test]
fn a_volume_stays_staged_while_it_is_mounted_elsewhere() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[STAGES]);
    let pod = test.pod("a", mounting(driver.claim("data", "", ""), ""));
    pod.until_ready();
    let staging = driver.next_call("NodeStageVolume", 0)["stagingTargetPath"].clone();
    let backup = format!("/var/tmp/{}", test.namespace);
    node.sh(&format!("mkdir {backup}; mount --bind {staging} {backup}"));
    remove(&pod);
    holds_for(seconds(2), "no unstaging", || {
        driver.calls("NodeUnstageVolume").is_empty()
    });
    node.sh(&format!("umount {backup}"));
    driver.next_call("NodeUnstageVolume", 0);
}

#[test]
fn a_drivers_restart_is_no_failed_mount() {
    let test = Test::new();
    let node = first_node();
    let abilities = [STAGES, "EXPAND_VOLUME"];
    let driver = Driver::running(&test, &node, "", &abilities);
    let pod = test.pod("a", mounting(driver.claim("data", "", ""), ""));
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
    driver.start(&abilities);
}

#[test]
fn a_driver_that_is_slow_to_measure_still_gives_figures() {
    let test = Test::new();
    let node = Throwaway::ready("");
    assert!(node.exists("/var/lib/kubelet/plugins"));
    let driver = Driver::running(&test, &node, "", &["GET_VOLUME_STATS"]);
    driver.set("hold-NodeGetVolumeStats");
    test.pod("a", node.spec(mounting(driver.claim("data", "", ""), "")))
        .until_ready();
    let has_figures = || {
        api::page(&format!("/api/v1/nodes/{}/proxy/stats/summary/", node.name))
            .replace(' ', "")
            .contains(r#""usedBytes":300,"#)
    };
    holds_for(seconds(5), "no figures yet", || !has_figures());
    driver.clear("hold-NodeGetVolumeStats");
    // Well within `volumeStatsAggPeriod`, so they are those of the slow call.
    within(seconds(40), "its figures", has_figures);
}

#[test]
fn a_claim_that_is_named_read_only_and_writable_is_both() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[]);
    let mut writable = driver.claim("data", "", "");
    let mut read_only = writable.clone();
    read_only["persistentVolumeClaim"]["readOnly"] = true.into();
    writable["name"] = "w".into();
    let mounts = json!([{"name": "v", "mountPath": "/v"}, {"name": "w", "mountPath": "/w"}]);
    let pod = test.pod(
        "a",
        mounting(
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
fn a_claim_of_the_wrong_mode_is_left_untouched_and_a_mended_volume_is_read_again() {
    let test = Test::new();
    let node = first_node();
    let driver = Driver::running(&test, &node, "", &[STAGES]);
    let volume = driver.claim("data", "", "mountOptions: [wrong]");
    let as_device = "containers: [{volumeDevices: [{name: v, devicePath: /dev/data}]}]";
    test.pod("raw", mounting(&volume, as_device))
        .until_event("FailedMount", "has volumeMode Filesystem");
    assert_eq!(driver.calls("NodeStageVolume").len(), 0);

    driver.set("fail-NodeStageVolume");
    let pod = test.pod("files", mounting(&volume, ""));
    driver.next_call("NodeStageVolume", 0);
    // The finalizer holds the claim for this pod.
    test.delete("PersistentVolumeClaim", &volume_name(&test, "data"));
    test.patch(
        "PersistentVolume",
        &volume_name(&test, "data"),
        "spec: {mountOptions: [noatime]}",
    );
    eventually("the new options", || {
        nudge_upstream(&pod);
        driver.next_call("NodeStageVolume", 0)["volumeCapability"]["mount"]["mountFlags"]
            == json!(["noatime"])
    });
    driver.clear("fail-NodeStageVolume");
    pod.until_ready();
}
