//! Where a pod's files and logs are. The names are upstream's, so that either kubelet finds what the other left.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;

use super::PodExt;

/// The links that log shippers follow.
pub(crate) const CONTAINER_LOG_LINKS: &str = "/var/log/containers";

const LONGEST_FILE_NAME: usize = 255;

#[derive(Clone, Debug)]
pub(crate) struct PodFolder(PathBuf);

impl PodFolder {
    pub(crate) fn parent(root_dir: &Path) -> PathBuf {
        root_dir.join("pods")
    }

    pub(crate) fn new(root_dir: &Path, uid: &str) -> Self {
        Self(Self::parent(root_dir).join(uid))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn hosts_file(&self) -> PathBuf {
        self.0.join("etc-hosts")
    }

    pub(crate) fn container(&self, name: &str) -> PathBuf {
        self.0.join("containers").join(name)
    }

    /// Ours alone: what the manifest was when a static pod's UID was taken over from upstream.
    pub(crate) fn manifest_digest_file(&self) -> PathBuf {
        self.0.join("manifest-digest")
    }

    pub(crate) fn user_namespace_file(&self) -> PathBuf {
        self.0.join("userns")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LogFolder(PathBuf);

impl LogFolder {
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

    /// The UID in the name of such a folder.
    pub(crate) fn uid_of(folder: &Path) -> Option<&str> {
        folder.file_name()?.to_str()?.splitn(3, '_').nth(2)
    }

    /// The log of one run of a container, relative to this folder.
    pub(crate) fn file_name(container: &str, restart_count: u32) -> String {
        format!("{container}/{restart_count}.log")
    }

    pub(crate) fn link(
        links_dir: &Path,
        pod: &Pod,
        container: &str,
        container_id: &str,
    ) -> PathBuf {
        let name = format!(
            "{}_{}_{container}-{container_id}",
            pod.pod_name(),
            pod.pod_namespace()
        );
        let end = name.floor_char_boundary(LONGEST_FILE_NAME - ".log".len());
        links_dir.join(format!("{}.log", &name[..end]))
    }
}
