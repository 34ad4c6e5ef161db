//! The volume types that are not supported, and what to use instead of each.

use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use self::Replacement::{Advice, Driver, Migrated};
use super::references::is_used;

enum Replacement {
    /// CSI migration replaces the type with this driver.
    Migrated(&'static str),
    Driver(&'static str),
    Advice(&'static str),
}

const UNSUPPORTED: [(&str, Replacement); 21] = [
    ("awsElasticBlockStore", Migrated("ebs.csi.aws.com")),
    ("azureDisk", Migrated("disk.csi.azure.com")),
    ("azureFile", Migrated("file.csi.azure.com")),
    ("cinder", Migrated("cinder.csi.openstack.org")),
    ("gcePersistentDisk", Migrated("pd.csi.storage.gke.io")),
    ("portworxVolume", Migrated("pxd.portworx.com")),
    ("vsphereVolume", Migrated("csi.vsphere.vmware.com")),
    ("cephfs", Driver("cephfs.csi.ceph.com")),
    ("iscsi", Driver("iscsi.csi.k8s.io")),
    ("photonPersistentDisk", Driver("csi.vsphere.vmware.com")),
    ("quobyte", Driver("csi.quobyte.com")),
    ("rbd", Driver("rbd.csi.ceph.com")),
    ("scaleIO", Driver("csi-vxflexos.dellemc.com")),
    ("storageos", Driver("csi.storageos.com")),
    ("fc", Advice("use the CSI driver of the storage array")),
    (
        "flexVolume",
        Advice("use the CSI driver that replaces the FlexVolume driver"),
    ),
    (
        "flocker",
        Advice("Flocker is discontinued and has no CSI driver"),
    ),
    (
        "glusterfs",
        Advice("use a CSI driver for Gluster, or export the volume over NFS"),
    ),
    (
        "gitRepo",
        Advice("clone into an emptyDir from an init container"),
    ),
    (
        "podCertificate",
        Advice("use a Secret, or a CSI driver that issues certificates"),
    ),
    (
        "clusterTrustBundle",
        Advice("put the certificates into a ConfigMap"),
    ),
];

/// Why the pod cannot run on this node, if a container uses a volume of an unsupported type.
pub(crate) fn unsupported_volume_in_pod(pod: &Pod) -> Option<String> {
    pod.spec
        .as_ref()?
        .volumes
        .iter()
        .flatten()
        .filter(|volume| is_used(pod, &volume.name))
        .find_map(|volume| {
            let field = format!("spec.volumes[{}]", volume.name);
            let mut sources = volume
                .projected
                .iter()
                .flat_map(|projected| projected.sources.iter().flatten());
            unsupported_volume_type(&field, volume).or_else(|| {
                sources.find_map(|source| {
                    unsupported_volume_type(&format!("{field}.projected"), source)
                })
            })
        })
}

/// Checks a `Volume`, a `VolumeProjection` or a `PersistentVolumeSpec`, which all use the same field name for each
/// type.
pub(crate) fn unsupported_volume_type(field: &str, source: &impl Serialize) -> Option<String> {
    let source = serde_json::to_value(source).ok()?;
    let (volume_type, replacement) = UNSUPPORTED
        .iter()
        .find(|(volume_type, _)| source.get(volume_type).is_some())?;
    let advice = match replacement {
        Migrated(driver) => format!(
            "Kubernetes migrates this kind to the CSI driver {driver}; name that driver in a PersistentVolume's spec.csi"
        ),
        Driver(driver) => format!("use the CSI driver {driver}"),
        Advice(advice) => (*advice).to_owned(),
    };
    Some(format!(
        "{field}.{volume_type} is not supported by kubelet-rs: {advice}"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refusal_of(volume: Value) -> Option<String> {
        let container = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/v"}]});
        let unused = json!({"name": "unused", "gitRepo": {"repository": "x"}});
        let pod = json!({"spec": {"containers": [container], "volumes": [unused, volume]}});
        unsupported_volume_in_pod(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn a_refusal_names_the_field_and_the_driver() {
        let message =
            refusal_of(json!({"name": "data", "gcePersistentDisk": {"pdName": "x"}})).unwrap();
        assert!(
            message.starts_with("spec.volumes[data].gcePersistentDisk "),
            "{message}"
        );
        assert!(
            message.contains("migrates this kind to the CSI driver pd.csi.storage.gke.io"),
            "{message}"
        );

        let sources = json!([{"secret": {"name": "x"}}, {"clusterTrustBundle": {"path": "x"}}]);
        let message = refusal_of(json!({"name": "ca", "projected": {"sources": sources}})).unwrap();
        assert!(
            message.starts_with("spec.volumes[ca].projected.clusterTrustBundle "),
            "{message}"
        );

        assert_eq!(refusal_of(json!({"name": "scratch", "emptyDir": {}})), None);
    }
}
