//! How a pod's containers, including ephemeral ones, refer to its volumes.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{Pod, VolumeDevice, VolumeMount};

use crate::spec::PodExt;

pub(super) fn is_used(pod: &Pod, volume: &str) -> bool {
    is_in_volume_mounts(pod, volume) || is_in_volume_devices(pod, volume)
}

pub(super) fn is_in_volume_mounts(pod: &Pod, volume: &str) -> bool {
    mounts_by_container(pod)
        .flatten()
        .any(|mount| mount.name == volume)
}

pub(super) fn is_in_volume_devices(pod: &Pod, volume: &str) -> bool {
    volume_devices(pod).any(|device| device.name == volume)
}

/// The paths, relative to `volume`, at which any container mounts another volume inside it.
pub(super) fn mount_points_inside(pod: &Pod, volume: &str) -> Vec<PathBuf> {
    let mut points = Vec::new();
    for mounts in mounts_by_container(pod) {
        for mount in mounts {
            if mount.name == volume && !has_sub_path(mount) {
                points.extend(nested_mount_points(mount, mounts));
            }
        }
    }
    points
}

/// The paths, relative to `outer`, of a container's other mounts that lie directly on it.
pub(super) fn nested_mount_points(outer: &VolumeMount, mounts: &[VolumeMount]) -> Vec<PathBuf> {
    let outer = container_path(outer);
    let relative_path = |mount| Some(container_path(mount).strip_prefix(&outer).ok()?.to_owned());
    let mut points: Vec<_> = mounts
        .iter()
        .filter_map(relative_path)
        .filter(|point| !point.as_os_str().is_empty())
        .collect();
    points.sort();
    points.dedup_by(|later, earlier| later.starts_with(earlier));
    points
}

pub(super) fn container_path(mount: &VolumeMount) -> PathBuf {
    Path::new("/").join(&mount.mount_path)
}

fn has_sub_path(mount: &VolumeMount) -> bool {
    let mut paths = mount.sub_path.iter().chain(&mount.sub_path_expr);
    paths.any(|path| !path.is_empty())
}

pub(super) fn mounts_by_container(pod: &Pod) -> impl Iterator<Item = &[VolumeMount]> {
    let declared = pod
        .init_and_regular_containers()
        .map(|container| &container.volume_mounts);
    let ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    declared
        .chain(ephemeral.map(|container| &container.volume_mounts))
        .filter_map(Option::as_deref)
}

fn volume_devices(pod: &Pod) -> impl Iterator<Item = &VolumeDevice> {
    let declared = pod
        .init_and_regular_containers()
        .map(|container| &container.volume_devices);
    let ephemeral = pod.pod_spec().ephemeral_containers.iter().flatten();
    declared
        .chain(ephemeral.map(|container| &container.volume_devices))
        .flatten()
        .flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_directly_nested_mounts_need_a_mount_point() {
        let paths = [
            "/etc/app",
            "/etc/app/a/b",
            "/etc/app/a/b/c",
            "etc/app/d/",
            "/etc/apple",
        ];
        let mounts = paths.map(|path| VolumeMount {
            mount_path: path.into(),
            ..VolumeMount::default()
        });
        assert_eq!(
            nested_mount_points(&mounts[0], &mounts),
            [Path::new("a/b"), Path::new("d")]
        );
    }
}
