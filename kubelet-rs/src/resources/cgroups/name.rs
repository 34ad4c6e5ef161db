//! A cgroup's name, and its path under the cgroupfs and systemd drivers.

use crate::config::CgroupDriver;
use crate::ids::PodUid;

/// The components of a cgroup's path, independent of the driver.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CgroupName(Vec<String>);

impl CgroupName {
    pub(super) fn parse(path: &str) -> Self {
        Self(
            path.split('/')
                .filter(|part| !part.is_empty())
                .map(str::to_owned)
                .collect(),
        )
    }

    /// As upstream's `ParseSystemdToCgroupName`: the last part names a slice, so `/runtime` is `runtime.slice`.
    /// None for a unit of another kind, such as a service.
    pub(super) fn of_slice(path: &str) -> Option<Self> {
        let unit = path.trim_end_matches('/').rsplit('/').next()?;
        let slice = unit
            .strip_suffix(".slice")
            .or(Some(unit).filter(|unit| !unit.contains('.')))?;
        (!slice.is_empty()).then(|| Self(slice.split('-').map(str::to_owned).collect()))
    }

    pub(super) fn child(&self, name: &str) -> Self {
        Self([&self.0[..], &[name.to_owned()]].concat())
    }

    /// The systemd unit. A hyphen there means a level of the tree, so those in a name become underscores.
    pub(super) fn slice(&self) -> String {
        slice(&self.0)
    }

    /// The path relative to the cgroup mount.
    pub(super) fn path(&self, driver: CgroupDriver) -> String {
        let level = |depth: usize| match driver {
            CgroupDriver::Systemd => format!("/{}", slice(&self.0[..=depth])),
            CgroupDriver::Cgroupfs => format!("/{}", self.0[depth]),
        };
        (0..self.0.len()).map(level).collect()
    }
}

fn slice(parts: &[String]) -> String {
    parts
        .iter()
        .map(|part| part.replace('-', "_"))
        .collect::<Vec<_>>()
        .join("-")
        + ".slice"
}

/// The pod UID in the name of a pod's cgroup directory, under either driver.
pub(super) fn pod_uid(directory: &str) -> Option<PodUid> {
    match directory.strip_suffix(".slice") {
        Some(slice) => Some(
            slice
                .rsplit('-')
                .next()?
                .strip_prefix("pod")?
                .replace('_', "-")
                .into(),
        ),
        None => directory.strip_prefix("pod").map(PodUid::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_cgroup_paths_match_upstream_for_both_drivers() {
        let name = CgroupName::parse("/kubelet")
            .child("kubepods")
            .child("pod1-a");
        let cases = [
            (
                CgroupDriver::Systemd,
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_a.slice",
            ),
            (CgroupDriver::Cgroupfs, "/kubelet/kubepods/pod1-a"),
        ];
        for (driver, path) in cases {
            assert_eq!(name.path(driver), path);
            assert_eq!(
                pod_uid(path.rsplit('/').next().unwrap()).as_deref(),
                Some("1-a")
            );
        }
        assert_eq!(pod_uid("kubepods-burstable.slice"), None);
    }

    #[test]
    fn a_reserved_cgroup_is_parsed_as_a_slice() {
        let path = |given| CgroupName::of_slice(given).map(|name| name.path(CgroupDriver::Systemd));
        assert_eq!(path("/runtime").unwrap(), "/runtime.slice");
        assert_eq!(path("kube-a.slice").unwrap(), "/kube.slice/kube-a.slice");
        assert_eq!(path("/system.slice/kubelet.service"), None);
    }
}
