//! `emptyDir`: a directory that lives as long as the pod, on disk, in memory or in huge pages.

use std::collections::BTreeSet;
use std::path::PathBuf;

use component::blocking;
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use nix::errno::Errno;

use super::error::{Error, FileResult, failed_precondition};
use super::host::ownership::FsGroup;
use super::host::{files, mounts};
use super::layout;
use super::task::{MountKind, MountedVolume, Mounter, VolumeTask};
use crate::quantity;
use crate::spec::{PodExt, resources};

/// Containers of any user may write to an emptyDir.
const DIRECTORY_MODE: u32 = 0o777;
/// The permission bits and the sticky bit.
const MAX_MODE: u32 = 0o1777;

pub(super) struct EmptyDir(pub(super) EmptyDirVolumeSource);

impl Mounter for EmptyDir {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        let EmptyDirVolumeSource {
            medium,
            mode,
            size_limit,
        } = &self.0;
        let medium = match medium.as_deref().unwrap_or_default() {
            "" => Medium::Disk,
            "Memory" => Medium::memory(task, size_limit.as_ref()),
            other => Medium::HugePages {
                page_size: huge_page_size(other, &task.pod())?,
            },
        };
        let path = task.paths.volume(layout::EMPTY_DIR, &task.name);
        let ready_marker = task.paths.ready_marker(&task.name);
        let directory = VolumeDirectory {
            path: path.clone(),
            ready_marker,
            medium,
            mode: mode.map(checked_mode).transpose()?,
            group: FsGroup::of(&task.pod()),
        };
        blocking(move || directory.set_up()).await?;
        Ok(MountedVolume::new(task, path, MountKind::Managed))
    }
}

pub(super) enum Medium {
    Disk,
    Memory { size: Option<i64> },
    HugePages { page_size: i64 },
}

impl Medium {
    /// The size is the smallest of the volume's `sizeLimit`, the pod's memory limit and the node's allocatable memory.
    pub(super) fn memory(task: &VolumeTask, limit: Option<&Quantity>) -> Self {
        let limits = [limit, task.context.allocatable.get("memory")]
            .into_iter()
            .flatten()
            .filter_map(to_bytes);
        Self::Memory {
            size: limits
                .chain(resources::pod_limit(&task.pod(), "memory"))
                .filter(|&size| size > 0)
                .min(),
        }
    }
}

/// The directory of an emptyDir or a projected volume.
pub(super) struct VolumeDirectory {
    pub(super) path: PathBuf,
    /// The file that records that the directory has its mode and group.
    pub(super) ready_marker: PathBuf,
    pub(super) medium: Medium,
    /// `None` for the default, which on tmpfs has the sticky bit too.
    pub(super) mode: Option<u32>,
    pub(super) group: Option<FsGroup>,
}

impl VolumeDirectory {
    /// Does nothing if the directory is already set up, because a container may have changed its mode on purpose.
    pub(super) fn set_up(&self) -> Result<(), Error> {
        let exists = match self.medium {
            Medium::Disk => self.path.exists(),
            _ => mounts::is_mount_point(&self.path)?,
        };
        if exists && self.ready_marker.exists() {
            return Ok(());
        }
        if !exists {
            std::fs::remove_file(&self.ready_marker).if_found("remove", &self.ready_marker)?;
            files::create_dir_all(&self.path)?;
            self.mount().with_path("mount", &self.path)?;
        }
        if self.mode.is_some() || !matches!(self.medium, Medium::Memory { .. }) {
            files::set_mode(&self.path, self.mode.unwrap_or(DIRECTORY_MODE))?;
        }
        if let Some(group) = self.group {
            group.apply(&self.path)?;
        }
        files::create_file(&self.ready_marker)
    }

    fn mount(&self) -> nix::Result<()> {
        match self.medium {
            Medium::Disk => Ok(()),
            Medium::HugePages { page_size } => {
                mounts::mount_virtual("hugetlbfs", &self.path, &format!("pagesize={page_size}"))
            }
            Medium::Memory { size } => {
                let size = size.map(|size| format!("size={size},")).unwrap_or_default();
                // Keep secrets out of swap. Kernels before 6.4 reject `noswap`.
                match mounts::mount_virtual("tmpfs", &self.path, &format!("{size}noswap")) {
                    Err(Errno::EINVAL) => mounts::mount_virtual("tmpfs", &self.path, &size),
                    other => other,
                }
            }
        }
    }
}

/// No API server has validated a static pod's.
fn checked_mode(mode: i32) -> Result<u32, Error> {
    match u32::try_from(mode) {
        Ok(mode) if mode <= MAX_MODE => Ok(mode),
        _ => failed_precondition!("emptyDir.mode must be between 0 and 01777"),
    }
}

fn to_bytes(quantity: &Quantity) -> Option<i64> {
    quantity::parse(&quantity.0).ok()
}

/// `HugePages-2Mi` includes the page size. Plain `HugePages` means the only size in the pod's limits.
fn huge_page_size(medium: &str, pod: &Pod) -> Result<i64, Error> {
    let size_after =
        |prefix, text: &str| to_bytes(&Quantity(text.strip_prefix(prefix)?.to_owned()));
    let resources = pod
        .init_and_regular_containers()
        .map(|container| &container.resources)
        .chain([&pod.pod_spec().resources]);
    let names = resources
        .flatten()
        .flat_map(|resources| resources.limits.iter().flat_map(|limits| limits.keys()));
    let requested: BTreeSet<_> = names
        .filter_map(|name| size_after("hugepages-", name))
        .collect();
    match (size_after("HugePages-", medium), requested.first()) {
        (Some(size), _) if requested.contains(&size) => Ok(size),
        (None, _) if medium != "HugePages" => {
            failed_precondition!("emptyDir has the unknown medium {medium:?}")
        }
        (None, Some(&size)) if requested.len() == 1 => Ok(size),
        (None, Some(_)) => {
            failed_precondition!(
                "medium HugePages must name a size, since the pod asks for several"
            )
        }
        _ => {
            failed_precondition!("medium {medium} needs a container that asks for such huge pages")
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_page_size_is_one_that_the_pod_asks_for() {
        let size = |medium, limits| {
            let pod =
                json!({"spec": {"containers": [{"name": "a", "resources": {"limits": limits}}]}});
            huge_page_size(medium, &serde_json::from_value(pod).unwrap()).ok()
        };
        let one = json!({"hugepages-2Mi": "4Mi"});
        let two = json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"});
        assert_eq!(size("HugePages", one.clone()), Some(2 << 20));
        assert_eq!(size("HugePages-1Gi", two.clone()), Some(1 << 30));
        assert_eq!(size("HugePages", two), None);
        assert_eq!(size("HugePages-1Gi", one.clone()), None);
        assert_eq!(size("Tape", one), None);
    }
}
