//! What a driver is told, given its `CSIDriver` object, its abilities, the volume and the pod.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, Pod};
use k8s_openapi::api::storage::v1::CSIDriverSpec;

use super::protocol::{
    Ability, AccessMode, Enumerated, MountVolume, NodeCapabilities, VolumeCapability,
};
use super::record::{INLINE, PERSISTENT, Record};
use crate::spec::PodExt;
use crate::volumes::error::{Error, unmet};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::job::Job;
use crate::volumes::persistent::Terms;
use crate::volumes::projection::token::Token;

/// Anyone who can make a pod can set an inline volume's attributes, so a driver has to opt in to those.
pub(super) fn check_lifecycle(settings: &CSIDriverSpec, volume: &Record) -> Result<(), Error> {
    let Record {
        driver_name,
        volume_lifecycle_mode: mode,
        ..
    } = volume;
    if !settings
        .volume_lifecycle_modes
        .as_ref()
        .map_or(mode == PERSISTENT, |modes| modes.contains(mode))
    {
        unmet!(
            "volume mode {mode:?} is not among the volumeLifecycleModes of CSIDriver {driver_name}"
        );
    }
    Ok(())
}

pub(super) fn capability(
    source: &CSIPersistentVolumeSource,
    terms: &Terms,
    abilities: &NodeCapabilities,
    pod: &Pod,
) -> VolumeCapability {
    let tells_pods_apart = abilities.has(Ability::SingleNodeMultiWriter);
    let mode = match terms.access_modes.first().map(String::as_str) {
        Some("ReadOnlyMany") => AccessMode::MultiNodeReaderOnly,
        Some("ReadWriteMany") => AccessMode::MultiNodeMultiWriter,
        Some("ReadWriteOncePod") if tells_pods_apart => AccessMode::SingleNodeSingleWriter,
        _ if tells_pods_apart => AccessMode::SingleNodeMultiWriter,
        _ => AccessMode::SingleNodeWriter,
    };
    let group = FsGroup::of(pod).filter(|_| abilities.has(Ability::MountGroup));
    let mount = MountVolume {
        fs_type: source.fs_type.clone().unwrap_or_default(),
        mount_flags: terms.mount_options.clone(),
        volume_mount_group: group.map(|group| group.id.to_string()).unwrap_or_default(),
    };
    VolumeCapability {
        block: terms.is_block.then_some(()),
        mount: (!terms.is_block).then_some(mount),
        access_mode: Some(Enumerated { value: mode as i32 }),
    }
}

/// Whether `fsGroup` is ours to apply. By default only to what looks like a disk that no other node has.
pub(super) fn we_apply_group(
    settings: &CSIDriverSpec,
    abilities: &NodeCapabilities,
    source: &CSIPersistentVolumeSource,
    terms: &Terms,
) -> bool {
    match settings.fs_group_policy.as_deref() {
        _ if terms.read_only || abilities.has(Ability::MountGroup) => false,
        Some("None") => false,
        Some("File") => true,
        _ => {
            let has_type = source.fs_type.as_ref().is_some_and(|name| !name.is_empty());
            has_type && (terms.allows("ReadWriteOnce") || terms.allows("ReadWriteOncePod"))
        }
    }
}

pub(super) fn pod_info(pod: &Pod, volume: &Record) -> [(String, String); 5] {
    [
        ("pod.name", pod.pod_name()),
        ("pod.namespace", pod.pod_namespace()),
        ("pod.uid", pod.pod_uid()),
        (
            "serviceAccount.name",
            pod.pod_spec()
                .service_account_name
                .as_deref()
                .unwrap_or_default(),
        ),
        (
            "ephemeral",
            if volume.volume_lifecycle_mode == INLINE {
                "true"
            } else {
                "false"
            },
        ),
    ]
    .map(|(key, value)| attribute(key, value.to_owned()))
}

pub(super) fn tokens(settings: &CSIDriverSpec) -> Vec<Token> {
    let requests = settings.token_requests.iter().flatten();
    requests
        .map(|request| Token::new(request.audience.clone(), request.expiration_seconds))
        .collect()
}

pub(super) async fn token_attribute(
    job: &Job,
    tokens: &mut [Token],
) -> Result<Option<(String, String)>, Error> {
    let mut by_audience = serde_json::Map::new();
    for token in tokens {
        let issued = token.get(job).await?;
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

fn attribute(key: &str, value: String) -> (String, String) {
    (format!("csi.storage.k8s.io/{key}"), value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_group_policy_spares_shared_and_untyped_volumes() {
        let applies = |policy: Option<&str>, fs_type: &str, mode: &str| {
            let settings = CSIDriverSpec {
                fs_group_policy: policy.map(Into::into),
                ..Default::default()
            };
            let source = CSIPersistentVolumeSource {
                fs_type: Some(fs_type.into()),
                ..Default::default()
            };
            let terms = Terms {
                access_modes: vec![mode.into()],
                ..Terms::default()
            };
            we_apply_group(&settings, &NodeCapabilities::default(), &source, &terms)
        };
        assert!(
            applies(None, "ext4", "ReadWriteOnce") && applies(Some("File"), "", "ReadWriteMany")
        );
        assert!(!applies(None, "", "ReadWriteOnce") && !applies(None, "ext4", "ReadWriteMany"));
        assert!(!applies(Some("None"), "ext4", "ReadWriteOnce"));
    }
}
