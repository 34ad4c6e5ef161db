//! `emptyDir`: a folder that lives as long as the pod, on disk, in memory or in huge pages.

use std::collections::BTreeSet;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use nix::errno::Errno;

use super::error::{Error, FileResult, unmet};
use super::host::ownership::FsGroup;
use super::host::{self, blocking, mounts};
use super::job::{Job, Mounted, Mounter, Usage};
use super::layout;
use crate::quantity;
use crate::spec::{PodExt, demand};

pub(super) struct EmptyDir(pub(super) EmptyDirVolumeSource);

impl Mounter for EmptyDir {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        let medium = match self.0.medium.as_deref().unwrap_or_default() {
            "" => Medium::Disk,
            "Memory" => Medium::memory(job, self.0.size_limit.as_ref()),
            other => Medium::HugePages {
                page_size: huge_page_size(other, &job.pod())?,
            },
        };
        let path = job.paths.volume(layout::EMPTY_DIR, &job.name);
        let marker = job.paths.ready_marker(&job.name);
        let folder = Folder {
            path: path.clone(),
            marker,
            medium,
            group: FsGroup::of(&job.pod()),
        };
        blocking(move || folder.make()).await?;
        Ok(Mounted::new(job, path, Usage::Managed))
    }
}

pub(super) enum Medium {
    Disk,
    Memory { size: Option<i64> },
    HugePages { page_size: i64 },
}

impl Medium {
    /// As large as the least of the volume's own limit, the pod's, and what the node has for pods.
    pub(super) fn memory(job: &Job, limit: Option<&Quantity>) -> Self {
        let limits = [limit, job.node.context.allocatable.get("memory")]
            .into_iter()
            .flatten()
            .filter_map(bytes);
        Self::Memory {
            size: limits
                .chain(demand::pod_limit(&job.pod(), "memory"))
                .filter(|&size| size > 0)
                .min(),
        }
    }
}

/// The folder behind an emptyDir or a projection.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    pub(super) marker: PathBuf,
    pub(super) medium: Medium,
    pub(super) group: Option<FsGroup>,
}

impl Folder {
    /// Leaves alone a folder that is complete, since a container may have changed its modes on purpose.
    pub(super) fn make(&self) -> Result<(), Error> {
        let is_there = match self.medium {
            Medium::Disk => self.path.exists(),
            _ => mounts::is_mount_point(&self.path)?,
        };
        if is_there && self.marker.exists() {
            return Ok(());
        }
        if !is_there {
            std::fs::remove_file(&self.marker).if_found("remove", &self.marker)?;
            host::make_folder(&self.path)?;
            self.mount().at("mount", &self.path)?;
        }
        if !matches!(self.medium, Medium::Memory { .. }) {
            host::set_mode(&self.path, 0o777)?;
        }
        self.group
            .map(|group| group.apply(&self.path))
            .transpose()?;
        host::make_file(&self.marker)
    }

    fn mount(&self) -> nix::Result<()> {
        match self.medium {
            Medium::Disk => Ok(()),
            Medium::HugePages { page_size } => {
                mounts::mount_virtual("hugetlbfs", &self.path, &format!("pagesize={page_size}"))
            }
            Medium::Memory { size } => {
                let size = size.map(|size| format!("size={size},")).unwrap_or_default();
                // Secrets must not reach a swap device. The option is known since Linux 6.4.
                match mounts::mount_virtual("tmpfs", &self.path, &format!("{size}noswap")) {
                    Err(Errno::EINVAL) => mounts::mount_virtual("tmpfs", &self.path, &size),
                    other => other,
                }
            }
        }
    }
}

fn bytes(quantity: &Quantity) -> Option<i64> {
    quantity::parse(&quantity.0).ok()
}

/// `HugePages-2Mi` names its size. Plain `HugePages` means the one size that the pod asks for.
fn huge_page_size(medium: &str, pod: &Pod) -> Result<i64, Error> {
    let size_after = |prefix, text: &str| bytes(&Quantity(text.strip_prefix(prefix)?.to_owned()));
    let resources = pod
        .declared_containers()
        .map(|container| &container.resources)
        .chain([&pod.pod_spec().resources]);
    let names = resources
        .flatten()
        .flat_map(|resources| resources.limits.iter().flat_map(|limits| limits.keys()));
    let asked: BTreeSet<_> = names
        .filter_map(|name| size_after("hugepages-", name))
        .collect();
    match (size_after("HugePages-", medium), asked.first()) {
        (Some(size), _) if asked.contains(&size) => Ok(size),
        (None, _) if medium != "HugePages" => unmet!("emptyDir has the unknown medium {medium:?}"),
        (None, Some(&size)) if asked.len() == 1 => Ok(size),
        (None, Some(_)) => {
            unmet!("medium HugePages must name a size, since the pod asks for several")
        }
        _ => unmet!("medium {medium} needs a container that asks for such huge pages"),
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
        let (one, two) = (
            json!({"hugepages-2Mi": "4Mi"}),
            json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"}),
        );
        assert_eq!(size("HugePages", one.clone()), Some(2 << 20));
        assert_eq!(size("HugePages-1Gi", two.clone()), Some(1 << 30));
        assert_eq!(size("HugePages", two), None);
        assert_eq!(size("HugePages-1Gi", one.clone()), None);
        assert_eq!(size("Tape", one), None);
    }
}
