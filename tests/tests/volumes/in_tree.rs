//! In-tree cloud volumes, which are handed to CSI drivers. The test driver stands in for each of those.

use std::collections::BTreeSet;

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{Node, ObjectExt, Pod, Test, Throwaway, Value, api, eventually, json, lab};

use crate::support::{
    apply_object, create_bound_claim, delete_and_await_cleanup, mounts_containing, volume_name,
    with_volume,
};

const AZURE_DISKS: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks";
const AZURE_SECRET: &str = "azure-storage-account-acme-secret";

/// Each kind's driver, source and handle. `$ID` is `inline` or `claimed`.
fn kinds() -> [(&'static str, String, String); 7] {
    [
        (
            "ebs.csi.aws.com",
            "awsElasticBlockStore: {volumeID: 'aws://zone/vol-$ID', fsType: ext4, partition: 1}",
            "vol-$ID",
        ),
        (
            "disk.csi.azure.com",
            "azureDisk: {diskName: $ID, diskURI: DISKS/$ID, kind: Managed}",
            "DISKS/$ID",
        ),
        (
            "file.csi.azure.com",
            "azureFile: {shareName: $ID, secretName: SECRET}",
            "#acme#$ID#VOLUME#NAMESPACE",
        ),
        (
            "cinder.csi.openstack.org",
            "cinder: {volumeID: $ID, fsType: xfs}",
            "$ID",
        ),
        (
            "pd.csi.storage.gke.io",
            "gcePersistentDisk: {pdName: $ID}",
            "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/$ID",
        ),
        ("pxd.portworx.com", "portworxVolume: {volumeID: $ID}", "$ID"),
        (
            "csi.vsphere.vmware.com",
            "vsphereVolume: {volumePath: '[store] disks/$ID.vmdk'}",
            "[store] disks/$ID.vmdk",
        ),
    ]
    .map(|(driver, source, handle)| {
        let fill = |text: &str| {
            text.replace("DISKS", AZURE_DISKS)
                .replace("SECRET", AZURE_SECRET)
        };
        (driver, fill(source), fill(handle))
    })
}

/// A pod with the source inline at `/v` and through a claim at `/claimed`, and a `subPath` of the former.
fn create_pod(test: &Test, node: &Node, source: &str) -> Pod {
    apply_object(test, "Secret", AZURE_SECRET, "stringData: {key: value}");
    let mut claim = create_bound_claim(test, "data", source.replace("$ID", "claimed"));
    claim["name"] = "claimed".into();
    let mounts = json!([
        {"name": "v", "mountPath": "/v"},
        {"name": "v", "mountPath": "/part", "subPath": "part"},
        {"name": "claimed", "mountPath": "/claimed"},
    ]);
    let spec = json!({"containers": [{"volumeMounts": mounts}], "volumes": [claim]});
    let inline = source.replace("$ID", "inline");
    test.pod("a", node.spec(with_volume(inline, spec)))
}

/// Marks the node's VolumeAttachments as attached, as the external attachers would. The controller has named them.
fn attach_all(test: &Test, node: &Node, count: usize) {
    eventually("all volumes to be attached", || {
        let mut attachments = api::list("VolumeAttachment", "", "");
        attachments.retain(|each| each["spec"]["nodeName"] == *node.name);
        for each in attachments
            .iter()
            .filter(|each| each["status"]["attached"] != true)
        {
            test.patch(
                "VolumeAttachment",
                &format!("{}/status", each.name()),
                "status: {attached: true}",
            );
        }
        attachments.len() == count
    });
}

fn distinct_calls(driver: &CsiDriver, method: &str) -> BTreeSet<String> {
    driver.calls(method).iter().map(Value::to_string).collect()
}

/// Waits until the new kubelet has published both volumes of each driver, which it does to adopt them.
fn switch_and_check(node: &Node, kubelet: lab::Daemon, drivers: &[CsiDriver]) {
    let seen: Vec<_> = drivers
        .iter()
        .map(|driver| driver.calls("NodePublishVolume").len())
        .collect();
    node.switch_kubelet(kubelet);
    for (driver, seen) in drivers.iter().zip(seen) {
        driver.wait_for_call("NodePublishVolume", seen + 1);
        for method in ["NodeStageVolume", "NodePublishVolume"] {
            let calls = distinct_calls(driver, method);
            assert_eq!(calls.len(), 2, "the kubelets' calls differ: {calls:#?}");
        }
        for method in ["NodeUnpublishVolume", "NodeUnstageVolume"] {
            assert_eq!(driver.calls(method), [Value::Null; 0]);
        }
    }
}

#[test]
fn each_kind_is_mounted_by_its_driver_and_stays_mounted_through_a_switch() {
    let node = Throwaway::ready("");
    let kinds = kinds();
    let tests = kinds.each_ref().map(|_| Test::new());
    let mut drivers = Vec::new();
    let mut pods = Vec::new();
    let mut names_in_use = BTreeSet::new();
    for ((name, source, handle), test) in kinds.iter().zip(&tests) {
        let driver = CsiDriver::create_named(test, &node, name, "attachRequired: true");
        driver.start(&[STAGE_UNSTAGE_VOLUME]);
        drivers.push(driver);
        pods.push(create_pod(test, &node, source));
        for (id, volume) in [("inline", "v"), ("claimed", &volume_name(test, "data"))] {
            let handle = handle
                .replace("$ID", id)
                .replace("VOLUME", volume)
                .replace("NAMESPACE", &test.namespace);
            names_in_use.insert(format!("kubernetes.io/csi/{name}^{handle}"));
        }
    }
    attach_all(&tests[0], &node, names_in_use.len());
    for pod in &pods {
        assert_eq!(
            pod.sh("echo a >/part/file; touch /claimed/file; cat /v/part/file"),
            "a"
        );
    }
    let in_use = node.get()["status"]["volumesInUse"].clone();
    assert_eq!(in_use, json!(names_in_use));
    let migrated_plugins = || {
        tests[0].get("CSINode", &node.name)["metadata"]["annotations"]["storage.alpha.kubernetes.io/migrated-plugins"].clone()
    };
    let announced = migrated_plugins();
    assert_eq!(announced.text().split(',').count(), kinds.len());

    switch_and_check(&node, lab::kubelet().other(), &drivers);
    assert_eq!(migrated_plugins(), announced);
    // The first two include the kind whose name has slashes, and so has nested directories for its `subPath`.
    let (removed_by_other, kept) = pods.split_at(2);
    let uids: Vec<_> = removed_by_other
        .iter()
        .map(|pod| pod.get().uid().to_owned())
        .collect();
    removed_by_other.iter().for_each(Pod::delete);
    for (pod, driver) in removed_by_other.iter().zip(&drivers) {
        pod.until_gone();
        eventually("the volumes to be unstaged", || !driver.is_staged());
    }
    for uid in uids {
        assert_eq!(mounts_containing(&node, &uid), [""; 0]);
    }

    switch_and_check(&node, lab::kubelet(), &drivers[2..]);
    for pod in kept {
        assert_eq!(pod.sh("cat /part/file"), "a");
        assert_eq!(pod.get().restarts("main"), 0);
    }
    delete_and_await_cleanup(&kept[4]);
}
