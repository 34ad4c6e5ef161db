//! The files that the kubelet creates for a container: `/etc/hosts`, the termination log, and the link to its log.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use k8s_openapi::api::core::v1::Container;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Executor;
use super::error::CreateContainerConfigError;
use crate::ids::ContainerId;
use crate::machine::has_selinux;
use crate::runtime::cri;
use crate::runtime::translate::hosts;
use crate::spec::{PodExt, PodLogDirectory};

const ETC_HOSTS: &str = "/etc/hosts";

pub(super) struct ContainerFiles {
    pub(super) mounts: Vec<cri::Mount>,
    /// Higher than the planned count if the runtime has lost earlier instances whose logs remain. As upstream's
    /// `calcRestartCountByLogDir`, this keeps those logs from being overwritten.
    pub(super) restart_count: u32,
}

impl Executor {
    /// `teardown_guard` keeps the pod's directory from being torn down while the files are written, even if the start
    /// is cancelled.
    pub(super) async fn prepare_files(
        &self,
        container: &Container,
        restart_count: u32,
        teardown_guard: TaskTrackerToken,
    ) -> Result<ContainerFiles, CreateContainerConfigError> {
        let executor = self.clone();
        let container = container.clone();
        let write = move || {
            let _guard = teardown_guard;
            executor.write_files(&container, restart_count)
        };
        let written = component::blocking(write).await;
        written.map_err(|cause| CreateContainerConfigError::PrepareFiles {
            pod_dir: self.pod_dir().path().to_owned(),
            cause,
        })
    }

    fn write_files(&self, container: &Container, restart_count: u32) -> io::Result<ContainerFiles> {
        let log_dir = self.log_dir().path().join(&container.name);
        fs::create_dir_all(&log_dir)?;
        let restart_count = match restart_count {
            0 => restart_count_from_logs(&log_dir)?,
            known => known,
        };
        let hosts = self.write_hosts_file(container)?;
        let termination_log = self.create_termination_log(container, restart_count)?;
        Ok(ContainerFiles {
            mounts: hosts.into_iter().chain(termination_log).collect(),
            restart_count,
        })
    }

    /// Creates the link in `/var/log/containers` that log collectors follow.
    pub(super) async fn link_log(&self, container: &str, id: &ContainerId, log_file: &str) {
        let link =
            PodLogDirectory::symlink_path(&self.context.log_links_dir, &self.pod, container, id);
        let log = self.log_dir().path().join(log_file);
        if let Err(error) = tokio::fs::symlink(log, &link).await {
            tracing::warn!(link = %link.display(), %error, "cannot link a container's log");
        }
    }

    /// Returns no mount if the container mounts a volume at `/etc/hosts`.
    fn write_hosts_file(&self, container: &Container) -> io::Result<Option<cri::Mount>> {
        let mut mounts = container.volume_mounts.iter().flatten();
        if mounts.any(|mount| mount.mount_path == ETC_HOSTS) {
            return Ok(None);
        }
        let node_file = if self.pod.uses_host_network() {
            String::from_utf8_lossy(&fs::read(ETC_HOSTS)?).into_owned()
        } else {
            String::new()
        };
        let path = self.pod_dir().hosts_file();
        let text = hosts::etc_hosts(&self.pod, &self.context.config.cluster_domain, &node_file);
        // Running containers have this inode mounted, so the file is rewritten in place, and only if it has changed.
        let is_current = fs::metadata(&path).is_ok_and(|file| file.len() == text.len() as u64)
            && fs::read(&path)? == text.as_bytes();
        if !is_current {
            fs::write(&path, text)?;
            fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        }
        Ok(Some(mount(&path, ETC_HOSTS)))
    }

    /// The file is named after the restart count, so that a start that keeps failing reuses one file.
    fn create_termination_log(
        &self,
        container: &Container,
        restart_count: u32,
    ) -> io::Result<Option<cri::Mount>> {
        let container_path = container.termination_message_path.as_deref();
        let Some(container_path) = container_path.filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let dir = self.pod_dir().container_dir(&container.name);
        let host_path = dir.join(format!("{restart_count:08x}"));
        DirBuilder::new().recursive(true).mode(0o750).create(dir)?;
        // The container may run as any user.
        fs::File::create(&host_path)?.set_permissions(Permissions::from_mode(0o666))?;
        let container_path = Path::new("/").join(container_path);
        Ok(Some(mount(&host_path, &container_path.to_string_lossy())))
    }
}

fn mount(host_path: &Path, container_path: &str) -> cri::Mount {
    cri::Mount {
        host_path: host_path.display().to_string(),
        container_path: container_path.to_owned(),
        selinux_relabel: has_selinux(),
        ..Default::default()
    }
}

/// One more than the highest `N` of the `N.log` files in the directory.
fn restart_count_from_logs(log_dir: &Path) -> io::Result<u32> {
    let restart_count = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let (number, _) = name.to_str()?.split_once(".log")?;
        number.parse::<u32>().ok()
    };
    let highest = fs::read_dir(log_dir)?
        .flatten()
        .filter_map(restart_count)
        .max();
    Ok(highest.map_or(0, |highest| highest.saturating_add(1)))
}
