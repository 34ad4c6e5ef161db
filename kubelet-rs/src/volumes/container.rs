//! Translates a container's `volumeMounts` and `volumeDevices` into CRI mounts and devices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use component::blocking;
use k8s_openapi::api::core::v1::{Container, VolumeDevice, VolumeMount};
use tracing::Instrument;

use super::error::{Error, failed_precondition};
use super::host::hanging::blocking_on_own_thread;
use super::pod_volumes::PodVolumes;
use super::references::{container_path, nested_mount_points};
use super::sub_path;
use super::sub_path::require_descending;
use super::task::{MountKind, MountedVolume, volume_span};
use crate::machine::has_selinux;
use crate::runtime::cri;
use crate::spec::expand::expand;
use crate::spec::pod_fields::{MountPropagation, RecursiveReadOnly};

#[derive(Default)]
pub(crate) struct ContainerMounts {
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
}

impl PodVolumes {
    /// Call this just before each creation of the container, because it resolves and mounts each `subPath`.
    /// `recursive_read_only` says whether the pod's runtime handler supports that feature.
    /// `images` has the image of each image volume, by the volume's name.
    pub(crate) async fn container_mounts(
        &self,
        container: &Container,
        env: &[(String, String)],
        images: &BTreeMap<String, cri::ImageSpec>,
        recursive_read_only: bool,
    ) -> Result<ContainerMounts, Error> {
        let mut result = ContainerMounts::default();
        let specs = container.volume_mounts.as_deref().unwrap_or_default();
        for (index, spec) in specs.iter().enumerate() {
            if let Some(image) = images.get(&spec.name) {
                result
                    .mounts
                    .push(image_mount(spec, image, env, recursive_read_only)?);
                continue;
            }
            let volume = self.wait_until_mounted(&spec.name).await?;
            let mut mount = to_cri_mount(spec, &volume, recursive_read_only)?;
            if let Some(path) = sub_path_of(spec, env)? {
                let target = self
                    .paths()
                    .sub_paths_of(&volume.name)
                    .join(&container.name)
                    .join(index.to_string());
                mount.host_path = target.to_string_lossy().into_owned();
                self.mount_sub_path(volume.path, path, target)
                    .instrument(volume_span(&spec.name))
                    .await
                    .map_err(|cause| Error::SubPath {
                        volume: spec.name.clone(),
                        container: container.name.clone(),
                        cause: Box::new(cause),
                    })?;
            } else if volume.kind == MountKind::Projection {
                // The runtime cannot create a mount point inside a read-only volume.
                for point in nested_mount_points(spec, specs) {
                    self.create_mount_point(volume.path.clone(), point).await?;
                }
            }
            result.mounts.push(mount);
        }
        for VolumeDevice { name, device_path } in container.volume_devices.iter().flatten() {
            let volume = self.wait_until_mounted(name).await?;
            if volume.kind != MountKind::BlockDevice {
                failed_precondition!(
                    "volume {name:?} has volumeMode Filesystem, but is named in volumeDevices"
                );
            }
            result.devices.push(cri::Device {
                container_path: device_path.clone(),
                host_path: volume.path.to_string_lossy().into_owned(),
                permissions: if volume.read_only { "r" } else { "mrw" }.to_owned(),
            });
        }
        Ok(result)
    }

    async fn mount_sub_path(
        &self,
        volume: PathBuf,
        path: PathBuf,
        target: PathBuf,
    ) -> Result<(), Error> {
        let token = self.cleanup_guard();
        blocking_on_own_thread(move || {
            let _token = token;
            sub_path::mount(&volume, &path, &target)
        })
        .await
    }

    async fn create_mount_point(&self, volume: PathBuf, path: PathBuf) -> Result<(), Error> {
        let token = self.cleanup_guard();
        blocking(move || {
            let _token = token;
            sub_path::open_or_create(&volume, &path)
        })
        .await?;
        Ok(())
    }
}

fn to_cri_mount(
    spec: &VolumeMount,
    volume: &MountedVolume,
    has_recursive_read_only: bool,
) -> Result<cri::Mount, Error> {
    let VolumeMount {
        name,
        read_only,
        // The functions called below read these.
        mount_path: _,
        mount_propagation: _,
        recursive_read_only: _,
        // `sub_path_of` reads these.
        sub_path: _,
        sub_path_expr: _,
        // A pod with this is refused.
        bind_mount_options: _,
    } = spec;
    if volume.kind == MountKind::BlockDevice {
        failed_precondition!("volume {name:?} has volumeMode Block, but is named in volumeMounts");
    }
    let recursive_read_only = match RecursiveReadOnly::of(spec) {
        RecursiveReadOnly::Enabled if !has_recursive_read_only => {
            failed_precondition!(
                "failed to resolve recursive read-only mode: volume {:?} requested recursive read-only mode, but it is not supported by the runtime",
                spec.name
            )
        }
        RecursiveReadOnly::Enabled | RecursiveReadOnly::IfPossible => has_recursive_read_only,
        RecursiveReadOnly::Disabled => false,
    };
    let propagation = match MountPropagation::of(spec) {
        Ok(MountPropagation::None) => cri::MountPropagation::PropagationPrivate,
        Ok(MountPropagation::HostToContainer) => cri::MountPropagation::PropagationHostToContainer,
        Ok(MountPropagation::Bidirectional) => cri::MountPropagation::PropagationBidirectional,
        Err(other) => failed_precondition!(
            "volume {:?} has the unknown mountPropagation {other:?}",
            spec.name
        ),
    };
    Ok(cri::Mount {
        container_path: container_path(spec).to_string_lossy().into_owned(),
        host_path: volume.path.to_string_lossy().into_owned(),
        readonly: volume.read_only || *read_only == Some(true),
        selinux_relabel: has_selinux() && may_relabel(volume),
        propagation: propagation.into(),
        recursive_read_only,
        ..cri::Mount::default()
    })
}

/// The runtime mounts the image, and resolves the `subPath` inside it.
fn image_mount(
    spec: &VolumeMount,
    image: &cri::ImageSpec,
    env: &[(String, String)],
    has_recursive_read_only: bool,
) -> Result<cri::Mount, Error> {
    let sub_path = sub_path_of(spec, env)?;
    sub_path.as_deref().map(require_descending).transpose()?;
    let without_host_path = MountedVolume {
        path: PathBuf::new(),
        name: spec.name.clone(),
        read_only: true,
        kind: MountKind::Unmanaged,
        supplemental_group: None,
    };
    Ok(cri::Mount {
        image: Some(image.clone()),
        image_sub_path: sub_path.unwrap_or_default().to_string_lossy().into_owned(),
        ..to_cri_mount(spec, &without_host_path, has_recursive_read_only)?
    })
}

/// A runtime cannot write labels to a file system that is mounted read-only.
fn may_relabel(volume: &MountedVolume) -> bool {
    volume.kind == MountKind::Projection || (volume.kind == MountKind::Managed && !volume.read_only)
}

fn sub_path_of(spec: &VolumeMount, env: &[(String, String)]) -> Result<Option<PathBuf>, Error> {
    let Some(expression) = spec
        .sub_path_expr
        .as_ref()
        .filter(|expression| !expression.is_empty())
    else {
        return Ok(spec
            .sub_path
            .as_ref()
            .filter(|path| !path.is_empty())
            .map(PathBuf::from));
    };
    // An empty value is an error, because it would expose more of the volume than was intended.
    let missing = std::cell::RefCell::new(BTreeSet::new());
    let path = expand(expression, |name| {
        let value = env
            .iter()
            .rfind(|(key, _)| key == name)
            .map(|(_, value)| value.as_str());
        if value.is_none_or(str::is_empty) {
            missing.borrow_mut().insert(name.to_owned());
        }
        value
    });
    match Vec::from_iter(missing.into_inner()).join(", ") {
        names if names.is_empty() => Ok(Some(path.into())),
        names => failed_precondition!("missing value for {names}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount_at(path: &str) -> VolumeMount {
        VolumeMount {
            mount_path: path.into(),
            ..VolumeMount::default()
        }
    }

    #[test]
    fn a_sub_path_expression_needs_all_of_its_values() {
        let spec = VolumeMount {
            sub_path_expr: Some("$(A)/$(B)".into()),
            ..mount_at("/data")
        };
        let env = |b: &str| {
            [
                ("A".to_owned(), "a".to_owned()),
                ("B".to_owned(), b.to_owned()),
            ]
        };
        assert_eq!(sub_path_of(&spec, &env("b")).unwrap(), Some("a/b".into()));
        assert!(
            sub_path_of(&spec, &env(""))
                .unwrap_err()
                .to_string()
                .ends_with("missing value for B")
        );
    }

    #[test]
    fn recursive_read_only_follows_the_runtime() {
        let volume = MountedVolume {
            path: "/v".into(),
            name: "v".into(),
            read_only: false,
            kind: MountKind::Unmanaged,
            supplemental_group: None,
        };
        let outcome = |mode: &str, supported| {
            let spec = VolumeMount {
                recursive_read_only: Some(mode.into()),
                ..mount_at("/data")
            };
            to_cri_mount(&spec, &volume, supported)
                .ok()
                .map(|mount| mount.recursive_read_only)
        };
        assert_eq!(outcome("Enabled", true), Some(true));
        assert_eq!(outcome("Enabled", false), None);
        assert_eq!(outcome("IfPossible", true), Some(true));
        assert_eq!(outcome("IfPossible", false), Some(false));
        assert_eq!(outcome("Disabled", true), Some(false));
    }

    #[test]
    fn a_read_only_volume_is_relabelled_only_if_it_is_a_projection() {
        let volume = |kind, read_only| MountedVolume {
            path: "/v".into(),
            name: "v".into(),
            read_only,
            kind,
            supplemental_group: None,
        };
        assert!(may_relabel(&volume(MountKind::Managed, false)));
        assert!(may_relabel(&volume(MountKind::Projection, true)));
        assert!(!may_relabel(&volume(MountKind::Managed, true)));
        assert!(!may_relabel(&volume(MountKind::Unmanaged, false)));
    }
}
