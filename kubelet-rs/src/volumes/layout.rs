//! Where volumes are on disk. These are upstream's paths, so that either kubelet can unmount what the other mounted.

use std::path::{Path, PathBuf};

use crate::ids::PodUid;
use crate::spec::PodDirectory;

pub(super) const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub(super) const CONFIG_MAP: &str = "kubernetes.io~configmap";
pub(super) const SECRET: &str = "kubernetes.io~secret";
pub(super) const DOWNWARD_API: &str = "kubernetes.io~downward-api";
pub(super) const PROJECTED: &str = "kubernetes.io~projected";
pub(super) const NFS: &str = "kubernetes.io~nfs";
pub(super) const LOCAL: &str = "kubernetes.io~local-volume";
pub(super) const CSI: &str = "kubernetes.io~csi";

/// The plugins whose data is deleted with the pod.
pub(super) const EPHEMERAL: [&str; 6] = [
    "kubernetes.io~git-repo",
    EMPTY_DIR,
    CONFIG_MAP,
    SECRET,
    DOWNWARD_API,
    PROJECTED,
];

/// Upstream's plugin name for the volume at `path`, for metrics. It is unknown for a volume that is not mounted.
pub(super) fn plugin_name(path: Option<&Path>) -> String {
    let Some(path) = path else {
        return "unknown".to_owned();
    };
    let directory = path
        .iter()
        .filter_map(|name| name.to_str())
        .find(|name| name.starts_with("kubernetes.io~"));
    directory
        .unwrap_or("kubernetes.io/host-path")
        .replace('~', "/")
}

/// The directory that holds a pod's `emptyDir` volumes.
pub(crate) fn empty_dirs(pod: &PodDirectory) -> PathBuf {
    pod.path().join("volumes").join(EMPTY_DIR)
}

/// The directory in which local volumes that are disks are mounted, once for all pods.
pub(super) fn local_disks(root_dir: &Path) -> PathBuf {
    root_dir.join("plugins/kubernetes.io/local-volume/mounts")
}

/// The file to which a local raw block device is bind-mounted for one pod. Upstream calls this the global map path.
pub(super) fn local_map_path(root_dir: &Path, volume: &str, uid: &PodUid) -> PathBuf {
    root_dir
        .join("plugins")
        .join(LOCAL)
        .join("volumeDevices")
        .join(volume)
        .join(uid)
}

#[derive(Clone)]
pub(super) struct PodPaths(pub(super) PathBuf);

impl PodPaths {
    pub(super) fn new(root_dir: &Path, uid: &PodUid) -> Self {
        Self(PodDirectory::new(root_dir, uid).path().to_owned())
    }

    /// Holds a directory per plugin, and in that one per volume.
    pub(super) fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// The name of an inline in-tree volume is made from its disk's ID, which may have slashes.
    pub(super) fn volume(&self, plugin: &str, name: &str) -> PathBuf {
        self.volumes().join(plugin).join(name.replace('/', "~"))
    }

    /// Holds a directory per plugin, and in that a link per raw block device.
    pub(super) fn devices(&self) -> PathBuf {
        self.0.join("volumeDevices")
    }

    pub(super) fn device(&self, plugin: &str, name: &str) -> PathBuf {
        self.devices().join(plugin).join(name)
    }

    pub(super) fn sub_paths(&self) -> PathBuf {
        self.0.join("volume-subpaths")
    }

    /// Holds a directory per container. Upstream does not replace the slashes of a name here.
    pub(super) fn sub_paths_of(&self, volume: &str) -> PathBuf {
        self.sub_paths().join(volume.trim_start_matches('/'))
    }

    /// A file that records that an emptyDir has its mode and owner. If it is missing, they are set again.
    pub(super) fn ready_marker(&self, name: &str) -> PathBuf {
        self.0
            .join("plugins")
            .join(EMPTY_DIR)
            .join(name)
            .join("ready")
    }

    /// Says when the certificate of a projected volume's source is to be renewed. Upstream has no such file.
    pub(super) fn certificate_record(&self, name: &str, source_index: usize) -> PathBuf {
        let directory = self.0.join("plugins").join(PROJECTED).join(name);
        directory.join(format!("certificate-{source_index}.json"))
    }

    /// Upstream builds a projected volume on an emptyDir with this name.
    pub(super) fn wrapped_ready_marker(&self, name: &str) -> PathBuf {
        self.ready_marker(&format!("wrapped_{name}"))
    }
}
