//! What a CSI driver is asked to do, and when.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{ObjectExt, Test, Throwaway, Value, eventually, holds_for, json, lab, seconds};

use crate::support::{
    apply_object, delete_and_await_cleanup, first_node, pod_directory, trigger_upstream_sync,
    volume_name, with_volume,
};

fn attribute<'a>(request: &'a Value, key: &str) -> &'a str {
    request["volumeContext"][format!("csi.storage.k8s.io/{key}")].text()
}

#[test]
fn a_volume_is_staged_once_and_published_for_each_pod() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(
        &test,
        &node,
        "podInfoOnMount: true",
        &[STAGE_UNSTAGE_VOLUME],
    );
    let [stage_secret, publish_secret] = ["stage", "publish"].map(|name| {
        apply_object(&test, "Secret", name, json!({"stringData": {"for": name}}));
        json!({"name": name, "namespace": test.namespace})
    });
    let source = json!({
        "fsType": "ext4", "volumeAttributes": {"tier": "fast"},
        "nodeStageSecretRef": stage_secret, "nodePublishSecretRef": publish_secret,
    });
    let volume = driver.create_claim("data", source, "mountOptions: [noatime]");
    let first = test.pod(
        "first",
        with_volume(&volume, "securityContext: {fsGroup: 2000}"),
    );
    assert_eq!(
        first.sh("echo shared >/v/file; stat -c %a:%g /v"),
        "2775:2000"
    );

    let stage = driver.wait_for_call("NodeStageVolume", 0);
    let publish = driver.wait_for_call("NodePublishVolume", 0);
    let capability = json!({"mount": {"fsType": "ext4", "mountFlags": ["noatime"]}, "accessMode": {"mode": "SINGLE_NODE_WRITER"}});
    let digest = node.sh("printf data | sha256sum | cut -c-64");
    let staging = format!(
        "/var/lib/kubelet/plugins/kubernetes.io/csi/{}/{digest}/globalmount",
        driver.name
    );
    let expected = json!({
        "volumeId": "data", "stagingTargetPath": staging, "volumeCapability": capability,
        "secrets": {"for": "stage"}, "volumeContext": {"tier": "fast"},
    });
    assert_eq!(stage, expected);
    assert_eq!(
        [&publish["secrets"], &publish["volumeCapability"]],
        [&json!({"for": "publish"}), &capability]
    );
    let target = format!(
        "{}/volumes/kubernetes.io~csi/{}/mount",
        pod_directory(&first),
        volume_name(&test, "data")
    );
    assert_eq!(publish["targetPath"], target);
    let pod_info = [
        "pod.name",
        "pod.namespace",
        "pod.uid",
        "serviceAccount.name",
        "ephemeral",
    ]
    .map(|key| attribute(&publish, key));
    assert_eq!(
        pod_info,
        [
            "first",
            &test.namespace,
            first.get().uid(),
            "default",
            "false"
        ]
    );

    let second = test.pod("second", with_volume(&volume, ""));
    assert_eq!(second.sh("cat /v/file"), "shared");
    delete_and_await_cleanup(&first);
    assert_eq!(
        [
            driver.calls("NodeStageVolume").len(),
            driver.calls("NodeUnstageVolume").len()
        ],
        [1, 0]
    );
    delete_and_await_cleanup(&second);
    eventually("the staging directory to go", || !node.exists(&staging));
    assert_eq!(
        node.sh(&format!("cat {}/volumes/data/file", driver.directory)),
        "shared"
    );
}

#[test]
fn a_volume_is_in_use_from_before_it_is_staged_until_it_is_unstaged() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(
        &test,
        &node,
        "attachRequired: true",
        &[STAGE_UNSTAGE_VOLUME],
    );
    let name = format!("kubernetes.io/csi/{}^data", driver.name);
    let is_in_use = |node: &Value| {
        node["status"]["volumesInUse"]
            .items()
            .iter()
            .any(|each| *each == name)
    };
    let pod = test.pod("a", with_volume(driver.create_claim("data", "", ""), ""));
    node.until("the volume in use", is_in_use);
    holds_for(seconds(2), "no staging before attachment", || {
        driver.calls("NodeStageVolume").is_empty()
    });
    driver.attach();
    pod.until_ready();
    for method in ["NodeStageVolume", "NodePublishVolume"] {
        assert_eq!(
            driver.wait_for_call(method, 0)["publishContext"],
            json!({"lun": "3"})
        );
    }
    driver.inject_fault("hold-NodeUnstageVolume");
    pod.delete();
    driver.wait_for_call("NodeUnstageVolume", 0);
    holds_for(seconds(2), "in use while it is staged", || {
        is_in_use(&node.get())
    });
    driver.clear_fault("hold-NodeUnstageVolume");
    node.until("the volume no longer in use", |node| !is_in_use(node));
}

#[test]
fn an_inline_volume_gets_tokens_and_is_published_again() {
    let test = Test::new();
    let node = first_node();
    let settings = "
        volumeLifecycleModes: [Ephemeral]
        podInfoOnMount: true
        requiresRepublish: true
        tokenRequests: [{audience: vault}]";
    let driver = CsiDriver::deploy(&test, &node, settings, &[STAGE_UNSTAGE_VOLUME]);
    apply_object(&test, "Secret", "keys", "stringData: {key: old}");
    let volume = json!({"csi": {"driver": driver.name, "readOnly": true, "nodePublishSecretRef": {"name": "keys"}}});
    let pod = test.pod("a", with_volume(volume, ""));
    assert!(
        pod.try_sh("main", "touch /v/new")
            .stderr
            .contains("Read-only file system")
    );
    let publish = driver.wait_for_call("NodePublishVolume", 0);
    let digest = node.sh(&format!(
        "printf {}v | sha256sum | cut -c-64",
        pod.get().uid()
    ));
    assert_eq!(
        [&publish["volumeId"], &publish["readonly"]],
        [&json!(format!("csi-{digest}")), &json!(true)]
    );
    assert_eq!(attribute(&publish, "ephemeral"), "true");
    let tokens: Value =
        serde_json::from_str(attribute(&publish, "serviceAccount.tokens")).expect("JSON");
    assert_eq!(tokens["vault"]["token"].text().split('.').count(), 3);
    assert!(tokens["vault"]["expirationTimestamp"].time() > jiff::Timestamp::now());

    apply_object(&test, "Secret", "keys", "stringData: {key: new}");
    eventually("a publication with the new secret", || {
        trigger_upstream_sync(&pod);
        driver.wait_for_call("NodePublishVolume", 0)["secrets"]["key"] == "new"
    });
    assert_eq!(driver.calls("NodeStageVolume").len(), 0);
}

#[test]
fn tokens_are_in_either_the_secrets_or_the_volume_context() {
    let test = Test::new();
    let node = first_node();
    let mut settings =
        json!({"volumeLifecycleModes": ["Ephemeral"], "tokenRequests": [{"audience": "vault"}]});
    // The API server of 1.34 refuses the field, so there this checks the default.
    let [with_tokens, without_tokens] = if lab::env_value("MINOR_VERSION") == "1.34" {
        ["volumeContext", "secrets"]
    } else {
        settings["serviceAccountTokenInSecrets"] = true.into();
        ["secrets", "volumeContext"]
    };
    let driver = CsiDriver::deploy(&test, &node, &settings.to_string(), &[]);
    apply_object(&test, "Secret", "keys", "stringData: {key: kept}");
    let volume = json!({"csi": {"driver": driver.name, "nodePublishSecretRef": {"name": "keys"}}});
    test.pod("a", with_volume(volume, ""));
    let publish = driver.wait_for_call("NodePublishVolume", 0);
    let key = "csi.storage.k8s.io/serviceAccount.tokens";
    let tokens: Value = serde_json::from_str(publish[with_tokens][key].text()).expect("JSON");
    assert_eq!(tokens["vault"]["token"].text().split('.').count(), 3);
    assert_eq!(publish[without_tokens][key], Value::Null);
    assert_eq!(publish["secrets"]["key"], "kept");
}

#[test]
fn without_the_attach_controller_only_volumes_that_need_no_attachment_are_mounted() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let annotation = |node: &Value| {
        node["metadata"]["annotations"]["volumes.kubernetes.io/controller-managed-attach-detach"]
            .clone()
    };
    assert_eq!(annotation(&node.get()), "true");
    node.reconfigure_kubelet("enableControllerAttachDetach: false");
    node.until("the annotation to go", |node| annotation(node).is_null());

    let other_test = Test::new();
    let attaching = CsiDriver::deploy(&test, &node, "attachRequired: true", &[]);
    let plain = CsiDriver::deploy(&other_test, &node, "", &[]);
    let spec = |driver: &CsiDriver| node.spec(with_volume(driver.create_claim("data", "", ""), ""));
    let waiting = test.pod("a", spec(&attaching));
    other_test.pod("a", spec(&plain)).until_ready();
    waiting.until_event(
        "FailedAttachVolume",
        "attaching volumes from the kubelet is not supported",
    );
    assert_eq!(attaching.calls("NodePublishVolume").len(), 0);
}

#[test]
fn a_driver_serves_inline_volumes_only_with_the_ephemeral_lifecycle_mode() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[]);
    test.pod(
        "a",
        with_volume(json!({"csi": {"driver": driver.name}}), ""),
    )
    .until_event("FailedMount", r#"volume mode "Ephemeral""#);
    assert_eq!(driver.calls("NodePublishVolume").len(), 0);
}

#[test]
fn fs_group_follows_the_drivers_policy_and_capability() {
    let group_with = |settings, capabilities: &[&str]| {
        let test = Test::new();
        let node = first_node();
        let driver = CsiDriver::deploy(&test, &node, settings, capabilities);
        let pod = test.pod(
            "a",
            with_volume(
                driver.create_claim("data", "", ""),
                "securityContext: {fsGroup: 2000}",
            ),
        );
        let applied = pod.sh("stat -c %g /v");
        [
            applied,
            driver.wait_for_call("NodePublishVolume", 0)["volumeCapability"]["mount"]["volumeMountGroup"].text().into(),
        ]
    };
    assert_eq!(group_with("fsGroupPolicy: File", &[]), ["2000", ""]);
    assert_eq!(group_with("fsGroupPolicy: None", &[]), ["0", ""]);
    assert_eq!(
        group_with("fsGroupPolicy: File", &["VOLUME_MOUNT_GROUP"]),
        ["0", "2000"]
    );
}

#[test]
fn a_node_without_selinux_asks_for_no_context_mount() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "seLinuxMount: true", &[STAGE_UNSTAGE_VOLUME]);
    let volume = driver.create_claim("data", "", "accessModes: [ReadWriteOncePod]");
    let spec = "securityContext: {seLinuxOptions: {level: 's0:c1,c2'}}";
    test.pod("a", with_volume(volume, spec)).until_ready();
    for method in ["NodeStageVolume", "NodePublishVolume"] {
        let request = driver.wait_for_call(method, 0);
        assert_eq!(request["volumeCapability"]["mount"], json!({}));
    }
}

#[test]
fn a_read_write_once_pod_volume_has_one_pod_at_a_time() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(
        &test,
        &node,
        "",
        &[STAGE_UNSTAGE_VOLUME, "SINGLE_NODE_MULTI_WRITER"],
    );
    let volume = driver.create_claim("data", "", "accessModes: [ReadWriteOncePod]");
    let first = test.pod("first", with_volume(&volume, ""));
    first.until_ready();
    let second = test.pod("second", with_volume(&volume, ""));
    second.until_event(
        "FailedMount",
        "ReadWriteOncePod access mode and is already in use by another pod",
    );
    let [publish] = &driver.calls("NodePublishVolume")[..] else {
        panic!("published twice")
    };
    assert_eq!(
        publish["volumeCapability"]["accessMode"]["mode"],
        "SINGLE_NODE_SINGLE_WRITER"
    );
    first.delete();
    second.until_ready();
}

#[test]
fn a_mounted_volume_is_expanded() {
    let test = Test::new();
    let node = first_node();
    let driver = CsiDriver::deploy(&test, &node, "", &[STAGE_UNSTAGE_VOLUME, "EXPAND_VOLUME"]);
    test.apply("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: $NAMESPACE}, provisioner: $NAMESPACE, allowVolumeExpansion: true}");
    apply_object(&test, "Secret", "keys", "stringData: {for: expand}");
    let source = json!({"nodeExpandSecretRef": {"name": "keys", "namespace": test.namespace}});
    let pod = test.pod(
        "a",
        with_volume(
            driver.create_claim("data", source, json!({"storageClassName": test.namespace})),
            "",
        ),
    );
    pod.until_ready();

    // Request the expansion as a user would, and update the objects as the external resizer would.
    let name = volume_name(&test, "data");
    test.patch(
        "PersistentVolumeClaim",
        &name,
        "spec: {resources: {requests: {storage: 2Gi}}}",
    );
    // The resizer sets this first. Without it, a kubelet that saw the larger volume would expand it at once.
    let in_progress = "
        status:
          allocatedResources: {storage: 2Gi}
          allocatedResourceStatuses: {storage: ControllerResizeInProgress}";
    test.patch(
        "PersistentVolumeClaim",
        &format!("{name}/status"),
        in_progress,
    );
    test.patch(
        "PersistentVolume",
        &name,
        "spec: {capacity: {storage: 2Gi}}",
    );
    let pending = "
        status:
          allocatedResources: {storage: 2Gi}
          allocatedResourceStatuses: {storage: NodeResizePending}
          conditions: [{type: FileSystemResizePending, status: 'True'}]";
    test.patch("PersistentVolumeClaim", &format!("{name}/status"), pending);
    // Nodes may not watch claims. Both kubelets look once a minute, or when the pod changes.
    pod.patch("metadata: {annotations: {look: now}}");

    let claim = test.until("PersistentVolumeClaim", &name, "the new size", |claim| {
        claim["status"]["capacity"]["storage"] == "2Gi"
    });
    assert_eq!(
        [
            &claim["status"]["conditions"],
            &claim["status"]["allocatedResourceStatuses"]
        ],
        [&Value::Null; 2]
    );
    let expand = driver.wait_for_call("NodeExpandVolume", 0);
    let publish = driver.wait_for_call("NodePublishVolume", 0);
    assert_eq!(
        [
            &expand["capacityRange"]["requiredBytes"],
            &expand["secrets"]["for"]
        ],
        ["2147483648", "expand"]
    );
    assert_eq!(
        [&expand["volumePath"], &expand["stagingTargetPath"]],
        [&publish["targetPath"], &publish["stagingTargetPath"]]
    );
    pod.until_event("FileSystemResizeSuccessful", "");
    eventually("the claim's event", || {
        let events = blackbox::api::list("Event", &test.namespace, "");
        events.iter().any(|event| {
            event["involvedObject"]["name"] == *name
                && event["reason"] == "FileSystemResizeSuccessful"
        })
    });
}
