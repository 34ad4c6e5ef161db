//! Builds parts of CSI requests from the CSIDriver object, the driver's capabilities, the volume and the pod.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, Pod};
use k8s_openapi::api::storage::v1::CSIDriverSpec;

use super::protocol::volume_capability::access_mode::Mode;
use super::protocol::volume_capability::{self, AccessType, BlockVolume, MountVolume};
use super::protocol::{
    NodeCapability, NodeGetCapabilitiesResponse, NodePublishVolumeRequest, StringMap,
    VolumeCapability,
};
use super::volume_data::{LifecycleMode, VolumeData};
use crate::spec::PodExt;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::persistent::mount_spec::{AccessMode, MountSpec};
use crate::volumes::projection::token::Token;
use crate::volumes::task::VolumeTask;

/// Anyone who can create a pod can set an inline volume's attributes, so a driver must opt in to inline volumes.
pub(super) fn check_lifecycle(
    driver_spec: &CSIDriverSpec,
    volume: &VolumeData,
) -> Result<(), Error> {
    let driver_name = &volume.driver_name;
    let mode = volume.volume_lifecycle_mode.as_str();
    let CSIDriverSpec {
        volume_lifecycle_modes,
        // Other steps of a mount read these.
        attach_required: _,
        fs_group_policy: _,
        node_allocatable_update_period_seconds: _,
        pod_info_on_mount: _,
        requires_republish: _,
        se_linux_mount: _,
        service_account_token_in_secrets: _,
        token_requests: _,
        // These are for the scheduler.
        prevent_pod_scheduling_if_missing: _,
        storage_capacity: _,
    } = driver_spec;
    let is_supported = match volume_lifecycle_modes {
        Some(modes) => modes.iter().any(|supported| supported == mode),
        None => volume.volume_lifecycle_mode == LifecycleMode::Persistent,
    };
    if !is_supported {
        failed_precondition!(
            "volume mode {mode:?} is not among the volumeLifecycleModes of CSIDriver {driver_name}"
        );
    }
    Ok(())
}

pub(super) fn capability(
    source: &CSIPersistentVolumeSource,
    mount_spec: &MountSpec,
    capabilities: &NodeGetCapabilitiesResponse,
    pod: &Pod,
) -> VolumeCapability {
    let has_single_node_modes = capabilities.has(NodeCapability::SingleNodeMultiWriter);
    let mode = match mount_spec.access_modes.first() {
        Some(AccessMode::ReadOnlyMany) => Mode::MultiNodeReaderOnly,
        Some(AccessMode::ReadWriteMany) => Mode::MultiNodeMultiWriter,
        Some(AccessMode::ReadWriteOncePod) if has_single_node_modes => Mode::SingleNodeSingleWriter,
        _ if has_single_node_modes => Mode::SingleNodeMultiWriter,
        _ => Mode::SingleNodeWriter,
    };
    let access_type = if mount_spec.is_block {
        AccessType::Block(BlockVolume {})
    } else {
        let group = FsGroup::of(pod).filter(|_| capabilities.has(NodeCapability::VolumeMountGroup));
        let label = mount_spec.selinux_label.as_ref();
        let context = label.map(|label| format!("context=\"{label}\""));
        AccessType::Mount(MountVolume {
            fs_type: source.fs_type.clone().unwrap_or_default(),
            mount_flags: mount_spec
                .mount_options
                .iter()
                .cloned()
                .chain(context)
                .collect(),
            volume_mount_group: group.map(|group| group.id.to_string()).unwrap_or_default(),
        })
    };
    VolumeCapability {
        access_type: Some(access_type),
        access_mode: Some(volume_capability::AccessMode { mode: mode.into() }),
    }
}

/// Whether the kubelet applies `fsGroup`. The default policy does so only for single-node volumes with an `fsType`.
pub(super) fn should_apply_fs_group(
    driver_spec: &CSIDriverSpec,
    capabilities: &NodeGetCapabilitiesResponse,
    source: &CSIPersistentVolumeSource,
    mount_spec: &MountSpec,
) -> bool {
    match driver_spec.fs_group_policy.as_deref() {
        _ if mount_spec.read_only || capabilities.has(NodeCapability::VolumeMountGroup) => false,
        Some("None") => false,
        Some("File") => true,
        _ => {
            let has_type = source.fs_type.as_ref().is_some_and(|name| !name.is_empty());
            has_type
                && (mount_spec.has_access_mode(AccessMode::ReadWriteOnce)
                    || mount_spec.has_access_mode(AccessMode::ReadWriteOncePod))
        }
    }
}

pub(super) fn pod_info(pod: &Pod, volume: &VolumeData) -> [(String, String); 5] {
    let service_account = pod.pod_spec().service_account_name.as_deref();
    let is_ephemeral = volume.volume_lifecycle_mode == LifecycleMode::Ephemeral;
    [
        ("pod.name", pod.pod_name()),
        ("pod.namespace", pod.pod_namespace()),
        ("pod.uid", &pod.pod_uid()),
        ("serviceAccount.name", service_account.unwrap_or_default()),
        ("ephemeral", if is_ephemeral { "true" } else { "false" }),
    ]
    .map(|(key, value)| attribute(key, value.to_owned()))
}

pub(super) fn tokens(driver_spec: &CSIDriverSpec) -> Vec<Token> {
    let requests = driver_spec.token_requests.iter().flatten();
    requests
        .map(|request| Token::new(request.audience.clone(), request.expiration_seconds))
        .collect()
}

pub(super) async fn token_attribute(
    task: &VolumeTask,
    tokens: &mut [Token],
) -> Result<Option<(String, String)>, Error> {
    let mut by_audience = serde_json::Map::new();
    for token in tokens {
        let issued = token.get(task).await?;
        by_audience.insert(token.audience.clone(), serde_json::json!(issued));
    }
    let is_wanted = !by_audience.is_empty();
    Ok(is_wanted.then(|| {
        attribute(
            "serviceAccount.tokens",
            serde_json::Value::Object(by_audience).to_string(),
        )
    }))
}

/// Drivers tend to log the volume context, so they can ask for their tokens among the secrets instead.
pub(super) fn token_destination<'a>(
    driver_spec: &CSIDriverSpec,
    request: &'a mut NodePublishVolumeRequest,
) -> &'a mut StringMap {
    if driver_spec.service_account_token_in_secrets == Some(true) {
        &mut request.secrets
    } else {
        &mut request.volume_context
    }
}

fn attribute(key: &str, value: String) -> (String, String) {
    (format!("csi.storage.k8s.io/{key}"), value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selinux_label_is_the_last_mount_flag() {
        let mount_spec = MountSpec {
            mount_options: vec!["noatime".into()],
            selinux_label: Some("u:r:t:s0:c1,c2".into()),
            ..MountSpec::default()
        };
        let capability = capability(
            &Default::default(),
            &mount_spec,
            &Default::default(),
            &Pod::default(),
        );
        let Some(AccessType::Mount(mount)) = capability.access_type else {
            panic!("not a file system")
        };
        assert_eq!(
            mount.mount_flags,
            ["noatime", r#"context="u:r:t:s0:c1,c2""#]
        );
    }

    #[test]
    fn tokens_go_among_the_secrets_only_if_the_driver_asks() {
        let in_secrets_and_context = |service_account_token_in_secrets| {
            let driver_spec = CSIDriverSpec {
                service_account_token_in_secrets,
                ..Default::default()
            };
            let mut request = NodePublishVolumeRequest::default();
            token_destination(&driver_spec, &mut request).insert("tokens".into(), "{}".into());
            [request.secrets.len(), request.volume_context.len()]
        };
        assert_eq!(in_secrets_and_context(Some(true)), [1, 0]);
        assert_eq!(in_secrets_and_context(Some(false)), [0, 1]);
        assert_eq!(in_secrets_and_context(None), [0, 1]);
    }

    #[test]
    fn the_default_fs_group_policy_skips_shared_and_untyped_volumes() {
        let applies = |policy: Option<&str>, fs_type: &str, mode: &str| {
            let driver_spec = CSIDriverSpec {
                fs_group_policy: policy.map(Into::into),
                ..Default::default()
            };
            let source = CSIPersistentVolumeSource {
                fs_type: Some(fs_type.into()),
                ..Default::default()
            };
            let mount_spec = MountSpec {
                access_modes: vec![AccessMode::parse(mode)],
                ..MountSpec::default()
            };
            should_apply_fs_group(
                &driver_spec,
                &NodeGetCapabilitiesResponse::default(),
                &source,
                &mount_spec,
            )
        };
        assert!(applies(None, "ext4", "ReadWriteOnce"));
        assert!(applies(Some("File"), "", "ReadWriteMany"));
        assert!(!applies(None, "", "ReadWriteOnce"));
        assert!(!applies(None, "ext4", "ReadWriteMany"));
        assert!(!applies(Some("None"), "ext4", "ReadWriteOnce"));
    }
}
