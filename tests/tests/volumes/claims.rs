//! Claims on folders of the node, and the kinds that are refused.

use blackbox::{Test, View, eventually, json, upstream_kubelet_fails};

use crate::support::{
    claim, first_node, host_folder, host_path, local, merged, mounting, remove, volume_name,
};

#[test]
fn a_host_path_claim_keeps_its_data_and_can_be_read_only() {
    let test = Test::new();
    let node = first_node();
    let mut volume = claim(&test, "data", host_path(&host_folder(&node, &test)));
    let writer = test.pod("writer", mounting(&volume, ""));
    writer.sh("echo kept >/v/file");
    remove(&writer);
    volume["persistentVolumeClaim"]["readOnly"] = true.into();
    test.patch(
        "PersistentVolume",
        &volume_name(&test, "data"),
        "metadata: {annotations: {pv.beta.kubernetes.io/gid: '777'}}",
    );
    let reader = test.pod("reader", mounting(&volume, ""));
    assert_eq!(reader.sh("cat /v/file; id -G"), "kept\n0 777");
    assert!(
        reader
            .try_sh("main", "touch /v/new")
            .stderr
            .contains("Read-only file system")
    );
}

#[test]
fn a_local_folder_gets_its_options_and_its_group() {
    let test = Test::new();
    let node = first_node();
    let folder = host_folder(&node, &test);
    node.sh(&format!("install -m600 /dev/null {folder}/file"));
    let volume = claim(
        &test,
        "data",
        merged(local("node1", &folder), "mountOptions: [noexec]"),
    );
    let state_under = |policy: &str| {
        let spec = json!({"securityContext": {"fsGroup": 2000, "fsGroupChangePolicy": policy}});
        let pod = test.pod(&policy.to_lowercase(), mounting(&volume, spec));
        let state = pod.sh("stat -c %a:%g /v /v/file | xargs; grep -c ' /v .*noexec' /proc/mounts; chmod 600 /v/file");
        remove(&pod);
        state
    };
    assert_eq!(state_under("OnRootMismatch"), "2775:2000 660:2000\n1");
    assert_eq!(state_under("OnRootMismatch"), "2775:2000 600:2000\n1");
    assert_eq!(state_under("Always"), "2775:2000 660:2000\n1");
    assert!(node.exists(&format!("{folder}/file")));
}

#[test]
fn pods_that_arrive_together_both_find_a_local_folder_given_to_their_group() {
    let test = Test::new();
    let node = first_node();
    let folder = host_folder(&node, &test);
    node.sh(&format!("cd {folder}; seq 30000 | xargs touch"));
    let volume = claim(&test, "data", local("node1", &folder));
    let spec = "{restartPolicy: Never, securityContext: {fsGroup: 2000}, containers: [{sh: 'test $(stat -c %g /v /v/$(ls -U /v | tail -n 1) | sort -u) = 2000'}]}";
    for pod in ["a", "b"].map(|name| test.pod(name, mounting(&volume, spec))) {
        pod.until_phase("Succeeded");
    }
}

#[test]
fn a_local_volume_of_another_node_is_not_mounted() {
    let test = Test::new();
    let volume = claim(
        &test,
        "data",
        local("elsewhere", &host_folder(&first_node(), &test)),
    );
    let pod = test.pod("a", mounting(volume, ""));
    pod.until_event("FailedMount", "odeAffinity");
    assert_eq!(pod.get().phase(), "Pending");
}

#[test]
fn a_generic_ephemeral_volume_uses_only_the_claim_made_for_its_pod() {
    let test = Test::new();
    let folder = host_folder(&first_node(), &test);
    let name = volume_name(&test, "data");
    let fields = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": name});
    let spec = merged(
        merged(fields.clone(), "capacity: {storage: 1Gi}"),
        host_path(&folder),
    );
    test.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
    let spec = merged(fields, "resources: {requests: {storage: 1Gi}}");
    let volume = json!({"ephemeral": {"volumeClaimTemplate": {"spec": spec}}});
    test.pod("owner", mounting(&volume, "")).sh("touch /v/mark");
    assert!(first_node().exists(&format!("{folder}/mark")));

    let taken = claim(&test, "v", host_path(&folder));
    let stranger = test.pod(&test.namespace, mounting(&volume, ""));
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
    let inline = test.pod("inline", mounting(source, ""));
    let claimed = test.pod("claimed", mounting(claim(&test, "data", source), ""));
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
        mounting("gitRepo: {repository: /var/lib/kubelet}", ""),
    );
    eventually("a refusal", || {
        pod.events().iter().any(|event| {
            event["type"] == "Warning" && event["message"].text().to_lowercase().contains("git")
        })
    });
    assert!(!pod.history().iter().any(|pod| pod.running("main")));
}
