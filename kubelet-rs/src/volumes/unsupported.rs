//! What is not supported in volumes, and what to use instead.

use k8s_openapi::api::core::v1::{PersistentVolumeSpec, Pod, Volume, VolumeProjection};

use super::kind::{PersistentKind, UnsupportedKind, VolumeKind};
use super::references::{is_used, mounts_by_container};
use crate::spec::{PodExt, UNKNOWN_FIELDS_ANNOTATION};

/// Why the pod cannot run on this node, if a container uses a volume or a mount option that is not supported.
pub(crate) fn unsupported_volume_in_pod(pod: &Pod) -> Option<String> {
    let volumes = pod.spec.as_ref()?.volumes.iter().flatten();
    volumes
        .filter(|volume| is_used(pod, &volume.name))
        .find_map(|volume| supported_kind(pod, volume).err())
        .or_else(|| unsupported_mount(pod))
}

/// `field` names the spec in the message.
pub(crate) fn unsupported_persistent_volume(
    field: &str,
    spec: &PersistentVolumeSpec,
) -> Option<String> {
    Some(refusal(field, PersistentKind::of(spec).err()?))
}

/// The error says why the volume is refused.
pub(super) fn supported_kind<'a>(pod: &Pod, volume: &'a Volume) -> Result<VolumeKind<'a>, String> {
    let field = || format!("spec.volumes[{}]", volume.name);
    let kind = VolumeKind::of(volume).map_err(|kind| refusal(&field(), kind))?;
    if let Some(index) = unknown_projection(pod, &volume.name) {
        let field = format!("{}.projected.sources[{index}]", field());
        return Err(refusal(&field, UnsupportedKind::Unknown));
    }
    Ok(kind)
}

/// The index of a `projected` source of an unknown kind. Once decoded it is empty, but so is one that the API server
/// has cleared because its gate is off, and that must be skipped.
fn unknown_projection(pod: &Pod, volume: &str) -> Option<usize> {
    let unknown_fields = pod.annotation(UNKNOWN_FIELDS_ANNOTATION)?;
    let mut volumes = pod.pod_spec().volumes.iter().flatten().enumerate();
    let (volume_index, volume) = volumes.find(|(_, other)| other.name == volume)?;
    let mut sources = volume
        .projected
        .as_ref()?
        .sources
        .iter()
        .flatten()
        .enumerate();
    sources.position(|(index, source)| {
        let path = format!("spec.volumes.{volume_index}.projected.sources.{index}.");
        *source == VolumeProjection::default() && unknown_fields.contains(&path)
    })
}

fn unsupported_mount(pod: &Pod) -> Option<String> {
    let mut mounts = mounts_by_container(pod).flatten();
    let mount = mounts.find(|mount| mount.bind_mount_options.iter().flatten().next().is_some())?;
    Some(format!(
        "volumeMounts[{}].bindMountOptions is not supported by kubelet-rs",
        mount.name
    ))
}

pub(super) fn refusal(field: &str, kind: UnsupportedKind) -> String {
    let driver = |name| format!("use the CSI driver {name}");
    let (name, advice) = match kind {
        UnsupportedKind::Unknown => {
            return format!("{field} has no source of a kind that kubelet-rs knows");
        }
        UnsupportedKind::Several => return format!("{field} has more than one source"),
        UnsupportedKind::Cephfs => ("cephfs", driver("cephfs.csi.ceph.com")),
        UnsupportedKind::Iscsi => ("iscsi", driver("iscsi.csi.k8s.io")),
        UnsupportedKind::PhotonPersistentDisk => {
            ("photonPersistentDisk", driver("csi.vsphere.vmware.com"))
        }
        UnsupportedKind::Quobyte => ("quobyte", driver("csi.quobyte.com")),
        UnsupportedKind::Rbd => ("rbd", driver("rbd.csi.ceph.com")),
        UnsupportedKind::ScaleIo => ("scaleIO", driver("csi-vxflexos.dellemc.com")),
        UnsupportedKind::Storageos => ("storageos", driver("csi.storageos.com")),
        UnsupportedKind::Fc => ("fc", driver("of the storage array")),
        UnsupportedKind::FlexVolume => {
            ("flexVolume", driver("that replaces the FlexVolume driver"))
        }
        UnsupportedKind::Flocker => (
            "flocker",
            "Flocker is discontinued and has no CSI driver".to_owned(),
        ),
        UnsupportedKind::Glusterfs => (
            "glusterfs",
            "use a CSI driver for Gluster, or export the volume over NFS".to_owned(),
        ),
        UnsupportedKind::GitRepo => (
            "gitRepo",
            "clone into an emptyDir from an init container".to_owned(),
        ),
    };
    format!("{field}.{name} is not supported by kubelet-rs: {advice}")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refusal_of(volume: Value) -> Option<String> {
        let container = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/v"}]});
        let unused = json!({"name": "unused", "gitRepo": {"repository": "x"}});
        let annotations =
            json!({UNKNOWN_FIELDS_ANNOTATION: "spec.volumes.1.projected.sources.1.ticket"});
        let spec = json!({"containers": [container], "volumes": [unused, volume]});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
        unsupported_volume_in_pod(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn a_refusal_names_the_field_and_the_driver() {
        assert_eq!(
            refusal_of(json!({"name": "data", "rbd": {}})).unwrap(),
            "spec.volumes[data].rbd is not supported by kubelet-rs: use the CSI driver rbd.csi.ceph.com"
        );
        assert_eq!(refusal_of(json!({"name": "scratch", "emptyDir": {}})), None);
    }

    #[test]
    fn a_kind_of_a_later_release_is_refused() {
        assert_eq!(
            refusal_of(json!({"name": "data", "tape": {}})).unwrap(),
            "spec.volumes[data] has no source of a kind that kubelet-rs knows"
        );
        let sources = json!([{"secret": {"name": "x"}}, {"ticket": {"path": "x"}}]);
        assert_eq!(
            refusal_of(json!({"name": "all", "projected": {"sources": sources}})).unwrap(),
            "spec.volumes[all].projected.sources[1] has no source of a kind that kubelet-rs knows"
        );
        assert_eq!(
            refusal_of(json!({"name": "all", "projected": {"sources": [{}]}})),
            None
        );
        let spec = serde_json::from_value(json!({"tape": {}})).unwrap();
        assert_eq!(
            unsupported_persistent_volume("spec", &spec).unwrap(),
            "spec has no source of a kind that kubelet-rs knows"
        );
    }

    #[test]
    fn a_second_source_is_not_dropped() {
        let volume = json!({"name": "data", "emptyDir": {}, "hostPath": {"path": "/"}});
        assert_eq!(
            refusal_of(volume).unwrap(),
            "spec.volumes[data] has more than one source"
        );
    }
}
