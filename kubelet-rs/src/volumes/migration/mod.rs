//! CSI migration: in-tree cloud volumes are mounted by their CSI drivers.
//!
//! Handles and names are those of upstream's `csi-translation-lib`. The attach/detach controller derives the same ones
//! on its own, and so does upstream's kubelet when it takes over.

mod sources;
#[cfg(test)]
mod tests;
mod topology;

use std::path::Path;

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume};
use kube::api::ObjectMeta;

use super::error::{Error, failed_precondition};
use super::kind::{InTreeSource, PersistentKind};
use super::persistent::mount_spec::{AccessMode, MountSpec};
use crate::spec::validation::has_backsteps;

/// On the CSINode. It tells the controller and the scheduler that this node uses CSI for these plugins.
pub(super) const MIGRATED_PLUGINS_ANNOTATION: &str = "storage.alpha.kubernetes.io/migrated-plugins";
pub(super) const MIGRATED_PLUGINS: [&str; 7] = [
    "kubernetes.io/aws-ebs",
    "kubernetes.io/azure-disk",
    "kubernetes.io/azure-file",
    "kubernetes.io/cinder",
    "kubernetes.io/gce-pd",
    "kubernetes.io/portworx-volume",
    "kubernetes.io/vsphere-volume",
];

/// Rewrites an in-tree PersistentVolume as its CSI equivalent. Any other is returned as it is.
pub(super) fn translate_persistent(
    mut volume: PersistentVolume,
) -> Result<PersistentVolume, Error> {
    let Some(spec) = &mut volume.spec else {
        return Ok(volume);
    };
    let Ok(PersistentKind::InTree(source)) = PersistentKind::of(spec) else {
        return Ok(volume);
    };
    let claim_namespace = spec
        .claim_ref
        .as_ref()
        .and_then(|claim| claim.namespace.as_deref());
    let csi = sources::to_csi(source, &volume.metadata, claim_namespace)?;
    let topology_keys = topology::DriverKeys::of(source);
    if matches!(source, InTreeSource::GcePd(_)) {
        spec.access_modes = spec.access_modes.as_deref().map(gce_access_modes);
    }
    if let Some(keys) = topology_keys {
        keys.translate(&mut spec.node_affinity, &volume.metadata);
    }
    spec.csi = Some(csi);
    spec.aws_elastic_block_store = None;
    spec.azure_disk = None;
    spec.azure_file = None;
    spec.cinder = None;
    spec.gce_persistent_disk = None;
    spec.portworx_volume = None;
    spec.vsphere_volume = None;
    Ok(volume)
}

/// The in-tree plugin accepted any modes, but the driver refuses a disk that several nodes write to.
fn gce_access_modes(modes: &[String]) -> Vec<String> {
    let has = |wanted| modes.iter().any(|mode| AccessMode::parse(mode) == wanted);
    let is_writable = has(AccessMode::ReadWriteOnce) || has(AccessMode::ReadWriteMany);
    let is_read_only = has(AccessMode::ReadOnlyMany) && !is_writable;
    let mode = if is_read_only {
        "ReadOnlyMany"
    } else {
        "ReadWriteOnce"
    };
    vec![mode.to_owned()]
}

/// An in-tree volume in a pod's spec is mounted as if it were a PersistentVolume.
pub(super) fn translate_inline(
    source: InTreeSource,
    volume_name: &str,
    pod_namespace: &str,
) -> Result<(CSIPersistentVolumeSource, MountSpec), Error> {
    let metadata = ObjectMeta {
        name: Some(volume_name.to_owned()),
        ..ObjectMeta::default()
    };
    let csi = sources::to_csi(source, &metadata, Some(pod_namespace))?;
    let name = match source {
        InTreeSource::AzureDisk(_) | InTreeSource::AzureFile(_) => csi.volume_handle.clone(),
        InTreeSource::GcePd(disk) => format!("{}-{}", csi.driver, disk.pd_name),
        _ => format!("{}-{}", csi.driver, csi.volume_handle),
    };
    // The name comes from the pod's author, and becomes part of paths on the node.
    if has_backsteps(&name) || Path::new(&name).file_name().is_none() {
        failed_precondition!("the volume's ID {name:?} must name a disk, and not contain \"..\"");
    }
    let read_only = csi.read_only == Some(true);
    let access_mode = match source {
        InTreeSource::AzureFile(_) => AccessMode::ReadWriteMany,
        InTreeSource::GcePd(_) | InTreeSource::Portworx(_) if read_only => AccessMode::ReadOnlyMany,
        _ => AccessMode::ReadWriteOnce,
    };
    let mount_spec = MountSpec {
        name,
        read_only,
        access_modes: vec![access_mode],
        ..MountSpec::default()
    };
    Ok((csi, mount_spec))
}
