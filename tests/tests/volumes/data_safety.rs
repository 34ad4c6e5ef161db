//! Failures, crashes and changes of kubelet must cost no data, and hold up no other pod.

use std::process::Stdio;

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{
    Daemon, ObjectExt, Test, Throwaway, eventually, holds_for, json, lab, seconds,
    upstream_kubelet_fails,
};

use crate::support::{
    PODS_DIRECTORY, apply_object, create_bound_claim, delete_and_await_cleanup, first_node,
    host_directory, kill_kubelet, local_volume_spec, mounts_containing, pod_directory,
    until_output, volume_name, with_volume,
};

#[test]
fn removal_does_not_cross_a_bind_mount() {
    let test = Test::new();
    let node = first_node();
    let data = host_directory(&node, &test);
    let pod = test.pod("a", with_volume("emptyDir: {}", ""));
    pod.until_ready();
    // Leave a bind mount inside the emptyDir, as a privileged container with bidirectional propagation can.
    let inside = format!(
        "{}/volumes/kubernetes.io~empty-dir/v/inside",
        pod_directory(&pod)
    );
    node.sh(&format!(
        "cd {data}; mkdir inner {inside}; mount -t tmpfs tmpfs inner; echo kept | tee file >inner/file; mount --rbind . {inside}"
    ));
    pod.delete();
    eventually("the pod to go, or the data", || {
        pod.get().is_null() || !node.exists(&format!("{data}/file"))
    });
    upstream_kubelet_fails("it empties what is mounted inside an emptyDir", || {
        assert_eq!(
            node.sh(&format!("cat {data}/file {data}/inner/file || true")),
            "kept\nkept"
        );
    });
    node.sh(&format!(
        "umount {data}/inner; ! mountpoint -q {inside} || umount {inside}"
    ));
    pod.until_gone();
}

#[test]
fn a_volume_that_cannot_be_unmounted_keeps_its_data_and_its_pod() {
    let test = Test::new();
    let node = first_node();
    let data = host_directory(&node, &test);
    let pod = test.pod(
        "a",
        with_volume(
            create_bound_claim(&test, "data", local_volume_spec("node1", &data)),
            "",
        ),
    );
    pod.sh("echo kept >/v/file");
    let mount = format!(
        "{}/volumes/kubernetes.io~local-volume/{}",
        pod_directory(&pod),
        volume_name(&test, "data")
    );
    let script = format!("cd {mount}; touch busy; exec cat");
    let mut user = node
        .command()
        .args(["sh", "-ec", &script])
        .stdin(Stdio::piped())
        .spawn()
        .expect("a process on the node");
    eventually("the mount to be busy", || {
        node.exists(&format!("{data}/busy"))
    });
    pod.delete();
    upstream_kubelet_fails("it only logs the cause", || {
        let says_busy = || {
            pod.events().iter().any(|event| {
                event["reason"] == "FailedUnmount" && event["message"].text().contains("busy")
            })
        };
        eventually("an event with the cause", says_busy);
    });
    assert!(pod.get().is_object());
    assert_eq!(node.sh(&format!("cat {mount}/file")), "kept");
    user.wait().expect("an end, now that its input is closed");
    pod.until_gone();
    assert_eq!(node.sh(&format!("cat {data}/file")), "kept");
}

#[test]
fn a_driver_that_hangs_or_fails_delays_its_own_pod_only() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let [healthy, stuck] =
        ["healthy", "stuck"].map(|handle| with_volume(driver.create_claim(handle, "", ""), ""));
    let neighbour = test.pod("neighbour", &healthy);
    neighbour.until_ready();
    driver.inject_fault("hold-NodeStageVolume");
    let pod = test.pod("stuck", &stuck);
    driver.wait_for_call("NodeStageVolume", 1);
    let other = test.pod("other", &healthy);
    other.until_ready();
    delete_and_await_cleanup(&other);
    assert_eq!(pod.get().phase(), "Pending");

    // The call that was under way when the pod was deleted succeeds, and must be undone.
    pod.delete();
    driver.clear_fault("hold-NodeStageVolume");
    assert_eq!(
        driver.wait_for_call("NodeUnstageVolume", 0)["volumeId"],
        "stuck"
    );

    pod.until_gone();
    let seen = driver.calls("NodeUnpublishVolume").len();
    driver.inject_fault("fail-NodeUnpublishVolume");
    neighbour.delete();
    driver.wait_for_call("NodeUnpublishVolume", seen + 1);
    holds_for(
        seconds(1),
        "the pod stays while its volume is published",
        || neighbour.get().is_object(),
    );
    driver.clear_fault("fail-NodeUnpublishVolume");
}

#[test]
fn pods_that_were_deleted_while_the_kubelet_was_down_are_cleaned_up() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME]);
    let spec = "containers: [{idle: echo kept >/v/file, volumeMounts: [{name: v, mountPath: /v, subPath: part}]}]";
    let pods = ["whole", "damaged"].map(|name| {
        test.pod(
            name,
            node.spec(with_volume(driver.create_claim(name, "", ""), spec)),
        )
    });
    let directories = pods
        .each_ref()
        .map(|pod| format!("{PODS_DIRECTORY}/{}", pod.until_ready().uid()));
    node.sh("systemctl stop kubelet");
    pods.iter().for_each(|pod| pod.delete_with_grace(0));
    // A power cut can leave these files empty.
    let unmounted = format!("{PODS_DIRECTORY}/11111111-2222-3333-4444-555555555555");
    node.sh(&format!(
        "truncate -s0 {}/volumes/*csi/*/vol_data.json
        mkdir -p {unmounted}/volumes/kubernetes.io~csi/old/mount; touch {unmounted}/volumes/kubernetes.io~csi/old/vol_data.json
        systemctl start kubelet",
        directories[1]
    ));
    eventually("the directory with a whole record to go", || {
        !node.exists(&directories[0])
    });
    upstream_kubelet_fails("it never gets past an empty vol_data.json", || {
        eventually("the other directories to go", || {
            !node.exists(&directories[1]) && !node.exists(&unmounted)
        });
        let lines = node
            .journal("kubelet")
            .lines()
            .filter(|line| line.contains("11111111-2222"))
            .count();
        assert_eq!(lines, 1);
    });
    assert_eq!(
        node.sh(&format!("cat {}/volumes/*/part/file", driver.directory)),
        "kept\nkept"
    );
    if lab::kubelet() == Daemon::Upstream {
        // Skip the driver's final checks. What upstream leaves mounted is removed with the node.
        std::mem::forget(driver);
    }
}

#[test]
fn volumes_pass_unchanged_through_a_crash_and_to_the_other_kubelet() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let driver = CsiDriver::deploy(
        &test,
        &node,
        "volumeLifecycleModes: [Persistent, Ephemeral]",
        &[STAGE_UNSTAGE_VOLUME],
    );
    apply_object(&test, "ConfigMap", "settings", "data: {key: old}");
    let mut volumes = [
        json!({"emptyDir": {}}),
        json!({"emptyDir": {"medium": "Memory"}}),
        json!({"csi": {"driver": driver.name}}),
        driver.create_claim("csi", "", ""),
        create_bound_claim(
            &test,
            "local",
            local_volume_spec(&node.name, &host_directory(&node, &test)),
        ),
    ];
    let mut mounts = vec![json!({"name": "v", "mountPath": "/v"})];
    for (index, volume) in volumes.iter_mut().enumerate() {
        volume["name"] = format!("v{index}").into();
        mounts.push(json!({"name": volume["name"], "mountPath": format!("/whole/{index}")}));
        mounts.push(json!({"name": volume["name"], "mountPath": format!("/part/{index}"), "subPath": "part"}));
    }
    let spec = node.spec(with_volume(
        "configMap: {name: settings}",
        json!({"volumes": volumes, "containers": [{"volumeMounts": mounts}]}),
    ));
    let start = |name| {
        let pod = test.pod(name, &spec);
        pod.sh("for part in /part/*; do printf x >$part/file; done");
        pod
    };
    let state = "cat /whole/*/part/file; stat -c %i /v /whole/*";

    let mut pod = start("first");
    for (round, successor) in [lab::kubelet().other(), lab::kubelet()]
        .into_iter()
        .enumerate()
    {
        let before = pod.sh(state);
        let mounts = mounts_containing(&node, "/var/lib/kubelet/");
        kill_kubelet(&node);
        node.switch_kubelet(successor);
        apply_object(
            &test,
            "ConfigMap",
            "settings",
            json!({"data": {"key": successor.as_str()}}),
        );
        eventually("the new kubelet to refresh the ConfigMap", || {
            pod.patch(
                &json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}})
                    .to_string(),
            );
            pod.sh("cat /v/key") == successor.as_str()
        });
        until_output(&pod, state, &before);
        assert!(before.starts_with("xxxxx"));
        assert_eq!(mounts_containing(&node, "/var/lib/kubelet/"), mounts);
        assert_eq!(pod.get().restarts("main"), 0);
        delete_and_await_cleanup(&pod);
        eventually("the volume to be unstaged", || !driver.is_staged());
        pod = start(["second", "third"][round]);
    }
}
