//! The paths of a pod's files and logs. They match upstream's, so that either kubelet can take over from the other.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;

use super::pod::PodExt;
use crate::ids::{ContainerId, PodUid};

/// The directory of symlinks to container logs, which log shippers read.
pub(crate) const CONTAINER_LOG_SYMLINK_DIR: &str = "/var/log/containers";

const MAX_FILE_NAME_LENGTH: usize = 255;

/// `ROOT_DIR/pods/UID`.
#[derive(Clone, Debug)]
pub(crate) struct PodDirectory(PathBuf);

impl PodDirectory {
    pub(crate) fn pods_dir(root_dir: &Path) -> PathBuf {
        root_dir.join("pods")
    }

    pub(crate) fn new(root_dir: &Path, uid: &PodUid) -> Self {
        Self(Self::pods_dir(root_dir).join(uid))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn hosts_file(&self) -> PathBuf {
        self.0.join("etc-hosts")
    }

    pub(crate) fn container_dir(&self, name: &str) -> PathBuf {
        self.0.join("containers").join(name)
    }

    /// Holds the digest of a static pod's manifest when the pod was taken over. Upstream has no such file.
    pub(crate) fn manifest_digest_file(&self) -> PathBuf {
        self.0.join("manifest-digest")
    }

    pub(crate) fn user_namespace_file(&self) -> PathBuf {
        self.0.join("userns")
    }
}

/// `POD_LOGS_DIR/NAMESPACE_NAME_UID`.
#[derive(Clone, Debug)]
pub(crate) struct PodLogDirectory(PathBuf);

impl PodLogDirectory {
    pub(crate) fn new(pod_logs_dir: &Path, pod: &Pod) -> Self {
        Self(pod_logs_dir.join(format!(
            "{}_{}_{}",
            pod.pod_namespace(),
            pod.pod_name(),
            pod.pod_uid()
        )))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// The pod UID in the name of a log directory.
    pub(crate) fn parse_pod_uid(directory: &Path) -> Option<&str> {
        directory.file_name()?.to_str()?.splitn(3, '_').nth(2)
    }

    /// The log file of one container instance, relative to this directory.
    pub(crate) fn file_name(container: &str, restart_count: u32) -> String {
        format!("{container}/{restart_count}.log")
    }

    /// The path of the symlink to a container's log.
    pub(crate) fn symlink_path(
        links_dir: &Path,
        pod: &Pod,
        container: &str,
        container_id: &ContainerId,
    ) -> PathBuf {
        let name = format!(
            "{}_{}_{container}-{container_id}",
            pod.pod_name(),
            pod.pod_namespace()
        );
        let end = name.floor_char_boundary(MAX_FILE_NAME_LENGTH - ".log".len());
        links_dir.join(format!("{}.log", &name[..end]))
    }
}
