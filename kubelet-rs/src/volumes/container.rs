//! Turns a container's `volumeMounts` and `volumeDevices` into what the runtime takes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use k8s_cri::v1 as cri;
use k8s_openapi::api::core::v1::{Container, Pod, VolumeDevice, VolumeMount};

use super::error::{Error, unmet};
use super::host::{blocking, may_hang};
use super::job::{Mounted, Usage};
use super::{PodVolumes, sub_path};
use crate::machine::has_selinux;
use crate::spec::PodExt;
use crate::spec::expand::expand;

#[derive(Default)]
pub(crate) struct ContainerMounts {
    pub(crate) mounts: Vec<cri::Mount>,
    pub(crate) devices: Vec<cri::Device>,
}

impl PodVolumes {
    /// Call it just before each creation of the container: a `subPath` is resolved and mounted now.
    /// `recursive_read_only` says whether the pod's runtime handler has that feature.
    pub(crate) async fn container_mounts(
        &self,
        container: &Container,
        env: &[(String, String)],
        recursive_read_only: bool,
    ) -> Result<ContainerMounts, Error> {
        let mut result = ContainerMounts::default();
        let specs = container.volume_mounts.as_deref().unwrap_or_default();
        for (index, spec) in specs.iter().enumerate() {
            let volume = self.mounted(&spec.name).await?;
            let mut mount = translate(spec, &volume, recursive_read_only)?;
            if let Some(inside) = sub_path_of(spec, env)? {
                let target = self
                    .paths()
                    .sub_paths()
                    .join(&volume.name)
                    .join(&container.name)
                    .join(index.to_string());
                mount.host_path = target.to_string_lossy().into_owned();
                let hold = self.hold();
                may_hang(move || {
                    let _hold = hold;
                    sub_path::mount(&volume.path, &inside, &target)
                })
                .await
                .map_err(|error| {
                    Error::Unmet(format!(
                        "failed to prepare subPath for volumeMount {:?} of container {:?}: {error}",
                        spec.name, container.name
                    ))
                })?;
            } else if volume.usage == Usage::Projection {
                // The runtime cannot make a mount point inside a read-only volume.
                for point in nested_points(spec, specs) {
                    let (root, hold) = (volume.path.clone(), self.hold());
                    blocking(move || {
                        let _hold = hold;
                        sub_path::open_or_create(&root, &point).map(drop)
                    })
                    .await?;
                }
            }
            result.mounts.push(mount);
        }
        for spec in container.volume_devices.iter().flatten() {
            let volume = self.mounted(&spec.name).await?;
            if volume.usage != Usage::Device {
                unmet!(
                    "volume {:?} has volumeMode Filesystem, but is named in volumeDevices",
                    spec.name
                );
            }
            result.devices.push(cri::Device {
                container_path: spec.device_path.clone(),
                host_path: volume.path.to_string_lossy().into_owned(),
                permissions: if volume.read_only { "r" } else { "mrw" }.to_owned(),
            });
        }
        Ok(result)
    }
}

pub(super) fn is_used(pod: &Pod, volume: &str) -> bool {
    is_used_as(pod, volume, false) || is_used_as(pod, volume, true)
}

/// Whether a container of any kind names it among its devices, or else among its mounts.
pub(super) fn is_used_as(pod: &Pod, volume: &str, as_device: bool) -> bool {
    uses(pod).any(|(mounts, devices)| {
        if as_device {
            devices.iter().any(|device| device.name == volume)
        } else {
            mounts.iter().any(|mount| mount.name == volume)
        }
    })
}

/// Where containers mount other volumes inside this one, relative to it.
pub(super) fn points_inside(pod: &Pod, volume: &str) -> Vec<PathBuf> {
    let of_container = |mounts: &[VolumeMount]| -> Vec<_> {
        let is_whole = |mount: &&VolumeMount| {
            [&mount.sub_path, &mount.sub_path_expr]
                .into_iter()
                .flatten()
                .all(String::is_empty)
        };
        let own = mounts
            .iter()
            .filter(|mount| mount.name == volume)
            .filter(is_whole);
        own.flat_map(|outer| nested_points(outer, mounts)).collect()
    };
    uses(pod)
        .flat_map(|(mounts, _)| of_container(mounts))
        .collect()
}

fn uses(pod: &Pod) -> impl Iterator<Item = (&[VolumeMount], &[VolumeDevice])> {
    let declared = pod
        .declared_containers()
        .map(|container| (&container.volume_mounts, &container.volume_devices));
    let ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    let ephemeral =
        ephemeral.map(|container| (&container.volume_mounts, &container.volume_devices));
    declared.chain(ephemeral).map(|(mounts, devices)| {
        (
            mounts.as_deref().unwrap_or_default(),
            devices.as_deref().unwrap_or_default(),
        )
    })
}

fn translate(
    spec: &VolumeMount,
    volume: &Mounted,
    has_recursive_read_only: bool,
) -> Result<cri::Mount, Error> {
    if volume.usage == Usage::Device {
        unmet!(
            "volume {:?} has volumeMode Block, but is named in volumeMounts",
            spec.name
        );
    }
    let recursive_read_only = match spec.recursive_read_only.as_deref() {
        Some("Enabled") if !has_recursive_read_only => {
            unmet!(
                "failed to resolve recursive read-only mode: volume {:?} requested recursive read-only mode, but it is not supported by the runtime",
                spec.name
            )
        }
        Some("Enabled" | "IfPossible") => has_recursive_read_only,
        _ => false,
    };
    let propagation = match spec.mount_propagation.as_deref() {
        None | Some("None") => cri::MountPropagation::PropagationPrivate,
        Some("HostToContainer") => cri::MountPropagation::PropagationHostToContainer,
        Some("Bidirectional") => cri::MountPropagation::PropagationBidirectional,
        Some(other) => unmet!(
            "volume {:?} has the unknown mountPropagation {other:?}",
            spec.name
        ),
    };
    Ok(cri::Mount {
        container_path: mount_point(spec).to_string_lossy().into_owned(),
        host_path: volume.path.to_string_lossy().into_owned(),
        readonly: volume.read_only || spec.read_only == Some(true),
        selinux_relabel: has_selinux() && may_relabel(volume),
        propagation: propagation.into(),
        recursive_read_only,
        ..cri::Mount::default()
    })
}

/// A runtime cannot write labels to a file system that is mounted read-only.
fn may_relabel(volume: &Mounted) -> bool {
    volume.usage == Usage::Projection || (volume.usage == Usage::Managed && !volume.read_only)
}

fn mount_point(spec: &VolumeMount) -> PathBuf {
    Path::new("/").join(&spec.mount_path)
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
    // With an empty value the container would get more of the volume than was meant.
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
        names => unmet!("missing value for {names}"),
    }
}

/// Where other mounts of the container lie directly on this one, relative to it.
fn nested_points(outer: &VolumeMount, all: &[VolumeMount]) -> Vec<PathBuf> {
    let outer = mount_point(outer);
    let below = |spec| {
        mount_point(spec)
            .strip_prefix(&outer)
            .ok()
            .map(Path::to_owned)
    };
    let mut points: Vec<_> = all
        .iter()
        .filter_map(below)
        .filter(|point| !point.as_os_str().is_empty())
        .collect();
    points.sort();
    points.dedup_by(|later, earlier| later.starts_with(earlier));
    points
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(path: &str) -> VolumeMount {
        VolumeMount {
            mount_path: path.into(),
            ..VolumeMount::default()
        }
    }

    #[test]
    fn only_the_nearest_nested_mounts_need_a_point() {
        let all = [
            "/etc/app",
            "/etc/app/a/b",
            "/etc/app/a/b/c",
            "etc/app/d/",
            "/etc/apple",
        ]
        .map(at);
        assert_eq!(
            nested_points(&all[0], &all),
            [Path::new("a/b"), Path::new("d")]
        );
    }

    #[test]
    fn a_sub_path_expression_needs_all_of_its_values() {
        let spec = VolumeMount {
            sub_path_expr: Some("$(A)/$(B)".into()),
            ..at("/data")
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
        let volume = Mounted {
            path: "/v".into(),
            name: "v".into(),
            read_only: false,
            usage: Usage::Foreign,
            group: None,
        };
        let outcome = |mode: &str, supported| {
            let spec = VolumeMount {
                recursive_read_only: Some(mode.into()),
                ..at("/data")
            };
            translate(&spec, &volume, supported)
                .ok()
                .map(|mount| mount.recursive_read_only)
        };
        assert_eq!(
            [outcome("Enabled", true), outcome("Enabled", false)],
            [Some(true), None]
        );
        assert_eq!(
            [outcome("IfPossible", true), outcome("IfPossible", false)],
            [Some(true), Some(false)]
        );
        assert_eq!(outcome("Disabled", true), Some(false));
    }

    #[test]
    fn a_read_only_volume_is_not_relabelled_unless_we_wrote_it() {
        let volume = |usage, read_only| Mounted {
            path: "/v".into(),
            name: "v".into(),
            read_only,
            usage,
            group: None,
        };
        assert!(
            may_relabel(&volume(Usage::Managed, false))
                && may_relabel(&volume(Usage::Projection, true))
        );
        assert!(
            !may_relabel(&volume(Usage::Managed, true))
                && !may_relabel(&volume(Usage::Foreign, false))
        );
    }
}
