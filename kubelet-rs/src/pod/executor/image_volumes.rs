//! Pulls the images that a container mounts as volumes. The runtime mounts them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use component::metrics::counter;
use k8s_openapi::api::core::v1::{Container, ImageVolumeSource, Pod, VolumeMount};
use prometheus::IntCounter;

use super::Executor;
use super::error::CreateContainerConfigError;
use super::image::{PullPolicy, PullSandbox, WantedImage};
use crate::node::RuntimeStatus;
use crate::pod::state::StartFailure;
use crate::runtime::{self, cri};
use crate::sources::inputs::InputChanges;
use crate::spec::PodExt;

/// The first releases of containerd that know each field. CRI has no feature flag for them, and a runtime drops a field
/// that it does not know: 2.1 would mount the whole image in place of a `subPath`.
const CONTAINERD_WITH_IMAGE_VOLUMES: (u32, u32) = (2, 1);
const CONTAINERD_WITH_SUB_PATHS: (u32, u32) = (2, 2);
/// In the runtime's error if it could not mount an image.
const MOUNT_FAILURE: &str = "ImageVolumeMountFailed";

static REQUESTED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Mounts of image volumes that the runtime was asked for.";
    counter("kubelet_image_volume_requested_total", help)
});
static MOUNTED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Mounts of image volumes in containers that were created.";
    counter("kubelet_image_volume_mounted_succeed_total", help)
});
static MOUNT_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Mounts of image volumes that the runtime could not make.";
    counter("kubelet_image_volume_mounted_errors_total", help)
});

impl Executor {
    /// Returns the images by the names of their volumes.
    pub(super) async fn ensure_volume_images(
        &self,
        container: &Container,
        sandbox: PullSandbox<'_>,
        retry_on: &mut InputChanges,
    ) -> Result<BTreeMap<String, cri::ImageSpec>, StartFailure> {
        let mut images = BTreeMap::new();
        for mount in container.volume_mounts.iter().flatten() {
            let Some(wanted) = volume_image(&self.pod, mount) else {
                continue;
            };
            check_runtime(mount, &self.context.node_state().runtime)?;
            if images.contains_key(&mount.name) {
                continue;
            }
            let spec = cri::ImageSpec {
                image: self.ensure_image(wanted, sandbox, retry_on).await?.id,
                user_specified_image: wanted.image.to_owned(),
                annotations: sandbox.config.annotations.clone(),
            };
            images.insert(mount.name.clone(), spec);
        }
        Ok(images)
    }
}

/// `None` unless the mount is of an image volume.
pub(super) fn volume_image<'a>(pod: &'a Pod, mount: &VolumeMount) -> Option<WantedImage<'a>> {
    let mut volumes = pod.pod_spec().volumes.iter().flatten();
    let volume = volumes.find(|volume| volume.name == mount.name)?;
    let ImageVolumeSource {
        reference,
        pull_policy,
    } = volume.image.as_ref()?;
    Some(WantedImage {
        image: reference.as_deref().unwrap_or_default(),
        policy: PullPolicy::named(pull_policy.as_deref()),
        container: None,
    })
}

/// Counts a container's image mounts, given the error of its creation, if any.
pub(super) fn record_image_mounts(count: usize, error: Option<&runtime::Error>) {
    let count_if = |happened: bool| if happened { count as u64 } else { 0 };
    let has_failed = error.is_some_and(|error| error.message.contains(MOUNT_FAILURE));
    REQUESTED.inc_by(count_if(true));
    MOUNTED.inc_by(count_if(error.is_none()));
    MOUNT_ERRORS.inc_by(count_if(has_failed));
}

/// Other runtimes, and versions that cannot be read, are left to answer for themselves.
fn check_runtime(
    mount: &VolumeMount,
    runtime: &RuntimeStatus,
) -> Result<(), CreateContainerConfigError> {
    let mut sub_paths = mount.sub_path.iter().chain(&mount.sub_path_expr);
    let (feature, needed) = if sub_paths.any(|path| !path.is_empty()) {
        ("a subPath of an image volume", CONTAINERD_WITH_SUB_PATHS)
    } else {
        ("an image volume", CONTAINERD_WITH_IMAGE_VOLUMES)
    };
    let is_too_old = major_and_minor(&runtime.version).is_some_and(|version| version < needed);
    if runtime.name == "containerd" && is_too_old {
        return Err(CreateContainerConfigError::ContainerdTooOld {
            volume: mount.name.clone(),
            feature,
            needed,
            version: runtime.version.clone(),
        });
    }
    Ok(())
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containerd_that_is_known_to_be_too_old_is_refused() {
        for (name, version, expected) in [
            ("containerd", "1.7.24~ds1", [false, false]),
            ("containerd", "v2.0.5", [false, false]),
            ("containerd", "v2.1.4-k3s1", [true, false]),
            ("containerd", "2.10.0", [true, true]),
            ("containerd", "abc123", [true, true]),
            ("cri-o", "1.34.0", [true, true]),
        ] {
            let mut runtime = RuntimeStatus::default();
            runtime.name = name.into();
            runtime.version = version.into();
            let accepted = ["", "etc"].map(|sub_path| {
                let mount = VolumeMount {
                    sub_path: Some(sub_path.into()),
                    ..VolumeMount::default()
                };
                check_runtime(&mount, &runtime).is_ok()
            });
            assert_eq!(accepted, expected, "{name} {version}");
        }
    }
}
