//! Claims on `hostPath` and `local` PersistentVolumes, and the volume types that are refused.

use blackbox::storage::mounts_containing;
use blackbox::{ObjectExt, Test, eventually, json, upstream_kubelet_fails};

use crate::support::{
    create_bound_claim, delete_and_await_cleanup, first_node, host_directory, host_path,
    local_volume_spec, merged, volume_name, with_volume,
};

#[test]
fn a_host_path_claim_keeps_its_data_and_can_be_read_only() {
    let test = Test::new();
    let node = first_node();
    let mut volume = create_bound_claim(&test, "data", host_path(&host_directory(&node, &test)));
    let writer = test.pod("writer", with_volume(&volume, ""));
    writer.sh("echo kept >/v/file");
    delete_and_await_cleanup(&writer);
    volume["persistentVolumeClaim"]["readOnly"] = true.into();
    test.patch(
        "PersistentVolume",
        &volume_name(&test, "data"),
        "metadata: {annotations: {pv.beta.kubernetes.io/gid: '777'}}",
    );
    let reader = test.pod("reader", with_volume(&volume, ""));
    assert_eq!(reader.sh("cat /v/file; id -G"), "kept\n0 777");
    let answer = reader.sh("touch /v/new 2>&1; ls /v");
    assert_eq!(answer, "touch: /v/new: Read-only file system\nfile");
}

#[test]
fn a_local_volume_gets_its_mount_options_and_fs_group() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!("install -m600 /dev/null {directory}/file"));
    let volume = create_bound_claim(
        &test,
        "data",
        merged(
            local_volume_spec("node1", &directory),
            "mountOptions: [noexec]",
        ),
    );
    // crun drops the option when it binds the node's mount into the container, under either kubelet.
    let is_crun = node.has_crun();
    let state_under = |policy: &str| {
        let spec = json!({"securityContext": {"fsGroup": 2000, "fsGroupChangePolicy": policy}});
        let pod = test.pod(&policy.to_lowercase(), with_volume(&volume, spec));
        let state = pod.sh("stat -c %a:%g /v /v/file | xargs; chmod 600 /v/file");
        let on_node = mounts_containing(&node, pod.get().uid());
        let in_pod = pod.sh("grep ' /v ' /proc/mounts");
        assert!(
            on_node
                .iter()
                .any(|mount| mount.contains("local-volume") && mount.contains("noexec")),
            "{on_node:?}"
        );
        assert!(is_crun || in_pod.contains("noexec"), "{in_pod}");
        delete_and_await_cleanup(&pod);
        state
    };
    assert_eq!(state_under("OnRootMismatch"), "2775:2000 660:2000");
    assert_eq!(state_under("OnRootMismatch"), "2775:2000 600:2000");
    assert_eq!(state_under("Always"), "2775:2000 660:2000");
    assert!(node.exists(&format!("{directory}/file")));
}

#[test]
fn pods_that_arrive_together_both_wait_for_fs_group_on_a_local_volume() {
    let test = Test::new();
    let node = first_node();
    let directory = host_directory(&node, &test);
    node.sh(&format!("cd {directory}; seq 30000 | xargs touch"));
    let volume = create_bound_claim(&test, "data", local_volume_spec("node1", &directory));
    let spec = "{restartPolicy: Never, securityContext: {fsGroup: 2000}, containers: [{sh: 'test $(stat -c %g /v /v/$(ls -U /v | tail -n 1) | sort -u) = 2000'}]}";
    for pod in ["a", "b"].map(|name| test.pod(name, with_volume(&volume, spec))) {
        pod.until_phase("Succeeded");
    }
}

#[test]
fn a_local_volume_of_another_node_is_not_mounted() {
    let test = Test::new();
    let volume = create_bound_claim(
        &test,
        "data",
        local_volume_spec("elsewhere", &host_directory(&first_node(), &test)),
    );
    let pod = test.pod("a", with_volume(volume, ""));
    pod.until_event("FailedMount", "odeAffinity");
    assert_eq!(pod.get().phase(), "Pending");
}

#[test]
fn a_generic_ephemeral_volume_uses_only_the_claim_made_for_its_pod() {
    let test = Test::new();
    let directory = host_directory(&first_node(), &test);
    let name = volume_name(&test, "data");
    let fields = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": name});
    let spec = merged(
        merged(fields.clone(), "capacity: {storage: 1Gi}"),
        host_path(&directory),
    );
    test.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
    let spec = merged(fields, "resources: {requests: {storage: 1Gi}}");
    let volume = json!({"ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
    test.pod("owner", with_volume(&volume, ""))
        .sh("touch /v/mark");
    assert!(first_node().exists(&format!("{directory}/mark")));

    let taken = create_bound_claim(&test, "v", host_path(&directory));
    let stranger = test.pod(&test.namespace, with_volume(&volume, ""));
    assert_eq!(
        taken["persistentVolumeClaim"]["claimName"],
        format!("{}-v", stranger.name)
    );
    stranger.until_event("FailedMount", "was not created for");
    assert_eq!(stranger.get().phase(), "Pending");
}

#[test]
fn other_kinds_are_refused_with_the_driver_to_use() {
    let test = Test::new();
    let source = "cephfs: {monitors: [monitor.invalid]}";
    let inline = test.pod("inline", with_volume(source, ""));
    let claimed = test.pod(
        "claimed",
        with_volume(create_bound_claim(&test, "data", source), ""),
    );
    upstream_kubelet_fails("it leaves such pods pending, and names no driver", || {
        eventually("a refusal", || {
            inline.get()["status"]["reason"] == "UnsupportedField"
        });
        assert_eq!(inline.get().phase(), "Pending");
        let message = inline.get()["status"]["message"].text().to_owned();
        assert!(
            message.contains("spec.volumes[v].cephfs") && message.contains("cephfs.csi.ceph.com"),
            "{message}"
        );
        claimed.until_event(
            "FailedMount",
            "spec.cephfs is not supported by kubelet-rs: use the CSI driver cephfs.csi.ceph.com",
        );
    });
}

#[test]
fn a_git_repository_is_never_cloned() {
    let test = Test::new();
    let pod = test.pod(
        "git",
        with_volume("gitRepo: {repository: /var/lib/kubelet}", ""),
    );
    eventually("a refusal", || {
        pod.events().iter().any(|event| {
            event["type"] == "Warning" && event["message"].text().to_lowercase().contains("git")
        })
    });
    assert!(!pod.history().iter().any(|pod| pod.is_running("main")));
}
