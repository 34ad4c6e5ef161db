//! Makes a `CsiMounter` from each form that a CSI volume can have.

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, CSIVolumeSource, LocalObjectReference, SecretReference,
};

use super::CsiMounter;
use crate::volumes::csi::expansion::Expansion;
use crate::volumes::csi::paths::{self, BlockVolumePaths, digest};
use crate::volumes::csi::volume_data::{LifecycleMode, VolumeData};
use crate::volumes::layout;
use crate::volumes::persistent::mount_spec::MountSpec;
use crate::volumes::task::{MountKind, MountedVolume, VolumeTask};

impl CsiMounter {
    pub(crate) fn persistent(
        task: &VolumeTask,
        source: CSIPersistentVolumeSource,
        mount_spec: MountSpec,
        claim: &str,
    ) -> Self {
        Self {
            expansion: Some(Expansion::new(claim)),
            ..Self::new(task, source, mount_spec, LifecycleMode::Persistent)
        }
    }

    /// `read_only` applies to containers, even if the driver mounts the volume writable.
    pub(crate) fn migrated_inline(
        task: &VolumeTask,
        source: CSIPersistentVolumeSource,
        mount_spec: MountSpec,
        read_only: bool,
    ) -> Self {
        let mut mounter = Self::new(task, source, mount_spec, LifecycleMode::Persistent);
        mounter.mounted.read_only |= read_only;
        mounter
    }

    pub(crate) fn inline(task: &VolumeTask, source: CSIVolumeSource) -> Self {
        let CSIVolumeSource {
            driver,
            fs_type,
            read_only,
            volume_attributes,
            node_publish_secret_ref,
        } = source;
        let secret = |LocalObjectReference { name }| SecretReference {
            name: Some(name),
            namespace: Some(task.namespace.clone()),
        };
        let source = CSIPersistentVolumeSource {
            driver,
            volume_handle: format!("csi-{}", digest(&[&task.uid, &task.name])),
            fs_type,
            read_only,
            volume_attributes,
            node_publish_secret_ref: node_publish_secret_ref.map(secret),
            ..CSIPersistentVolumeSource::default()
        };
        Self::new(
            task,
            source,
            MountSpec::inline(&task.name),
            LifecycleMode::Ephemeral,
        )
    }

    fn new(
        task: &VolumeTask,
        source: CSIPersistentVolumeSource,
        mut mount_spec: MountSpec,
        volume_lifecycle_mode: LifecycleMode,
    ) -> Self {
        let CSIPersistentVolumeSource {
            driver,
            volume_handle,
            read_only,
            // These go into the calls to the driver.
            fs_type: _,
            volume_attributes: _,
            node_stage_secret_ref: _,
            node_publish_secret_ref: _,
            node_expand_secret_ref: _,
            // These are for the driver's controller.
            controller_expand_secret_ref: _,
            controller_publish_secret_ref: _,
        } = &source;
        mount_spec.read_only |= *read_only == Some(true);
        let context = &task.context;
        let volume_data = VolumeData {
            driver_name: driver.clone(),
            volume_handle: volume_handle.clone(),
            name: mount_spec.name.clone(),
            node_name: context.node_name.clone(),
            attachment_id: format!(
                "csi-{}",
                digest(&[volume_handle, driver, &context.node_name])
            ),
            volume_lifecycle_mode,
            selinux_label: None,
        };
        let name = &mount_spec.name;
        let target = if mount_spec.is_block {
            BlockVolumePaths::new(&context.root_dir, name).target(&task.uid)
        } else {
            paths::file_system_target(&task.paths.volume(layout::CSI, name))
        };
        let mut mounted = if mount_spec.is_block {
            MountedVolume::new(
                task,
                task.paths.device(layout::CSI, name),
                MountKind::BlockDevice,
            )
        } else {
            MountedVolume::new(task, target.clone(), MountKind::Unmanaged)
        };
        mounted.name.clone_from(name);
        mounted.read_only = mount_spec.read_only;
        Self {
            driver_object: context.objects.csi_driver(driver),
            source,
            mount_spec,
            volume_data,
            target,
            mounted,
            expansion: None,
            is_mounted_for_pod: None,
            published: None,
            tokens: Vec::new(),
            secret: None,
            drivers: task.drivers.subscribe(),
            pod: task.pod.clone(),
        }
    }
}
