//! The files that the kubelet itself gives a container: its hosts file, its termination log and its log's link.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use k8s_openapi::api::core::v1::Container;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Worker, blocking};
use crate::machine::has_selinux;
use crate::runtime::cri;
use crate::runtime::translate::hosts;
use crate::spec::{LogFolder, PodExt};

const HOSTS: &str = "/etc/hosts";

impl Worker {
    /// The mounts of those files, and the run's restart count. That is higher than asked for if logs of earlier runs
    /// have outlived the runtime's records, so that those logs are not written over.
    pub(super) async fn prepare_files(
        &self,
        container: &Container,
        restart_count: u32,
        hold: TaskTrackerToken,
    ) -> Result<(Vec<cri::Mount>, u32), String> {
        let (worker, container) = (self.clone(), container.clone());
        let prepare = move || {
            let _hold = hold;
            let logs = worker.log_folder().path().join(&container.name);
            fs::create_dir_all(&logs)?;
            let restart_count = if restart_count == 0 {
                runs_logged(&logs)?
            } else {
                restart_count
            };
            Ok((
                worker
                    .hosts_file(&container)?
                    .into_iter()
                    .chain(worker.termination_log(&container, restart_count)?)
                    .collect(),
                restart_count,
            ))
        };
        blocking(prepare).await.map_err(|error| {
            format!(
                "cannot prepare the files in {}: {error}",
                self.folder().path().display()
            )
        })
    }

    pub(super) async fn link_log(&self, container: &str, id: &str, log_file: &str) {
        let link = LogFolder::link(&self.context.log_links_dir, &self.pod, container, id);
        if let Err(error) = tokio::fs::symlink(self.log_folder().path().join(log_file), &link).await
        {
            tracing::warn!(link = %link.display(), %error, "cannot link a container's log");
        }
    }

    pub(super) fn log_folder(&self) -> LogFolder {
        LogFolder::new(&self.context.config.pod_logs_dir, &self.pod)
    }

    fn hosts_file(&self, container: &Container) -> io::Result<Option<cri::Mount>> {
        if container
            .volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.mount_path == HOSTS)
        {
            return Ok(None);
        }
        let node_file = if self.pod.uses_host_network() {
            String::from_utf8_lossy(&fs::read(HOSTS)?).into_owned()
        } else {
            String::new()
        };
        let (path, text) = (
            self.folder().hosts_file(),
            hosts::file(&self.pod, &self.context.config.cluster_domain, &node_file),
        );
        // Running containers have this very file mounted, so it is rewritten in place, and only when it must be.
        let is_current = fs::metadata(&path).is_ok_and(|file| file.len() == text.len() as u64)
            && fs::read(&path)? == text.as_bytes();
        if !is_current {
            fs::write(&path, text)?;
            fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        }
        Ok(Some(mount(&path, HOSTS)))
    }

    /// It is named after its run, so that a start that keeps failing leaves one file and not one for each try.
    fn termination_log(
        &self,
        container: &Container,
        restart_count: u32,
    ) -> io::Result<Option<cri::Mount>> {
        let Some(inside) = container
            .termination_message_path
            .as_deref()
            .filter(|path| !path.is_empty())
        else {
            return Ok(None);
        };
        let folder = self.folder().container(&container.name);
        let path = folder.join(format!("{restart_count:08x}"));
        DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(folder)?;
        // The container may run as any user.
        fs::File::create(&path)?.set_permissions(Permissions::from_mode(0o666))?;
        Ok(Some(mount(
            &path,
            &Path::new("/").join(inside).to_string_lossy(),
        )))
    }
}

fn mount(host_path: &Path, container_path: &str) -> cri::Mount {
    let (host_path, container_path) = (host_path.display().to_string(), container_path.to_owned());
    cri::Mount {
        host_path,
        container_path,
        selinux_relabel: has_selinux(),
        ..Default::default()
    }
}

fn runs_logged(folder: &Path) -> io::Result<u32> {
    let run = |entry: fs::DirEntry| {
        entry
            .file_name()
            .to_str()?
            .split_once(".log")?
            .0
            .parse::<u32>()
            .ok()
    };
    Ok(fs::read_dir(folder)?
        .flatten()
        .filter_map(run)
        .max()
        .map_or(0, |last| last.saturating_add(1)))
}
