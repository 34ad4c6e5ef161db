//! Mounts an in-tree cloud volume that is written in a pod's spec, through its CSI driver.

use k8s_openapi::api::core::v1::Pod;

use super::mounter::CsiMounter;
use crate::spec::PodExt;
use crate::volumes::error::Error;
use crate::volumes::kind::{InTreeSource, VolumeKind};
use crate::volumes::migration::translate_inline;
use crate::volumes::references::is_used;
use crate::volumes::task::VolumeTask;

pub(in crate::volumes) fn mounter(
    task: &VolumeTask,
    source: InTreeSource,
) -> Result<CsiMounter, Error> {
    let (mut csi, mut mount_spec) = translate_inline(source, &task.name, &task.namespace)?;
    let is_read_only = mount_spec.read_only;
    // A pod may list one disk twice. It is mounted once, read-only only if every entry says so.
    if has_writable_entry(&task.pod(), &mount_spec.name) {
        csi.read_only = None;
        mount_spec.read_only = false;
    }
    Ok(CsiMounter::migrated_inline(
        task,
        csi,
        mount_spec,
        is_read_only,
    ))
}

fn has_writable_entry(pod: &Pod, name_on_disk: &str) -> bool {
    let volumes = pod.pod_spec().volumes.iter().flatten();
    volumes
        .filter(|volume| is_used(pod, &volume.name))
        .any(|volume| {
            let Ok(VolumeKind::InTree(source)) = VolumeKind::of(volume) else {
                return false;
            };
            translate_inline(source, &volume.name, pod.pod_namespace()).is_ok_and(
                |(_, mount_spec)| mount_spec.name == name_on_disk && !mount_spec.read_only,
            )
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_disk_is_writable_if_any_entry_for_it_is() {
        let disk = |name, id, read_only| json!({"name": name, "cinder": {"volumeID": id, "readOnly": read_only}});
        let volumes = [
            disk("a", "1", true),
            disk("b", "1", false),
            disk("c", "2", true),
        ];
        let mounts = ["a", "b", "c"].map(|name| json!({"name": name}));
        let pod = json!({"spec": {"containers": [{"volumeMounts": mounts}], "volumes": volumes}});
        let pod = serde_json::from_value(pod).unwrap();
        assert!(has_writable_entry(&pod, "cinder.csi.openstack.org-1"));
        assert!(!has_writable_entry(&pod, "cinder.csi.openstack.org-2"));
    }
}
